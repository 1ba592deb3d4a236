"""One fsspec file system, shared by the stores below a URL: retries, forks and redacted errors."""

from __future__ import annotations

import asyncio
import errno
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import get_loop

from ...schema.errors import StorageError
from ...schema.text import printable
from .redact import Redactor
from .threads import LastingExecutor

Result = TypeVar("Result")

RETRY_SECONDS = 30.0
# Shorter, because a store that has never answered more likely has a wrong address.
FIRST_CONTACT_SECONDS = 5.0
CLEANUP_SECONDS = 1.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 4.0
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TRANSIENT_ERRNOS = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH})
_REASONS: dict[type[Exception] | None, str] = {
    FileNotFoundError: "there is no such file",
    FileExistsError: "it exists already",
    EOFError: "the file ends too early",
}
_JITTER = random.SystemRandom()  # Leaves the generator that training has seeded alone.


class RefusedError(Exception):
    """A permanent failure, with a message of our own that is shown as it is."""


class Connection:
    def __init__(self, url: str, options: dict[str, Any], retry_seconds: float | None) -> None:
        self._url, self._options, self._retry_seconds = url, options, retry_seconds
        self._redact = Redactor(url, options)
        self._has_answered = False
        # By process. A parent's driver is kept, since closing it would close the parent's sockets.
        self._drivers: dict[int, Any] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def driver(self) -> Any:
        """This process's fsspec file system. Use it only inside `call`."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._drivers:
                self._drivers[process] = self._connect()
        return self._drivers[process]

    def call(
        self,
        action: str,
        url: str,
        operation: Callable[[], Result],
        *expected: type[Exception],
        patience: float | None = None,
    ) -> Result:
        """Run `operation`, and again after transient faults. Failures become `StorageError`.

        `expected` errors keep their type. Ours are raised outside the handler, because
        `raise from None` would leave the driver's error, secrets included, in `__context__`.
        """
        pause, deadline = FIRST_PAUSE, None
        while True:
            try:
                result = operation()
            except Exception as error:
                kind = next((kind for kind in expected if isinstance(error, kind)), None)
                transient = kind is None and self.is_transient(error)
                reason = _REASONS.get(kind) or self._redact(self.explain(error)).rstrip(".: ")
                self._has_answered |= not transient
            else:
                self._has_answered = True
                return result
            if deadline is None:
                deadline = time.monotonic() + (self._patience() if patience is None else patience)
            if not transient or (left := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(left, pause * _JITTER.uniform(0.5, 1)))
            pause = min(2 * pause, LONGEST_PAUSE)
        advice = " The store is unreachable or overloaded: check its address, or try later."
        message = f"Cannot {action} {url}: {reason}.{advice if transient else ''}"
        raise (kind or StorageError)(printable(message))

    def is_transient(self, error: BaseException) -> bool:
        for attribute in ("status", "status_code", "code"):
            if isinstance(status := getattr(error, attribute, None), int):
                return status in TRANSIENT_STATUSES
        if isinstance(error, ConnectionError | TimeoutError | asyncio.TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            return True
        return error.__cause__ is not None and self.is_transient(error.__cause__)

    def explain(self, error: Exception) -> str:
        if isinstance(error, RefusedError):
            return str(error)
        return f"{type(error).__name__}: {error}"

    def _patience(self) -> float:
        if self._retry_seconds is not None:
            return self._retry_seconds
        return RETRY_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS

    def _connect(self) -> Any:
        # fsspec writes into nested options, which are the caller's.
        options = {k: dict(v) if type(v) is dict else v for k, v in self._options.items()}
        try:
            driver = fsspec.url_to_fs(self._url, **options | {"skip_instance_cache": True})[0]
        except FileNotFoundError as error:  # A key file, say: not the file that was asked for.
            raise RefusedError(f"the driver needs a file that is missing ({error})") from None
        for layer in layers(driver):
            if layer.async_impl:
                layer.dircache.use_listings_cache = False
                _outlast_main_thread(get_loop())
        return driver

    def __reduce__(self) -> Any:
        raise TypeError("A remote store holds credentials, so it is not pickled. Pass its URL.")


def layers(driver: Any) -> Iterator[Any]:
    """A file system and those that it wraps, outermost first."""
    while isinstance(driver, fsspec.AbstractFileSystem):
        yield driver
        driver = vars(driver).get("fs")


@cache
def _outlast_main_thread(loop: asyncio.AbstractEventLoop) -> None:
    """aiohttp resolves names and reads request bodies in the loop's thread pool."""
    loop.set_default_executor(LastingExecutor(thread_name_prefix="fsspec"))
