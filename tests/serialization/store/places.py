"""The stores that the contract is checked on, and helpers for the tests."""

import os
import random
import secrets
import traceback
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import NamedTuple

from tests.serialization.store.emulators import AZURE_ACCOUNT, AZURE_KEY

MIB = 1 << 20


class Place(NamedTuple):
    url: str
    options: dict


def local(request):
    return str(request.getfixturevalue("tmp_path") / "top" / "run"), {}


def memory(request):
    return f"memory://{secrets.token_hex(6)}/run", {}


def chained(request):
    return f"dir://top/run::file://{request.getfixturevalue('tmp_path')}", {}


def s3(name):
    def place(request):
        server = request.getfixturevalue(f"{name}_server")
        return f"{server.new_bucket()}/top/run", server.storage_options

    return place


def gcs(request):
    # Otherwise gcsfs asks Google's gRPC service, not the emulator, for the bucket's type.
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    import gcsfs

    endpoint = request.getfixturevalue("gcs_endpoint")
    options = {"endpoint_url": endpoint, "token": "anon", "project": "p"}
    bucket = f"bucket-{secrets.token_hex(6)}"
    gcsfs.GCSFileSystem(**options).mkdir(bucket)
    return f"gs://{bucket}/top/run", options


def azure(request):
    import adlfs

    endpoint = request.getfixturevalue("azure_endpoint")
    options = {
        "connection_string": f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};"
        f"AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/{AZURE_ACCOUNT}"
    }
    container = f"bucket-{secrets.token_hex(6)}"
    adlfs.AzureBlobFileSystem(**options).mkdir(container)
    return f"az://{container}/top/run", options


BUCKETS = {"moto": s3("moto"), "minio": s3("minio"), "gcs": gcs, "azure": azure}
PLACES = {"local": local, "memory": memory, "chained": chained} | BUCKETS


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put(store, name, data):
    store.write(name, [data], len(data))


def fetch(store, name, offset, length):
    buffer = bytearray(length)
    store.read_into(name, offset, memoryview(buffer))
    return bytes(buffer)


def names(store):
    return [entry.name for entry in store.entries()]


def race(stores, name, payloads):
    """Commit from one thread each, all at once. Returns the payloads of those told they won."""
    start = Barrier(len(stores))

    def commit(store, payload):
        start.wait()
        try:
            store.commit(name, payload, overwrite=False)
        except FileExistsError:
            return None
        return payload

    with ThreadPoolExecutor(len(stores)) as pool:
        return [won for won in pool.map(commit, stores, payloads) if won is not None]


def everything_said(error):
    """All the text in an exception's chain, the suppressed context included."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error) + repr(vars(error))
    return own + everything_said(error.__cause__) + everything_said(error.__context__)
