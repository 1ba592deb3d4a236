"""S3 under faults: lost replies, outages, dead uploads, forks and the end of the process."""

import os
import subprocess
import sys
import threading
import time

import pytest
from aiobotocore.client import AioBaseClient
from botocore.exceptions import ClientError

from resilient_optim.schema.errors import StorageError
from resilient_optim.serialization.store import open_store, parts, s3, s3_client
from resilient_optim.serialization.store.remote import part_size
from tests.checkpoint.manager.helpers import filled, resumed
from tests.s3_servers import Relay, free_port, requests_sent
from tests.serialization.store.places import MIB, everything_said, fetch, names, noise, put, race
from tools.campaigns.subject import Place, unlisted_files


def new_store(server, **options):
    return open_store(f"{server.new_bucket()}/run", server.storage_options | options)


def bucket_of(store):
    return store.url.split("/")[2]


def test_a_lost_reply_is_no_conflict(s3_server):
    relay = Relay(s3_server.port)
    relay.start()
    store = new_store(s3_server, endpoint_url=f"http://127.0.0.1:{relay.port}")
    relay.lose_reply_to(b"PUT ", b"/run/m")
    store.commit("m", b"mine", overwrite=False)
    relay.lose_reply_to(b"POST ", b"uploadId=")
    put(store, "big", bytes(9 * MIB))
    assert (relay.lost, store.read("m", 9), store.size("big")) == (2, b"mine", 9 * MIB)
    relay.stop()


def test_one_writer_wins_even_with_equal_bytes(s3_server):
    store = new_store(s3_server)
    for turn in range(3):
        assert race([store] * 6, f"m{turn}", [b"same"] * 6) == [b"same"]


def test_an_upload_outlives_a_restart_and_fails_in_a_longer_outage(s3_server, monkeypatch):
    monkeypatch.setattr(s3, "CLEANUP_SECONDS", 0)
    store, data = new_store(s3_server), noise(17 * MIB)
    hasty = open_store(store.url, s3_server.storage_options | {"retry_seconds": 0.2})
    comeback = threading.Timer(0.3, s3_server.start)

    def chunks(then):
        yield data[: 9 * MIB]
        s3_server.stop()
        then()
        yield data[9 * MIB :]

    try:
        with pytest.raises(StorageError, match="unreachable"):
            hasty.write("lost", chunks(lambda: None), len(data))
    finally:
        s3_server.start()
    try:
        store.write("a", chunks(comeback.start), len(data))
    finally:
        comeback.join()
    assert (names(store), fetch(hasty, "a", 0, len(data)) == data) == (["a"], True)


def test_only_uploads_below_the_directory_are_listed_and_aborted(s3_server):
    store, client = new_store(s3_server), s3_server.client()
    for key in ("run/step-1/shard", "run-2/shard"):
        where = {"Bucket": bucket_of(store), "Key": key}
        upload = client.create_multipart_upload(**where)["UploadId"]
        client.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"part")
    (pending,) = store.pending_uploads()
    assert pending.path == "step-1/shard" and 0 <= time.time() - pending.active < 600
    store.abort_upload(pending)
    assert [upload.path for upload in store.parent().pending_uploads()] == ["run-2/shard"]


def test_listings_span_pages_and_skip_folder_markers(s3_server):
    store = new_store(s3_server, s3_additional_kwargs={"MaxKeys": 2})
    for key in ("", "a", "b", "c/x", "d", "e"):
        s3_server.client().put_object(Bucket=bucket_of(store), Key=f"run/{key}", Body=b"")
    assert names(store) == list("abcde")


@pytest.mark.parametrize(
    ("status", "code", "retried"),
    [(409, "ConditionalRequestConflict", True), (503, "SlowDown", True), (403, "Denied", False)],
)
def test_only_transient_replies_are_retried(moto_server, monkeypatch, status, code, retried):
    store, real, attempts = new_store(moto_server), AioBaseClient._make_api_call, []

    async def flaky(self, method, *args, **kwargs):
        if method == "PutObject":
            attempts.append(method)
            if len(attempts) < 3:
                reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
                raise ClientError(reply, method)
        return await real(self, method, *args, **kwargs)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", flaky)
    if retried:
        store.commit("m", b"m", overwrite=False)
    else:
        with pytest.raises(StorageError, match="access is denied"):
            store.commit("m", b"m", overwrite=False)
    assert (len(attempts), names(store)) == ((3, ["m"]) if retried else (1, []))


def refuse(monkeypatch, status, code, when):
    """Refuse the requests for whose parameters `when` holds, as some providers do."""
    real = AioBaseClient._make_api_call

    async def picky(self, method, parameters):
        if when(parameters):
            reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise ClientError(reply, method)
        return await real(self, method, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", picky)


@pytest.mark.parametrize(
    "refusal",
    [
        (501, "NotImplemented", lambda asked: "IfNoneMatch" in asked),
        (400, "InvalidRequest", lambda asked: asked.get("Prefix", "")[-1:] not in ("", "/")),
    ],
    ids=["no conditional writes", "a directory bucket"],
)
def test_a_run_on_a_server_that_lacks_something(minio_server, monkeypatch, refusal):
    place = Place(minio_server.new_bucket() + "/run", minio_server.storage_options)
    refuse(monkeypatch, *refusal)
    digests = filled(place, 2, keep_last=1)
    assert resumed(place) == (2, digests[2]) and unlisted_files(place) == []
    with pytest.raises(FileNotFoundError):
        open_store(*place).size("absent")


def test_one_writer_wins_without_conditional_writes(minio_server, monkeypatch):
    store = new_store(minio_server)
    refuse(monkeypatch, 501, "NotImplemented", lambda asked: "IfNoneMatch" in asked)
    for name in "abc":
        assert race([store] * 4, name, [noise(9, i) for i in range(4)]) == [store.read(name, 99)]
    assert names(store) == list("abc")
    put(store, f"d.{'0' * 16}.tmp", b"")  # the claim of a writer that was killed
    monkeypatch.setattr(s3, "STALE_CLAIM_SECONDS", 0.2)
    store.commit("d", b"d", overwrite=False)
    mine, claim = (entry.modified for entry in store.entries()[3:])
    assert mine - claim > 0.2


def test_checksum_headers_go_only_to_amazon_or_where_asked_for(moto_server, monkeypatch):
    def checksums(**options):
        store = new_store(moto_server, **options)
        with requests_sent() as sent:
            put(store, "a", b"a")
            assert store.read("a", 9) == b"a"
        return [name for request in sent for name in request.headers if "checksum" in name.lower()]

    assert checksums() == []
    assert checksums(config_kwargs={"request_checksum_calculation": "when_supported"})
    monkeypatch.setattr(s3_client, "_AMAZON", ("127.0.0.1",))
    assert checksums()


def test_a_tree_gives_up_beyond_its_requests(minio_server):
    store = new_store(minio_server, s3_additional_kwargs={"MaxKeys": 2})
    for name in "abc":
        put(store.child("step"), name, name.encode())
    assert store.tree(1) == {} and len(set(store.tree(2)["step"].values())) == 3


def test_wrong_credentials_are_an_error_without_them(minio_server):
    url = minio_server.new_bucket().replace("://", "://wrong-key:wrong/se+cret@")
    store = open_store(url, {"endpoint_url": minio_server.endpoint})
    for call in (store.entries, lambda: store.size("a"), lambda: store.read("a", 1)):
        with pytest.raises(StorageError, match="access is denied") as caught:
            call()
        assert "wrong" not in everything_said(caught.value) + repr(store)


def test_an_unreachable_store_is_not_empty(moto_server):
    nowhere = {"endpoint_url": f"http://me:hunter2@127.0.0.1:{free_port()}", "retry_seconds": 0}
    with pytest.raises(StorageError, match="unreachable") as caught:
        open_store("s3://bucket/run", moto_server.storage_options | nowhere).entries()
    assert "hunter2" not in everything_said(caught.value)


def test_a_forked_child_and_a_thread_that_outlives_main_can_write(moto_server):
    script = """
import os, sys, threading
from resilient_optim.serialization.store import open_store
store = open_store(sys.argv[1])
def write(name):
    store.write(name, [bytes(9 << 20)], 9 << 20)
write("before")
if os.fork() == 0:
    write("child")
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), write("late"))).start()
"""
    store = new_store(moto_server)
    environment = os.environ | moto_server.environment
    subprocess.run([sys.executable, "-c", script, store.url], env=environment, timeout=100)
    assert names(store) == ["before", "child", "late"]


def test_uploads_run_at_once_within_one_budget(monkeypatch):
    monkeypatch.setattr(parts, "BUDGET_BYTES", 500)
    held, peaks, sent, received = set(), [], [], {}

    def upload(name):
        def chunks():
            for number in range(1, 21):
                held.add((name, number))
                peaks.append(len(held))
                yield bytes([number]) * 100

        def send(number, part):
            time.sleep(0.01)
            held.remove((name, number))
            sent.append(part)
            return part.reader().read(1)[0]

        received[name] = parts.send_parts(chunks(), 2000, 100, send)

    threads = [threading.Thread(target=upload, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert received == {name: list(range(1, 21)) for name in "abc"}
    assert 1 < max(peaks) <= 5
    assert all(part.memory.closed for part in sent)


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert part_size(size) * 10_000 >= size
