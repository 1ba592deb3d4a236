"""Upload a stream as numbered parts, several at a time, within one memory budget."""

from __future__ import annotations

import io
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from .base import slices
from .remote import MIB
from .threads import LastingExecutor

Receipt = TypeVar("Receipt")
BUDGET_BYTES = 96 * MIB
"""For the parts of all the uploads of a process together."""
PARTS_AT_ONCE = 8


class Part:
    """Bytes in pages of their own, which go back to the system as soon as they are sent.

    Parts held as `bytes` linger in botocore's reference cycles and in the allocator's arenas,
    at several times the budget.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.memory = mmap.mmap(-1, length or 1, access=mmap.ACCESS_COPY)

    def reader(self) -> io.RawIOBase:
        """One for each attempt, since an abandoned attempt may still be reading."""
        return _PartReader(self)


class _PartReader(io.RawIOBase):
    def __init__(self, part: Part) -> None:
        self._part, self._position = part, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._part.length)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._part.length if size < 0 else min(self._part.length, self._position + size)
        data = self._part.memory[self._position : end]
        self._position += len(data)
        return data


class _Budget:
    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    def take(self, size: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= BUDGET_BYTES)
            self._used += size

    def give_back(self, size: int) -> None:
        with self._changed:
            self._used -= size
            self._changed.notify_all()


_BUDGETS: dict[int, _Budget] = {}  # By process: a forked child has none of its parent's uploads.


def send_parts(
    chunks: Iterable[bytes | memoryview],
    size: int,
    part_size: int,
    send: Callable[[int, Part], Receipt],
) -> list[Receipt]:
    """Call `send(number, part)` for parts 1, 2, ... None is still running when this ends."""
    budget = _BUDGETS.setdefault(os.getpid(), _Budget())
    lengths = [min(part_size, size - start) for start in range(0, size or 1, part_size)]
    parts = _join(slices(chunks, size, part_size), lengths)
    futures: list[Future[Receipt]] = []
    failures: list[BaseException] = []

    def finish(part: Part, future: Future[Receipt]) -> None:
        if not future.cancelled() and (error := future.exception()):
            failures.append(error)
            for queued in futures:
                queued.cancel()
        part.memory.close()
        budget.give_back(part.length)

    with LastingExecutor(PARTS_AT_ONCE, thread_name_prefix="roptim-upload") as pool:
        try:
            for number, length in enumerate(lengths, 1):
                budget.take(length)
                try:
                    if failures:
                        raise failures[0]
                    part = next(parts)
                    futures.append(pool.submit(send, number, part))
                except BaseException:
                    budget.give_back(length)
                    raise
                futures[-1].add_done_callback(partial(finish, part))
        except BaseException:
            for future in futures:
                future.cancel()
            raise
    if failures:
        raise failures[0]
    return [future.result() for future in futures]


def _join(views: Iterator[memoryview], lengths: list[int]) -> Iterator[Part]:
    rest = memoryview(b"")
    for number, length in enumerate(lengths, 1):
        part = Part(length)
        while missing := length - part.memory.tell():
            rest = rest or next(views)
            part.memory.write(rest[:missing])
            rest = rest[missing:]
        if number == len(lengths):
            next(views, None)  # Lets the source finish, and fail, before anything is published.
        yield part
