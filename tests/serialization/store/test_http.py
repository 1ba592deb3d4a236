"""Reading from web servers, well-behaved or not."""

import base64
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from resilient_optim.schema.errors import StorageError
from resilient_optim.serialization.store import ListingUnsupportedError, open_store
from tests.serialization.store.places import everything_said, fetch, noise, put

DATA = noise(100_000)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(405 if "no HEAD" in self.server.habits else None)

    def do_GET(self):
        body = self.answer(None)
        self.server.sent += len(body)
        cut = self.server.cuts and self.server.cuts.pop()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def answer(self, status):
        server, headers = self.server, {}
        server.requests.append((self.path, dict(self.headers)))
        path = unquote(self.path.partition("?")[0])
        body = server.files.get(path, b"")
        status = status or (server.statuses.pop() if server.statuses else None)
        if f"{path}/" in server.files:
            status, headers = 301, {"Location": f"{path}/"}
        status = status or (200 if path in server.files else 404)
        if status == 200 and "Range" in self.headers and "no ranges" not in server.habits:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            end = min(end, len(body) - 1, start + 999 if "short ranges" in server.habits else end)
            status, span = (206, f"{start}-{end}") if start <= end else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{len(body)}"
            body = body[start : end + 1]
        if "no length" not in server.habits:
            headers["Content-Length"] = len(body)
        self.send_response(status)
        for name, value in (headers | {"ETag": hash(server.files.get(path))}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *args):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"/run/a": DATA, "/run/sub/": b"<html>", "/run/é [1]?#%/m": b"m"}
        server.habits, server.requests, server.statuses, server.cuts = (), [], [], []
        server.sent, server.url = 0, f"http://127.0.0.1:{server.server_port}/run"
        server.handle_error = lambda *args: None  # Clients hang up on bodies that they do not need.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "habits", ["", "short ranges", "no HEAD", "no ranges", "no ranges, no HEAD, no length"]
)
def test_reads_are_right_whatever_the_server_does(web, habits):
    web.habits, store = habits, open_store(web.url)
    assert store.size("a") == len(DATA)
    assert (store.read("a", 10), store.read("a", 10**6)) == (DATA[:10], DATA)
    assert fetch(store, "a", 95_000, 5000) == DATA[95_000:]
    assert store.child("é [1]?#%").read("m", 9) == b"m"
    for offset in (99_999, 100_000, 200_000):
        with pytest.raises(EOFError):
            fetch(store, "a", offset, 2)
    for name in ("absent", "sub"):
        with pytest.raises(FileNotFoundError):
            store.size(name)
        with pytest.raises(FileNotFoundError):
            fetch(store, name, 0, 1)
    web.files["/run/a"] = DATA[::-1]
    assert fetch(store, "a", 0, 10) == DATA[::-1][:10]


@pytest.mark.parametrize(("habits", "sent"), [("", 2000), ("no ranges", len(DATA))])
def test_nothing_is_downloaded_twice(web, habits, sent):
    web.habits, store, offsets = habits, open_store(web.url), range(0, 100_000, 5000)
    with ThreadPoolExecutor(8) as pool:
        pieces = list(pool.map(lambda offset: fetch(store, "a", offset, 100), offsets))
    assert pieces == [DATA[offset : offset + 100] for offset in offsets]
    assert web.sent == sent


@pytest.mark.parametrize("habits", ["", "no ranges"])
def test_overloads_and_cut_transfers_are_retried(web, habits):
    web.habits, web.statuses, web.cuts = habits, [503], [True, False]
    assert fetch(open_store(web.url), "a", 5, 90_000) == DATA[5:90_005]
    assert len(web.requests) == 3


def test_credentials_reach_the_server_and_nothing_else(web, caplog):
    caplog.set_level(logging.DEBUG)
    query = "sig=s3cr%2Fet%3D&v=1"
    url = web.url.replace("://", "://alice:hun%40ter2@") + f"/x/?{query}"
    store = open_store(url, {"headers": {"X-Key": "opensesame"}}).parent()
    assert (store.url, store.read("a", 3)) == (web.url, DATA[:3])
    path, headers = web.requests[0]
    assert (path, headers["X-Key"]) == (f"/run/a?{query}", "opensesame")
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"alice:hun@ter2"
    web.statuses = [403]
    with pytest.raises(StorageError, match="403") as caught:
        store.read("a", 3)
    assert len(web.requests) == 2
    said = everything_said(caught.value) + caplog.text + repr(store)
    assert not [word for word in ("alice", "ter2", "s3cr", "opensesame") if word in said]


def test_listing_and_writing_are_refused(web):
    store = open_store(web.url)
    with pytest.raises(ListingUnsupportedError):
        store.entries()
    for call in (lambda: put(store, "b", b""), lambda: store.remove("a")):
        with pytest.raises(StorageError, match="read-only"):
            call()
    assert web.requests == []
