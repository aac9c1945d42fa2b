"""An S3 server on 127.0.0.1, and a proxy before it that drops connections.

The server is moto's, made to answer one request at a time so that create-if-absent is atomic. With
STOKER_TEST_MINIO set to the path of MinIO's program, it is that.
"""

import io
import logging
import os
import random
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from select import select

KEY, SECRET = "dummy-key-id", "dummy-secret-key"


def variables(port):
    """With a key and an endpoint, the client has no reason to ask anywhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


def client(port):
    """Another library's, to see what the bucket really holds."""
    import boto3
    from botocore.config import Config

    session = boto3.Session(KEY, SECRET, region_name="us-east-1")
    config = Config(proxies={}, defaults_mode="legacy")
    return session.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config)


def serving():
    """Gives the port."""
    return _minio(path) if (path := os.environ.get("STOKER_TEST_MINIO")) else _moto()


@contextmanager
def _moto():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, turn = create_backend_app("s3"), threading.Lock()

    def in_turn(request, respond):
        length = int(request.get("CONTENT_LENGTH") or 0)
        if len(body := request["wsgi.input"].read(length)) < length:
            respond("400 Bad Request", [])
            return [b"<Error><Code>IncompleteBody</Code></Error>"]
        with turn:
            return list(app(request | {"wsgi.input": io.BytesIO(body)}, respond))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, in_turn, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield server.port
    finally:
        server.shutdown()


@contextmanager
def _minio(program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    own |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with tempfile.TemporaryDirectory() as home:
        words = [program, "server", f"{home}/data", "--quiet", "--address", f"127.0.0.1:{port}"]
        server = subprocess.Popen(words, env=own | {"HOME": home, "PATH": os.environ["PATH"]})
        try:
            while server.poll() is None:
                with suppress(Exception):
                    client(port).list_buckets()
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.kill()
            server.wait()


class Proxy(socketserver.ThreadingTCPServer):
    """Cuts a `share` of what passes short, both ways: so some requests work, but go unanswered."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.port = target, self.server_address[1]
        self.share, self.dropped, self.chance = 0.0, 0, random.Random(0)
        self.change = lambda data: data
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, near = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target)) as far:
            while data := (source := select([near, far], [], [])[0][0]).recv(1 << 20):
                sink = far if source is near else near
                if proxy.chance.random() < proxy.share:
                    proxy.dropped += 1
                    sink.sendall(data[: proxy.chance.randrange(len(data))])
                    return
                sink.sendall(proxy.change(data))
