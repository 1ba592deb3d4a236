"""Emulators of Google Cloud Storage and Azure Blob Storage, on loopback."""

import shutil
import socket
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from tests.s3_servers import HOST, free_port, launch

AZURE_ACCOUNT, AZURE_KEY = "dummy", "ZHVtbXk="


@contextmanager
def serving(command, port, folder, **environment):
    """Run a server, and yield its URL once its port accepts connections."""
    connect = partial(socket.create_connection, (HOST, port))
    process = launch(command, connect, folder / "server.log", environment, cwd=folder)
    try:
        yield f"http://{HOST}:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def gcs_endpoint(tmp_path_factory):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host", HOST, "--port", str(port)]
    with serving(command, port, tmp_path_factory.mktemp("gcs")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure_endpoint(tmp_path_factory):
    if (binary := shutil.which("azurite-blob")) is None:
        pytest.skip("needs azurite-blob on PATH")
    port = free_port()
    command = [binary, "--blobHost", HOST, "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--skipApiVersionCheck", "--disableTelemetry"]
    folder, accounts = tmp_path_factory.mktemp("azure"), f"{AZURE_ACCOUNT}:{AZURE_KEY}"
    with serving(command, port, folder, AZURITE_ACCOUNTS=accounts) as endpoint:
        yield endpoint
