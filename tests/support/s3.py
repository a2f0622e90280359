"""A real MinIO, and a relay in front of it that can be told to fail."""

import http.client
import http.server
import os
import sys
import threading
import uuid
from contextlib import contextmanager

import boto3
import pytest

from tests.support.servers import free_port, program, serving

BUCKET, USER, PASSWORD = "results", "made-up-user", "made-up-password-5c1d"
# Keeps boto3 from every source of settings but the variables that a test gives it.
CLOSED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}


class Minio:
    def __init__(self, host, port):
        self.host, self.port = host, port
        self.environ = CLOSED | {
            "AWS_ENDPOINT_URL_S3": f"http://{host}:{port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
        }

    def new_location(self):
        return f"s3://{BUCKET}/sweeps/{uuid.uuid4().hex[:8]}"

    def use(self, monkeypatch, endpoint=None):
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        for name, value in (self.environ | ({"AWS_ENDPOINT_URL_S3": endpoint} if endpoint else {})).items():
            monkeypatch.setenv(name, value)


@contextmanager
def minio(folder, host="127.0.0.1"):
    server = Minio(host, free_port())
    argv = [program("minio"), "server", "--quiet", "--address", f"{host}:{server.port}", folder / "data"]
    quiet = {f"MINIO_{name}": "off" for name in ("UPDATE", "CALLHOME_ENABLE", "BROWSER")}
    env = quiet | {"HOME": str(folder), "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    with serving(argv, f"http://{host}:{server.port}/minio/health/cluster", folder / "minio.log", env):
        with pytest.MonkeyPatch.context() as patch:
            server.use(patch)
            boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
        yield server


class Relay(http.server.ThreadingHTTPServer):
    """`fault(method, path)` returns None, a status, "cut", "answer lost" or "unconditional"."""

    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.target, self.url = server, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.seen = lambda method, path: None, []

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a killed driver resets its connections
            super().handle_error(request, address)


class _Relayed(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        status, headers, data = fault, [("Content-Length", "0")], b""
        if fault in (None, "answer lost"):
            status, headers, data = self.forward(body)
        elif fault == "unconditional":
            is_conditional = "If-None-Match" in self.headers
            status, headers, data = self.forward(body)
            if is_conditional and status == 412:
                status, headers, data = 200, [("Content-Length", "0")], b""
        if fault in ("cut", "answer lost"):
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def forward(self, body):
        connection = http.client.HTTPConnection(self.server.target.host, self.server.target.port)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            data = answer.read()
        finally:
            connection.close()
        kept = [
            pair for pair in answer.getheaders() if pair[0] not in ("Content-Length", "Transfer-Encoding")
        ]
        return answer.status, [*kept, ("Content-Length", str(len(data)))], data

    do_GET = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def relay_to(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
