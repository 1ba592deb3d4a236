"""Files on a web server, for reading only."""

from __future__ import annotations

import os
import re
import socket
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import IO, Any, NoReturn
from urllib.parse import quote, unquote

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from ...schema.errors import StorageError
from ...schema.text import printable
from .base import ListingUnsupportedError
from .connection import Connection, RefusedError, Result
from .remote import RemoteStore

Response = aiohttp.ClientResponse
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=30)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")


def is_dropped_transfer(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch):
        return False
    dropped = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | socket.gaierror
    return isinstance(error, dropped)


class _Download:
    """What is known of one file. A server that ignores Range has it fetched once, to disk."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.honours_range = False
        self.copy: IO[bytes] | None = None
        self.version: tuple[str | None, ...] = ()

    async def keep(self, response: Response) -> None:
        self.discard()
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        async for piece in response.content.iter_any():
            copy.write(piece)
        copy.flush()
        self.copy, self.version = copy, _version(response)

    def discard(self) -> None:
        if self.copy:
            self.copy.close()
        self.copy = None


class HttpConnection(Connection):
    def __init__(self, url: str, options: dict[str, Any], retry_seconds: float | None) -> None:
        super().__init__(url, options, retry_seconds)
        self._downloads: dict[tuple[int, tuple[str, ...]], _Download] = {}

    def download(self, path: tuple[str, ...]) -> _Download:
        return self._downloads.setdefault((os.getpid(), path), _Download())

    def fetch(
        self,
        method: str,
        path: tuple[str, ...],
        receive: Callable[[Response], Awaitable[Result]],
        headers: dict[str, str] | None = None,
    ) -> Result:
        """One request. `receive` also sees status 416, the answer to a range past the end."""
        driver, url = self.driver, self._locate(path)
        settings = {"timeout": driver.client_kwargs.get("timeout", _TIMEOUT)} | driver.kwargs
        ours = {"Accept-Encoding": "identity"} | (headers or {})
        settings["headers"] = {**settings.get("headers", {}), **ours}

        async def request() -> Result:
            session = await driver.set_session()
            async with session.request(method, url, **settings) as response:
                # A directory redirects to its own name with a slash.
                if response.status in (404, 410) or response.url.path.endswith("/"):
                    if response.url.path.rstrip("/") != url.path and response.ok:
                        raise RefusedError("the server redirects to a page, perhaps for a login")
                    if response.status in (200, 206, 403, 404, 410):
                        raise FileNotFoundError
                if response.status != 416:
                    response.raise_for_status()
                return await receive(response)

        return sync(driver.loop, request)

    def is_transient(self, error: BaseException) -> bool:
        return is_dropped_transfer(error) or super().is_transient(error)

    def explain(self, error: Exception) -> str:
        if isinstance(error, aiohttp.ClientResponseError):
            return f"the server answered {error.status} {error.message}"
        return super().explain(error)

    def _locate(self, path: tuple[str, ...]) -> URL:
        """Encoded here, since a signed query must reach the server exactly as it was given."""
        origin, _, query = self._url.partition("?")
        names = "/".join(quote(name, safe="@:+,=") for name in path)
        query = quote(query, safe="%/?:@!$&'()*+,;=[]")
        return URL(f"{URL(origin.rstrip('/'))}".rstrip("/") + f"/{names}?{query}", encoded=True)


class HttpStore(RemoteStore):
    _connection: HttpConnection

    def entries(self) -> NoReturn:
        raise ListingUnsupportedError(
            f"Cannot list {printable(self.url)}: HTTP has no listings. "
            "Give the URL of one checkpoint, not of a run."
        )

    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> NoReturn:
        self._refuse_change()

    def commit(self, name: str, data: bytes, *, overwrite: bool) -> NoReturn:
        self._refuse_change()

    def remove(self, name: str) -> NoReturn:
        self._refuse_change()

    def _refuse_change(self) -> NoReturn:
        raise StorageError(
            f"Cannot change {printable(self.url)}: HTTP is read-only. Use a path or a bucket."
        )

    def _version(self, name: str) -> tuple[str | None, ...]:
        async def receive(response: Response) -> tuple[str | None, ...]:
            return _version(response)

        path = (*self._parts, name)
        try:
            return self._connection.fetch("HEAD", path, receive)
        except aiohttp.ClientResponseError:  # Signed URLs often allow only GET.
            return self._connection.fetch("GET", path, receive, {"Range": "bytes=0-0"})

    def _size(self, name: str) -> int:
        if (length := self._version(name)[0]) is not None:
            return int(length)
        download = self._connection.download((*self._parts, name))
        with download.lock:
            self._connection.fetch("GET", (*self._parts, name), download.keep)
            assert download.copy
            return download.copy.seek(0, os.SEEK_END)

    def _start(self, name: str, limit: int) -> bytes:
        async def receive(response: Response) -> bytes:
            data = bytearray()
            while len(data) < limit and (piece := await response.content.readany()):
                data += piece[: limit - len(data)]
            return bytes(data)

        return self._connection.fetch("GET", (*self._parts, name), receive)

    def _fill(self, name: str, offset: int, view: memoryview) -> None:
        download = self._connection.download((*self._parts, name))
        count: int | None = None
        while view:  # A server may send less than the range that was asked for.
            # Other readers wait until the first has learnt how the server behaves.
            with download.lock:
                honours_range = download.honours_range
                if not honours_range:
                    count = self._fill_with_care(download, name, offset, view)
            if honours_range:
                count = self._fetch_range(name, offset, view, None)
            if count is None:
                download.honours_range = False
            elif count == 0:
                raise EOFError
            else:
                offset, view = offset + count, view[count:]

    def _fill_with_care(self, download: _Download, name: str, offset: int, view: memoryview) -> int:
        if not (download.copy and download.version == self._version(name)):
            download.discard()
            if (count := self._fetch_range(name, offset, view, download)) is not None:
                download.honours_range = count > 0
                return count
        assert download.copy
        if offset >= download.copy.seek(0, os.SEEK_END):
            return 0
        download.copy.seek(offset)
        return download.copy.readinto(view)  # type: ignore[attr-defined]

    def _fetch_range(
        self, name: str, offset: int, view: memoryview, download: _Download | None
    ) -> int | None:
        """The number of bytes filled; None if the whole file came, which `download` then keeps."""

        async def receive(response: Response) -> int | None:
            if response.status == 416:
                return 0
            if response.status != 206:
                if download:
                    await download.keep(response)
                return None
            span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if not span or int(span[1]) != offset:
                raise RefusedError("the server sent another range than was asked for")
            count = 0
            while count < len(view) and (piece := await response.content.read(len(view) - count)):
                view[count : count + len(piece)] = piece
                count += len(piece)
            return count

        headers = {"Range": f"bytes={offset}-{offset + len(view) - 1}"}
        return self._connection.fetch("GET", (*self._parts, name), receive, headers)


def open_http(
    origin: str, userinfo: str, path: str, options: dict[str, Any], retry_seconds: float | None
) -> HttpStore:
    path, mark, query = path.partition("#")[0].partition("?")
    login = ":".join(quote(unquote(word), safe="") for word in userinfo.split(":", 1))
    private = origin.replace("://", f"://{login}@") if userinfo else origin
    connection = HttpConnection(f"{private}/{mark}{query}", options, retry_seconds)
    return HttpStore(connection, origin, tuple(unquote(name) for name in path.split("/") if name))


def _version(response: Response) -> tuple[str | None, ...]:
    """The file's length, then whatever else would show that it has been replaced."""
    headers = response.headers
    length = headers.get("Content-Length") if "Content-Encoding" not in headers else None
    if response.status in (206, 416):
        total = headers.get("Content-Range", "").rpartition("/")[2]
        length = total if total.isdecimal() else None
    return length, headers.get("ETag"), headers.get("Last-Modified")
