"""Every store behaves alike, so that nothing above has to know which one it has."""

import array
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilient_optim.schema.errors import InvalidArgumentError, StorageError
from resilient_optim.serialization.store import open_store
from tests.serialization.store.places import BUCKETS, MIB, PLACES, fetch, names, noise, put, race


def test_reads_and_their_edges(store):
    data = noise(1000)
    store.write("a", [data[:1], b"", memoryview(data)[1:]], len(data))
    assert store.size("a") == 1000
    for limit in (0, 1, 999, 1000, 1001, 1 << 70):
        assert store.read("a", limit) == data[:limit]
    for offset, length in ((0, 1000), (999, 1), (17, 200), (5, 0), (1000, 0)):
        assert fetch(store, "a", offset, length) == data[offset : offset + length]
    for offset, length in ((0, 1001), (999, 2), (1000, 1), (5000, 1), (1 << 70, 1)):
        with pytest.raises(EOFError):
            fetch(store, "a", offset, length)
    floats = array.array("f", [1.5, 2.5])
    store.write("floats", [memoryview(floats)], 8)
    store.read_into("floats", 4, memoryview(floats)[:1])
    assert list(floats) == [2.5, 2.5]
    store.write("empty", [], 0)
    assert (store.size("empty"), store.read("empty", 10)) == (0, b"")


def test_one_read_fills_many_buffers_in_turn(store):
    data, buffers = noise(9000), [bytearray(i % 5) for i in range(3000)]  # more than one preadv
    put(store, "a", data)
    store.read_into("a", 7, *map(memoryview, buffers))
    assert b"".join(buffers) == data[7:6007]
    with pytest.raises(EOFError):
        store.read_into("a", 3001, *map(memoryview, buffers))


def test_missing_things_and_listings(store):
    assert store.entries() == []
    store.remove("nothing")
    store.remove_if_empty()
    put(store, "a", b"abc")
    put(store.child("sub"), "b", b"b")
    put(store.parent().child("run-2"), "other", b"b")
    file, directory = store.entries()
    assert (file[:3], directory[:3]) == (("a", False, 3), ("sub", True, 0))
    assert file.modified == pytest.approx(time.time(), abs=120)
    assert store.child("a").entries() == []
    for where, name in ((store, "nothing"), (store, "sub"), (store.child("a"), "below")):
        for read in (where.size, lambda name: where.read(name, 5)):  # noqa: B023
            with pytest.raises(FileNotFoundError):
                read(name)
        with pytest.raises(FileNotFoundError):
            fetch(where, name, 0, 1)
    assert (store.name, store.child("sub").parent().url) == ("run", store.url)
    store.child("sub").remove_if_empty()
    assert names(store.child("sub")) == ["b"]
    store.child("sub").remove("b")
    store.child("sub").remove_if_empty()
    assert names(store) == ["a"]


def test_names_are_literal(store):
    odd = ["run1", "run[1]", "run*", "a b+c", "größe-模型", "50%25"]
    for name in odd:
        put(store, name, name.encode())
    store.child("d[1] é").commit("m[0]", b"m", overwrite=False)
    assert names(store.child("d[1] é")) == ["m[0]"]
    assert [store.read(name, 99).decode() for name in odd] == odd
    store.remove("run[1]")
    store.remove("run*")
    assert set(names(store)) == {*odd, "d[1] é"} - {"run[1]", "run*"}
    for name in ("", ".", "..", "a/b", "../a", "a\0"):
        for call in (store.child, store.size, store.remove, lambda name: put(store, name, b"")):
            with pytest.raises(InvalidArgumentError):
                call(name)


def test_a_large_file_from_a_reused_buffer_is_read_by_many_threads(store):
    data, step = noise(17 * MIB + 5), 3 * MIB + 1

    def chunks():
        buffer = memoryview(bytearray(step))
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            buffer[: len(piece)] = piece
            yield buffer[: len(piece)]

    store.write("big", chunks(), len(data))
    assert fetch(store, "big", 3, len(data) - 3) == data[3:]
    offsets = range(0, 16 * MIB, 2 * MIB + 7)
    with ThreadPoolExecutor(8) as pool:
        pieces = list(pool.map(lambda offset: fetch(store, "big", offset, 9999), offsets))
    assert pieces == [data[offset : offset + 9999] for offset in offsets]


@pytest.mark.parametrize(("size", "kind"), [(10, FileNotFoundError), (9 * MIB, KeyboardInterrupt)])
def test_a_failed_write_leaves_nothing(store, size, kind):
    error = kind("from the source")

    def chunks():
        yield bytes(size)
        raise error

    for declared in (size, 2 * size):
        with pytest.raises(kind) as caught:
            store.write("a", chunks(), declared)
        assert caught.value is error
    for declared in (9, 11):
        with pytest.raises(InvalidArgumentError):
            store.write("a", [bytes(10)], declared)
    assert (store.entries(), store.pending_uploads()) == ([], [])


def test_only_an_overwriting_commit_replaces_a_file(store):
    store.commit("m", b"first", overwrite=False)
    for data in (b"first", b"second", b""):
        with pytest.raises(FileExistsError):
            store.commit("m", data, overwrite=False)
        with pytest.raises(FileExistsError):
            put(store, "m", data)
    assert store.read("m", 99) == b"first"
    store.commit("m", b"2nd", overwrite=True)
    store.commit("new", b"new", overwrite=True)
    assert (store.read("m", 99), names(store)) == (b"2nd", ["m", "new"])


# Not GCS, whose emulator ignores ifGenerationMatch.
@pytest.mark.parametrize("place", [name for name in PLACES if name != "gcs"], indirect=True)
def test_one_racing_writer_wins(store):
    for turn in range(4):
        directory = store.child(f"step-{turn}")
        winners = race([directory] * 6, "m", [noise(5000, seed) for seed in range(6)])
        assert winners == [directory.read("m", 9999)]
        assert names(directory) == ["m"]


def test_another_client_is_seen_at_once(place, store):
    other = open_store(place.url.replace("/run", "/run/"), place.options)
    put(store, "a", b"a")
    assert names(store) == ["a"]
    put(other, "b", b"b")
    other.remove("a")
    assert names(store) == ["b"]
    with pytest.raises(FileNotFoundError):
        store.size("a")


@pytest.mark.parametrize("place", BUCKETS, indirect=True)
def test_a_missing_bucket_is_not_an_empty_run(place):
    store = open_store(place.url.replace("bucket-", "absent-"), place.options)
    for call in (
        store.entries,
        lambda: store.size("a"),
        lambda: store.read("a", 1),
        lambda: fetch(store, "a", 0, 1),
        lambda: put(store, "a", b"a"),
        lambda: store.commit("a", b"a", overwrite=False),
        lambda: store.remove("a"),
    ):
        with pytest.raises(StorageError, match="bucket does not exist"):
            call()
