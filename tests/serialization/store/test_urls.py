"""URLs, chains, missing drivers, and keeping secrets out of what we say."""

import pickle
import secrets
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from resilient_optim.schema.errors import InvalidArgumentError, ResilientOptimWarning, StorageError
from resilient_optim.serialization.store import open_store
from tests.serialization.store.places import everything_said, fetch, names, put


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("S3://bucket//a/./run/", "s3://bucket/a/run"),
        ("s3://KEY:se/cr+et@bucket/run@v1", "s3://bucket/run@v1"),
        ("https://token@127.0.0.1:8443/run/?sig=a@b#top", "https://127.0.0.1:8443/run"),
        ("http://127.0.0.1:80/a@b", "http://127.0.0.1:80/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("ftp://me:p@ss word@127.0.0.1/run?key=1", "ftp://127.0.0.1/run"),
        ("zip://run::http://me:pw@127.0.0.1/a.zip?sig=1", "zip://run::http://127.0.0.1/a.zip"),
        ("memory:///a?b/run", "memory://a?b/run"),
    ],
)
def test_public_urls(url, public):
    store = open_store(url)
    assert store.url == store.child("x").parent().url == public


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("nosuch://me:hunter2@host/run", None),
        ("s3://", None),
        ("s3://bucket/run?secret=hunter2", None),
        ("s3://bucket/a/../b", None),
        ("s3://bucket", "hunter2"),
        ("s3://bucket", {"retry_seconds": "hunter2"}),
    ],
)
def test_bad_urls_are_refused(url, options):
    with pytest.raises(InvalidArgumentError) as caught:
        open_store(url, options)
    assert "hunter2" not in everything_said(caught.value)


@pytest.mark.parametrize(
    ("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("abfs", "azure"), ("https", "http")]
)
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, extra):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(StorageError, match=rf"resilient-optim\[{extra}\]"):
        open_store(f"{scheme}://bucket/run")


def test_a_driver_that_quotes_secrets_is_censored(monkeypatch):
    class Talkative(MemoryFileSystem):
        def ls(self, path, **kwargs):
            try:
                raise ValueError("in-options")
            except ValueError as error:
                words = "in-options in-nested in-environment in-userinfo in-query x://a:in-text@b"
                raise PermissionError(f"denied: {words}") from error

    fsspec.register_implementation("talkative", Talkative, clobber=True)
    monkeypatch.setenv("SOME_SESSION_TOKEN", "in-environment")
    options = {"any": "in-options", "headers": {"Authorization": "Bearer in-nested"}}
    store = open_store("talkative://me:in-userinfo@host/run?sig=in-query", options)
    with pytest.raises(StorageError, match=r"talkative://host/run.*denied") as caught:
        store.entries()
    assert "in-" not in everything_said(caught.value)
    with pytest.raises(TypeError, match="credentials"):
        pickle.dumps(store)


def test_a_driver_that_loses_its_reply_has_still_committed(monkeypatch):
    real = MemoryFileSystem.pipe_file

    def twice(*args, **kwargs):
        real(*args, **kwargs)
        real(*args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", twice)
    store = open_store(f"memory://{secrets.token_hex(6)}")
    store.commit("m", b"m", overwrite=False)
    assert store.read("m", 9) == b"m"


def test_reading_inside_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("run/step/a", b"abcdef")
    store = open_store(f"zip://run::file://{tmp_path}/a.zip")
    assert (names(store), fetch(store.child("step"), "a", 2, 3)) == (["step"], b"cde")
    with pytest.raises(StorageError):
        put(store, "b", b"b")
    with pytest.raises(StorageError, match="missing"):
        open_store(f"zip://run::file://{tmp_path}/absent.zip").entries()


def test_chains_in_front_of_s3_never_serve_an_old_commit(moto_server):
    bucket, options = moto_server.new_bucket(), {"s3": moto_server.storage_options}
    with pytest.warns(ResilientOptimWarning, match="cache"):
        cached = open_store(f"simplecache::{bucket}/run", options)
    nested = open_store(f"dir://run::{bucket}", options)
    for writer, data in ((cached, b"old"), (nested, b"newer"), (cached, b"newest")):
        writer.commit("m", data, overwrite=True)
        assert cached.read("m", 9) == nested.read("m", 9) == data
        assert [entry.size for entry in nested.entries()] == [len(data)]
    assert options == {"s3": moto_server.storage_options}
