"""Checkpoints on real servers."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from resilient_optim.schema.errors import CheckpointNotFoundError
from resilient_optim.serialization import foreign
from tests.s3_servers import moto_server  # noqa: F401
from tests.serialization.foreign.cases import FIXTURES, assert_same, expected, values


def test_a_trainer_run_on_s3(moto_server):  # noqa: F811
    case, url, options = "hf_trainer_adamw", moto_server.new_bucket(), moto_server.storage_options
    for file in (FIXTURES / case / "checkpoint-8").iterdir():
        key, bucket = f"run/checkpoint-8/{file.name}", url.removeprefix("s3://")
        moto_server.client().put_object(Bucket=bucket, Key=key, Body=file.read_bytes())
    assert_same(values(foreign.read(f"{url}/run", storage_options=options)), expected(case))
    assert foreign.read(f"{url}/run/checkpoint-8/optimizer.pt", storage_options=options).step == 8
    with pytest.raises(CheckpointNotFoundError):
        foreign.read(f"{url}/other", storage_options=options)


def test_a_web_server_has_no_listings():
    handler = partial(SimpleHTTPRequestHandler, directory=FIXTURES)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            for path in ("hf_trainer_adamw/checkpoint-8", "lightning/last.ckpt"):
                found = values(foreign.read(f"{root}/{path}"))
                assert_same(found, expected(path.partition("/")[0]))
        finally:
            server.shutdown()
