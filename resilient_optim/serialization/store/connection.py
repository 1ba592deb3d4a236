"""One fsspec driver, shared by the stores below a URL: retries, forks and safe errors."""

from __future__ import annotations

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from ...schema.errors import StorageError
from ...schema.text import printable
from .redact import Redactor

Result = TypeVar("Result")

RETRY_SECONDS = 30.0
"""How long after a call's first failure it is still tried again."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 4.0
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TRANSIENT_ERRNOS = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH})


class RefusedError(Exception):
    """A failure that we have put into words ourselves."""


class Connection:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self.redact = Redactor(url, options)
        # By process. A parent's driver is kept, since closing it would close the parent's sockets.
        self._drivers: dict[int, tuple[Any, str]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def driver(self) -> tuple[Any, str]:
        """This process's file system, and the path that the URL has in it."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._drivers:
                fresh = {"skip_instance_cache": True, "use_listings_cache": False}
                self._drivers[process] = fsspec.url_to_fs(self._url, **self._options | fresh)
        return self._drivers[process]

    def call(
        self,
        action: str,
        url: str,
        operation: Callable[[], Result],
        *expected: type[Exception],
        retry: bool = True,
    ) -> Result:
        """Run `operation`, and again after transient faults. Failures become `StorageError`.

        `expected` errors keep their type. Ours are raised outside the handler, because
        `raise from None` would leave the driver's error, secrets included, in `__context__`.
        """
        pause, deadline = FIRST_PAUSE, None
        while True:
            try:
                return operation()
            except Exception as error:
                kind = next((kind for kind in expected if isinstance(error, kind)), None)
                transient = kind is None and self.is_transient(error)
                reason = self.explain(error)
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            if not (retry and transient) or time.monotonic() + pause > deadline:
                break
            time.sleep(
                pause * random.SystemRandom().uniform(0.5, 1)
            )  # Spares the seeded generator.
            pause = min(2 * pause, LONGEST_PAUSE)
        reason = _REASONS.get(kind) or self.redact(reason).rstrip(".")
        advice = " The store is unreachable or overloaded: try again later." if transient else ""
        raise (kind or StorageError)(printable(f"Cannot {action} {url}: {reason}.{advice}"))

    def is_transient(self, error: BaseException) -> bool:
        for attribute in ("status", "status_code", "code"):
            if isinstance(status := getattr(error, attribute, None), int):
                return status in TRANSIENT_STATUSES
        if isinstance(error, ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            return True
        return error.__cause__ is not None and self.is_transient(error.__cause__)

    def explain(self, error: Exception) -> str:
        if isinstance(error, RefusedError):
            return str(error)
        return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")

    def __reduce__(self) -> Any:
        raise TypeError("A remote store holds credentials, so it is not pickled. Pass its URL.")


_REASONS: dict[type[Exception] | None, str] = {
    FileNotFoundError: "there is no such file",
    FileExistsError: "it exists already",
    EOFError: "the file ends too early",
}
