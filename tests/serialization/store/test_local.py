"""The local store is durable, and stays correct on mounts that lack links or renames."""

import errno
import ntpath
import os
import re
import subprocess
import sys
import types

import pytest

from resilient_optim.schema.errors import InvalidArgumentError, StorageError
from resilient_optim.serialization.store import open_store, syscalls
from tests.serialization.store.places import MIB, fetch, names, noise, put, race


def failing(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


def test_spellings_of_a_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    name = "my run[1]::é%20"
    path = tmp_path / name
    spellings = [path, name, f"./{name}//", f"~/{name}", f"file://{path}/", f"x/../{name}"]
    stores = [open_store(spelling) for spelling in spellings]
    monkeypatch.chdir("/")
    assert {(store.url, store.name) for store in stores} == {(str(path), name)}
    put(stores[1], "a", b"a")
    assert (path / "a").read_bytes() == b"a"


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/runs/a", r"C:\runs\a"),
        (r"FILE:///c:\runs\a", r"c:\runs\a"),
        ("file://localhost/C:/runs/a/", r"C:\runs\a"),
        ("file://C:/runs/a", r"C:\runs\a"),
        ("file:////server/share/a", r"\\server\share\a"),
    ],
)
def test_file_urls_on_windows(monkeypatch, url, path):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        found = open_store(url).url
    assert found == path


def test_a_drive_letter_is_a_plain_name_elsewhere():
    assert open_store("file:///C:/runs/a").url == "/C:/runs/a"


@pytest.mark.parametrize("location", ["", None, "a\0b", "s3:/bucket/run"])
def test_what_is_no_path_is_refused(location):
    with pytest.raises(InvalidArgumentError):
        open_store(location)


def test_a_local_store_imports_nothing_heavy(tmp_path):
    script = """
import sys
from resilient_optim.serialization.store import open_store
store = open_store(sys.argv[1])
store.commit("m", b"m", overwrite=False)
print(store.read("m", 1), {"fsspec", "torch", "numpy", "ctypes", "asyncio"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, f"file://{tmp_path}"])
    assert output.split() == [b"b'm'", b"set()"]


def test_everything_is_synced_before_the_commit_appears(tmp_path, monkeypatch):
    events, link = [], os.link
    monkeypatch.setattr(syscalls, "sync", lambda fd: events.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(os, "link", lambda old, new: (events.append(old), link(old, new)))
    step = tmp_path / "run" / "step"
    put(open_store(step), "shard", b"data")
    open_store(step).commit("manifest", b"{}", overwrite=False)
    (temporary,) = (event for event in events if isinstance(event, str))
    assert re.fullmatch(r"manifest\.[0-9a-f]{16}\.tmp", os.path.basename(temporary))
    moment = events.index(temporary)
    paths = (tmp_path, step.parent, step / "shard", step, step / "manifest")
    assert events[:moment] == [path.stat().st_ino for path in paths]
    assert step.stat().st_ino in events[moment:]


def test_macos_gets_a_full_sync(tmp_path, monkeypatch):
    commands = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda fd, code: commands.append(code))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(sys, "platform", "darwin")
    put(open_store(tmp_path), "a", b"a")
    assert commands == [51, 51]


def test_the_umask_decides_the_mode(tmp_path):
    previous = os.umask(0o027)
    try:
        put(open_store(tmp_path / "run"), "a", b"a")
        open_store(tmp_path / "run").commit("m", b"m", overwrite=False)
    finally:
        os.umask(previous)
    modes = [(tmp_path / "run" / name).stat().st_mode & 0o777 for name in ("", "a", "m")]
    assert modes == [0o750, 0o640, 0o640]


@pytest.mark.parametrize("lacks", [1, 2, 3], ids=["links", "exclusive rename", "any rename"])
def test_commits_on_poorer_file_systems(tmp_path, monkeypatch, lacks):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    if lacks >= 2:
        monkeypatch.setattr(syscalls, "rename_exclusively", failing(errno.EINVAL))
    if lacks >= 3:
        monkeypatch.setattr(os, "rename", failing(errno.ENOSYS))
        monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    for turn in range(5):
        store = open_store(tmp_path / str(turn))
        assert race([store] * 6, "m", [noise(99, i) for i in range(6)]) == [store.read("m", 999)]
        store.commit("m", b"new", overwrite=True)
        assert (names(store), store.read("m", 999)) == (["m"], b"new")


def test_the_claim_of_a_killed_writer_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(syscalls, "rename_exclusively", failing(errno.EINVAL))
    claim = tmp_path / f"m.{'0' * 16}.tmp"
    claim.touch()
    os.utime(claim, (0, 0))
    open_store(tmp_path).commit("m", b"m", overwrite=False)
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize(("call", "code"), [("link", errno.EEXIST), ("replace", errno.ENOENT)])
def test_a_reply_lost_by_nfs_is_no_failure(tmp_path, monkeypatch, call, code):
    real = getattr(os, call)
    monkeypatch.setattr(os, call, lambda old, new: (real(old, new), failing(code)()))
    open_store(tmp_path).commit("m", b"m", overwrite=call == "replace")
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, call):
    store = open_store(tmp_path)
    store.commit("m", b"old", overwrite=False)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ENOSPC))
        with pytest.raises(StorageError, match="disk is full"):
            put(store, "a", b"a")
        with pytest.raises(StorageError, match="disk is full"):
            store.commit("m", b"new", overwrite=True)
    assert (names(store), store.read("m", 9)) == (["m"], b"old")


def in_use(real, times, code=32):
    """`real`, after failing some times as it does on Windows while a file is open."""
    errors = [PermissionError(errno.EACCES, "Access is denied.") for _ in range(times)]

    def call(*paths):
        if errors:
            errors[-1].winerror = code
            raise errors.pop()
        real(*paths)

    return call


def test_windows_waits_for_a_file_that_is_open_elsewhere(tmp_path, monkeypatch):
    store = open_store(tmp_path / "step")
    monkeypatch.setattr(os, "unlink", in_use(os.unlink, 3))
    store.commit("m", b"old", overwrite=False)
    monkeypatch.setattr(os, "replace", in_use(os.replace, 3, code=5))
    store.commit("m", b"new", overwrite=True)
    assert (names(store), store.read("m", 9)) == (["m"], b"new")
    monkeypatch.setattr(os, "unlink", in_use(os.unlink, 3))
    monkeypatch.setattr(os, "rmdir", in_use(os.rmdir, 1))
    store.remove("m")
    store.remove_if_empty()
    assert os.listdir(tmp_path / "step") == []


def test_a_file_that_stays_open_is_named_and_kept(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.commit("m", b"old", overwrite=False)
    monkeypatch.setattr(syscalls, "IN_USE_SECONDS", 0.02)
    monkeypatch.setattr(os, "replace", in_use(os.replace, 99, code=5))
    with pytest.raises(StorageError, match="open in another program"):
        store.commit("m", b"new", overwrite=True)
    assert (names(store), store.read("m", 9)) == (["m"], b"old")
    monkeypatch.undo()
    monkeypatch.setattr(os, "unlink", in_use(os.unlink, 1, code=None))
    with pytest.raises(StorageError, match="Access is denied"):  # POSIX's refusals are final
        store.remove("m")


def test_short_writes_and_reads_are_continued(tmp_path, monkeypatch):
    write, read_at, data = os.write, syscalls.read_at, noise(MIB)
    monkeypatch.setattr(os, "write", lambda fd, view: write(fd, view[:9999]))
    monkeypatch.setattr(
        syscalls, "read_at", lambda fd, at, views: read_at(fd, at, [views[0][:7777]])
    )
    monkeypatch.delattr(os, "preadv")
    put(open_store(tmp_path), "a", data)
    assert fetch(open_store(tmp_path), "a", 1, MIB - 1) == data[1:]


def test_obstacles_are_not_mistaken_for_conflicts_or_empty_runs(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in ("file", "file/below", "dangling"):
        with pytest.raises(StorageError):
            open_store(tmp_path / name).commit("m", b"m", overwrite=False)
    with pytest.raises(FileNotFoundError):
        open_store(tmp_path).read("pipe", 1)
    assert names(open_store(tmp_path)) == ["file", "pipe"]
    monkeypatch.setattr(os, "scandir", failing(errno.EACCES))
    with pytest.raises(StorageError, match="Permission denied"):
        open_store(tmp_path).entries()
