"""S3 servers on loopback: moto's always, and MinIO where its binary is found.

from tests.s3_servers import minio_server, moto_server, s3_server  # in a conftest.py

with run_minio() as server:  # in a script
    ro.save(server.new_bucket() + "/run", ..., storage_options=server.storage_options)
"""

# Scripts import this file, but like all tests it needs no annotations.
# mypy: allow-untyped-defs, allow-incomplete-defs

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

HOST = "127.0.0.1"
KEY, SECRET = "dummy-access-key", "dummy-secret-value"
NO_MINIO = "MinIO was not found: set ROPTIM_MINIO to its binary, or put minio on PATH"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def find_minio() -> str | None:
    return shutil.which(os.environ.get("ROPTIM_MINIO") or "minio")


def launch(command, connect, log, environment, cwd=None):
    """Start a server, and return its process once `connect()` raises no `OSError`."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), connect():
                return process
            time.sleep(0.05)
        raise RuntimeError(f"{command} did not start:\n{log.read_text()[-2000:]}")
    except BaseException:
        process.kill()
        process.wait()
        raise


@contextmanager
def requests_sent():
    """Yields a list of each HTTP request that s3fs sends, from any thread."""
    from aiobotocore.httpsession import AIOHTTPSession

    sent, send = [], AIOHTTPSession.send

    async def watched(session, request):
        sent.append(request)
        return await send(session, request)

    with mock.patch.object(AIOHTTPSession, "send", watched):
        yield sent


class Relay:
    """Forwards TCP to a local port. It can go down, and lose the reply to a chosen request."""

    def __init__(self, target):
        self.target, self.port = target, 0
        self.lost = 0
        self._lose, self._sockets = None, set()

    def lose_reply_to(self, *words):
        """Cut the connection when the answer comes to the next request that has all `words`."""
        self._lose = words

    def start(self):
        listener = socket.create_server((HOST, self.port))
        self.port = listener.getsockname()[1]
        self._listener = listener
        self._acceptor = threading.Thread(target=self._accept, args=(listener,), daemon=True)
        self._acceptor.start()

    def stop(self):
        self._cut(self._listener)
        self._acceptor.join()
        self._cut(*self._sockets)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                server = socket.create_connection((HOST, self.target))
                doomed = threading.Event()
                for source, sink in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(source)
                    arguments = (source, sink, source is client, doomed)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, is_request, doomed):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if is_request and self._lose and all(word in data for word in self._lose):
                    self._lose = None
                    doomed.set()
                if not is_request and doomed.is_set() and b"HTTP/1.1 2" in data:
                    self.lost += 1
                    break
                sink.sendall(data)
        self._cut(source, sink)

    def _cut(self, *sockets):
        for each in sockets:
            self._sockets.discard(each)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


class S3Server:
    """`stop()` cuts every connection; `start()` comes back on the same port with the same data."""

    name: str
    port: int

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._process = None

    @property
    def endpoint(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def storage_options(self) -> dict:
        client = {"region_name": "us-east-1"}
        return {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": self.endpoint,
            "client_kwargs": client,
        }

    @property
    def environment(self) -> dict[str, str]:
        """What a subprocess needs to reach this server with no `storage_options`."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        """A plain botocore client, to look at the server without the code under test."""
        import botocore.session

        if not hasattr(self, "_client"):
            self._client = botocore.session.Session().create_client(
                "s3",
                "us-east-1",
                endpoint_url=self.endpoint,
                aws_access_key_id=KEY,
                aws_secret_access_key=SECRET,
            )
        return self._client

    def new_bucket(self) -> str:
        """Create an empty bucket and return its URL."""
        name = f"bucket-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def restart(self, downtime: float = 0.0) -> None:
        self.stop()
        time.sleep(downtime)
        self.start()

    def _launch(self, command, ready_url, **environment):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        connect = partial(direct.open, ready_url, timeout=30)
        self._process = launch(command, connect, self._directory / "server.log", environment)

    def _kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()


class Moto(S3Server):
    """moto keeps its data in memory, so what goes down is a relay in front of it."""

    name = "moto"

    def start(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self._relay = Relay(free_port())
            port = str(self._relay.target)
            command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", port]
            self._launch(command, f"http://{HOST}:{port}/", MOTO_PORT=port)
        self._relay.start()
        self.port = self._relay.port

    def stop(self) -> None:
        self._relay.stop()


class Minio(S3Server):
    """`stop()` is a SIGKILL."""

    name = "minio"
    port = 0

    def start(self) -> None:
        binary = find_minio()
        if binary is None:
            raise RuntimeError(NO_MINIO)
        port = self.port or free_port()
        data, certificates = self._directory / "data", self._directory / "certs"
        self._launch(
            [binary, "server", data, "--address", f"{HOST}:{port}", "--certs-dir", certificates],
            f"http://{HOST}:{port}/minio/health/cluster",
            MINIO_ROOT_USER=KEY,
            MINIO_ROOT_PASSWORD=SECRET,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
        )
        self.port = port

    def stop(self) -> None:
        self._kill()


@contextmanager
def _run(kind):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory(prefix=f"roptim-{kind.name}-") as directory:
        server = kind(Path(directory))
        try:
            try:
                server.start()
            except RuntimeError:  # Another process may have taken the port that was free.
                server.start()
            yield server
            server.stop()
        finally:
            server._kill()


@contextmanager
def run_moto() -> Iterator[S3Server]:
    with _run(Moto) as server:
        yield server


@contextmanager
def run_minio() -> Iterator[S3Server]:
    """Raises `RuntimeError` if `find_minio()` finds none."""
    with _run(Minio) as server:
        yield server


@pytest.fixture(scope="session")
def moto_server():
    pytest.importorskip("moto")
    with run_moto() as server:
        yield server


@pytest.fixture(scope="session")
def minio_server():
    if find_minio() is None:
        pytest.skip(NO_MINIO)
    with run_minio() as server:
        yield server


@pytest.fixture(params=["moto", "minio"])
def s3_server(request):
    """Each server in turn. Import `moto_server` and `minio_server` along with it."""
    return request.getfixturevalue(f"{request.param}_server")
