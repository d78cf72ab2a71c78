"""As much of Google Cloud Storage and Azure Blob Storage as their fsspec drivers need, served on loopback."""

import base64
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.versions, self.uploads, self.counter = {}, {}, {}, itertools.count(1)
        self.lock = threading.Lock()
        self.denied = set()  # the prefixes that Google does not list
        self.copies, self.copies_fail = {}, False  # Azure's, by target: the source, and how often to say "pending"

    def put(self, name, data):
        self.objects[name], self.versions[name] = data, next(self.counter)

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deeper = [name for name in names if delimiter and "/" in name[len(prefix) :]]
        folders = sorted({prefix + name[len(prefix) :].partition("/")[0] + "/" for name in deeper})
        return [name for name in names if name not in deeper], folders

    def handle_error(self, request, client_address):
        """The drivers cancel requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        with self.server.lock:
            status, data, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def part_of(self, data):
        span = re.findall(r"\d+", self.headers.get("x-ms-range") or self.headers.get("Range") or "0")
        first, last = int(span[0]), min(int(span[1]) if span[1:] else len(data), len(data) - 1)
        return data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}


class Google(_Handler):
    def answer(self, path, query, body):
        store = self.server
        if path.startswith("/upload/"):
            return self.upload(query, body)
        names = [unquote(name) for name in path.split("/o/")[1:]]
        if not names and query.get("prefix") in store.denied:
            return self.as_json({"error": {"code": 403, "message": "Permission denied"}}, 403)
        if not names:
            files, folders = store.listing(query.get("prefix", ""), query.get("delimiter"))
            return self.as_json({"kind": "storage#objects", "items": [*map(self.about, files)], "prefixes": folders})
        name = names[0].partition("/rewriteTo/")[0].removesuffix("/moveTo")
        if name not in store.objects:
            return self.as_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if names[1:]:
            if query.get("ifGenerationMatch") not in (
                None,
                str(store.versions[names[1]] if names[1] in store.objects else 0),
            ):
                return self.as_json({"error": {"code": 412, "message": "Precondition failed"}}, 412)
            store.put(names[1], store.objects.pop(name) if "/moveTo/" in path else store.objects[name])
            return self.as_json({"done": True, "resource": self.about(names[1]), **self.about(names[1])})
        if self.command == "DELETE":
            if query.get("ifGenerationMatch") not in (None, str(store.versions[name])):
                return self.as_json({"error": {"code": 412, "message": "Precondition failed"}}, 412)
            del store.objects[name]
            return 204, b"", {}
        return (206, *self.part_of(store.objects[name])) if "alt" in query else self.as_json(self.about(name))

    def upload(self, query, body):
        store = self.server
        if query.get("uploadType") == "multipart":
            _, head, rest = body.split(b"--==0==", 2)
            name = json.loads(head[head.index(b"{") :])["name"]
            store.put(name, rest.split(b"\n\n", 1)[1].removesuffix(b"\n--==0==--"))
            return self.as_json(self.about(name))
        if "upload_id" not in query:
            store.uploads[number := str(next(store.counter))] = [query.get("name") or json.loads(body)["name"], b""]
            return 200, b"", {"Location": f"{store.url}/upload/storage/v1/b/bucket/o?upload_id={number}"}
        upload = store.uploads[query["upload_id"]]
        upload[1] += body
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", {"Range": f"bytes=0-{len(upload[1]) - 1}"}
        store.put(*upload)
        return self.as_json(self.about(upload[0]))

    def about(self, name):
        size, generation = len(self.server.objects[name]), self.server.versions[name]
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": size, "generation": str(generation)}

    def as_json(self, value, status=200):
        return status, json.dumps(value).encode(), {"Content-Type": "application/json"}


class Azure(_Handler):
    """Each copy stays pending for one look at it, and fails if its source has gone by the next."""

    def answer(self, path, query, body):
        store, name = self.server, self.name_in(path)
        if not name:
            return self.listing(query) if query.get("comp") == "list" else (200, b"", {})
        if self.command == "PUT":
            return self.write(name, query, body)
        if name not in store.objects:
            return 404, b"", {"x-ms-error-code": "BlobNotFound"}
        if self.command == "DELETE":
            if self.headers.get("If-Match") not in (None, f'"{store.versions[name]}"'):
                return 412, b"", {"x-ms-error-code": "ConditionNotMet"}
            del store.objects[name]
            return 202, b"", {}
        headers = self.advance_copy(name) | {"x-ms-blob-type": "BlockBlob", "Last-Modified": _DATE}
        headers |= {"ETag": f'"{store.versions[name]}"', "x-ms-creation-time": _DATE}
        if self.command == "HEAD":
            return 200, store.objects[name], headers
        data, span = self.part_of(store.objects[name])
        return 206, data, headers | span

    def name_in(self, path):
        return unquote(path.partition("/bucket")[2]).lstrip("/")

    def advance_copy(self, name):
        store = self.server
        if name not in store.copies:
            return {}
        source, looks = store.copies.pop(name)
        if looks:
            store.copies[name] = source, looks - 1
            return {"x-ms-copy-status": "pending"}
        if store.copies_fail or source not in store.objects:
            return {"x-ms-copy-status": "failed"}
        store.put(name, store.objects[source])
        return {"x-ms-copy-status": "success"}

    def write(self, name, query, body):
        store = self.server
        tag = f'"{store.versions[name]}"' if name in store.objects else None
        if self.headers.get("If-Match") not in (None, tag) or (tag and self.headers.get("If-None-Match") == "*"):
            return 412, b"", {"x-ms-error-code": "ConditionNotMet"}
        if source := self.headers.get("x-ms-copy-source"):
            store.copies[name] = self.name_in(urlsplit(source).path), 1
            store.put(name, b"")
            return 202, b"", {"x-ms-copy-status": "pending", "x-ms-copy-id": "1"}
        if query.get("comp") == "block":
            store.uploads[name, query["blockid"]] = body
        elif query.get("comp") == "blocklist":
            store.put(name, b"".join(store.uploads[name, id] for id in re.findall(r"t>([^<]+)</L", body.decode())))
        else:
            store.put(name, body)
        return 201, b"", {}

    def listing(self, query):
        store = self.server
        files, folders = store.listing(query.get("prefix", ""), query.get("delimiter"))
        items = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        items += [
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>{store.versions[name]}</Etag><Content-Length>{len(store.objects[name])}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in files
        ]
        text = f'<EnumerationResults ContainerName="bucket"><Blobs>{"".join(items)}</Blobs></EnumerationResults>'
        return 200, text.encode(), {"Content-Type": "application/xml"}


@contextmanager
def cloud(scheme):
    """Yields the server, and the storage options that lead the driver to it and to nowhere else."""
    server = _Server({"gs": Google, "az": Azure}[scheme])
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    key = base64.b64encode(b"not a key").decode()
    account = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};BlobEndpoint={server.url}/test;"
    options = {
        "gs": {"token": "anon", "endpoint_url": server.url, "project": "test"},
        "az": {"connection_string": account},
    }
    try:
        yield server, options[scheme]
    finally:
        server.shutdown()
        server.server_close()
