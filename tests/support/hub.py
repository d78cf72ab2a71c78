"""The part of the Hugging Face Hub that serves repositories, with a second server for its large files."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Hub:
    """`requests` has the kind of each (`api`, `resolve` or `cdn`) and whether it had a token."""

    def __init__(self):
        self.commits, self.branches, self.blobs = {}, {}, {}
        self.requests, self.sent, self.signature = [], 0, 0
        self.spoil = lambda kind: None  # may return a status and headers
        self.url = self.cdn = None

    def push(self, repository, files, branch="main"):
        commit = digest(str(len(self.commits)).encode())[:40]
        self.commits[commit], self.branches[repository, branch] = files, commit
        self.blobs |= {digest(data): data for data in files.values()}
        return commit

    def count(self, kind):
        return sum(one == kind for one, _ in self.requests)

    def answer(self, path, headers):
        kind = "api" if path.startswith("/api/") else "cdn" if path.startswith("/cdn/") else "resolve"
        self.requests.append((kind, "Authorization" in headers))
        if fault := self.spoil(kind):
            return *fault, b"{}"
        if kind == "cdn":
            signature, blob = path.split("/")[2:]
            return _part(self.blobs[blob], headers) if signature == str(self.signature) else (403, {}, b"")
        repository, verb, revision, inner = re.fullmatch(
            r"/(?:api/models/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path
        ).groups()
        if not any(name == repository for name, _ in self.branches):
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        revision, inner = unquote(revision or "main"), unquote(inner or "")
        if (commit := self.branches.get((repository, revision), revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        files = self.commits[commit]
        if verb == "tree":
            return 200, {}, json.dumps(_listing(files, inner and f"{inner}/")).encode()
        if verb != "resolve":
            return 200, {}, json.dumps({"id": repository, "sha": commit}).encode()
        data = files[inner]
        about = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}
        if inner.endswith(".json"):
            status, more, body = _part(data, headers)
            return status, about | more, body
        about |= {"X-Linked-Size": len(data), "Location": f"{self.cdn}/cdn/{self.signature}/{digest(data)}"}
        return 302, about, b""


def _part(data, headers):
    if "Range" not in headers:
        return 200, {}, data
    first, last = map(int, re.findall(r"\d+", headers["Range"]))
    return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]


def _listing(files, prefix):
    items = {}
    for path, data in files.items():
        if path.startswith(prefix):
            name, is_deeper, _ = path.removeprefix(prefix).partition("/")
            kind = {"type": "directory"} if is_deeper else {"type": "file", "size": len(data)}
            items[name] = {"path": prefix + name, "oid": digest(data), **kind}
    return list(items.values())


@contextmanager
def hub_server():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            status, headers, body = hub.answer(urlsplit(self.path).path, self.headers)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                hub.sent += len(body)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    hub.url, hub.cdn = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
