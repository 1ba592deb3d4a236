"""JSON messages in a process group's key-value store.

Unlike a collective, the store may be used from any thread and in any order with training's
collectives, and it still works after a rank has died.
"""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from ...schema.errors import RankError

_PIECE = 4 << 20  # the store's server refuses values of over 8 MiB
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.05


class Mailbox:
    def __init__(self, store: Any) -> None:
        self._store = store
        self._pieces: dict[str, list[str]] = {}
        """The keys of the pieces of each long message that was read, to remove with it."""

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise RankError(
                "The process group's store cannot be reached, so the process that serves it has "
                f"probably ended ({str(error).splitlines()[0]:.200}). Restart the job, and resume."
            ) from error

    def has(self, *keys: str) -> bool:
        return bool(self._call("check", list(keys)))

    def put(self, key: str, message: Any) -> None:
        self._call("set", key, self._packed(key, message))

    def claim(self, key: str, message: Any, author: int) -> Any:
        """Put a message unless the key has one. Returns the one that it has afterwards."""
        packed = self._packed(f"{key}/{author}", message)
        return self._unpacked(key, self._call("compare_set", key, "", packed))

    def get(self, *keys: str) -> list[Any]:
        """The messages under keys that are known to exist."""
        return list(map(self._unpacked, keys, self._call("multi_get", list(keys))))

    def count(self, key: str, more: int = 0) -> int:
        return int(self._call("add", key, more))

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            for name in (key, *self._pieces.pop(key, ())):
                self._call("delete_key", name)

    def _packed(self, key: str, message: Any) -> str:
        text = json.dumps({"message": message}, separators=(",", ":"))
        if len(text) <= _PIECE:
            return text
        data = zlib.compress(text.encode(), 1)
        pieces = {f"{key}/piece/{at}": data[at : at + _PIECE] for at in range(0, len(data), _PIECE)}
        for name, piece in pieces.items():
            self._call("set", name, piece)
        return json.dumps({"pieces": list(pieces)})

    def _unpacked(self, key: str, data: bytes) -> Any:
        packed = json.loads(data)
        if "pieces" in packed:
            self._pieces[key] = packed["pieces"]
            pieces = (self._call("get", name) for name in packed["pieces"])
            packed = json.loads(zlib.decompress(b"".join(pieces)))
        return packed["message"]


def poll(ready: Callable[[], object], seconds: float) -> bool:
    """Wait until `ready()`, or return False. The store's own `wait` would block other threads."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    return True
