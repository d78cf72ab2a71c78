"""moto's S3 server on loopback, behind a proxy that counts requests and spoils those that a test picks."""

import http.client
import logging
import socket
import struct
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

KEY_ID, SECRET = "AKIAUNSHARDTESTKEY00", "very/secret+key/for0the0tests"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    sent: int
    received: int = 0

    @property
    def kind(self):
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.method]
        if "uploads" in self.query:
            return "begin" if self.method == "POST" else "list-uploads"
        if "x-amz-copy-source" in self.headers:
            return "copy"
        return "list" if "list-type" in self.query else self.method.lower()


class Proxy(ThreadingHTTPServer):
    """`spoil(request)` returns None, or one of: reset, lost reply, short, stall, denied, or an HTTP status."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests = upstream, []
        self.spoil = lambda request: None
        self.page_size = self.retry_after = None

    def handle_error(self, request, client_address):
        """Clients hang up in these tests."""

    def of_kind(self, kind):
        return [request for request in self.requests if request.kind == kind]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            return self.reset()
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, unquote(url.path), parse_qs(url.query, True), headers, len(body))
        self.server.requests.append(request)
        fault = self.server.spoil(request)
        if fault == "reset":
            return self.reset()
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
            return self.reset()
        if fault == "denied":  # as S3 does, this quotes the request
            return self.refuse(403, "SignatureDoesNotMatch", f"{headers.get('authorization')} {SECRET}")
        if isinstance(fault, int):
            return self.refuse(fault, "SlowDown" if fault == 503 else "Trouble", f"Not now, {KEY_ID}.")
        if request.kind == "list-uploads" and request.query.get("prefix", ["/"])[0].endswith("/"):  # as MinIO does
            return self.reply(200, {}, b"<ListMultipartUploadsResult></ListMultipartUploadsResult>")
        paged = request.kind == "list" and self.server.page_size and "max-keys" not in request.query
        status, reply_headers, data = self.forward(
            self.path + f"&max-keys={self.server.page_size}" * bool(paged), body, headers
        )
        request.received = len(data)
        if fault == "lost reply":
            return self.reset()
        self.close_connection = fault == "short"
        return self.reply(status, reply_headers, data, len(data) // 2 if fault == "short" else None)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self, path, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            connection.request(self.command, path, body, headers)
            reply = connection.getresponse()
            kept = {k.lower(): v for k, v in reply.getheaders() if k.lower() not in ("connection", "transfer-encoding")}
            return reply.status, kept, reply.read()
        finally:
            connection.close()

    def reply(self, status, headers, data, most=None):
        self.send_response_only(status)
        for name, value in ({"content-length": str(len(data))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:most])

    def refuse(self, status, code, message):
        self.reply(
            status,
            {"retry-after": self.server.retry_after} if self.server.retry_after else {},
            f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode(),
        )

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()


class Bucket:
    """A new bucket. Its methods use boto3 and go around the proxy."""

    def __init__(self, server):
        self.client, self.proxy, self.name = server.client, server.proxy, f"b{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def files(self, prefix):
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in self.names(f"{prefix}/")}

    def unfinished_uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])]


@dataclass
class Server:
    client: object
    proxy: Proxy
    environment: dict  # what makes unshard use it


@contextmanager
def s3_server():
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    s3fs.S3FileSystem.clear_instance_cache()  # a client remembers the endpoint of an earlier server
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    port = moto.get_host_and_port()[1]
    proxy = Proxy(port)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    credentials = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET}
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **credentials)
    environment = {name.upper(): value for name, value in credentials.items()}
    environment["AWS_ENDPOINT_URL"] = environment["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{proxy.server_port}"
    try:
        yield Server(client, proxy, environment | {"AWS_DEFAULT_REGION": "us-east-1"})
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        proxy.shutdown()
        proxy.server_close()
        moto.stop()
