"""Sends a stream as numbered parts, several at a time, within one memory budget."""

from __future__ import annotations

import io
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
    send: Callable[[int, bytes], Receipt],
) -> list[Receipt]:
    """Call `send(number, part)` for parts 1, 2, ... None is still running when this ends."""
    budget = _BUDGETS.setdefault(os.getpid(), _Budget())
    lengths = [min(part_size, size - start) for start in range(0, size or 1, part_size)]
    parts = _join(slices(chunks, size, part_size), lengths)
    futures: list[Future[Receipt]] = []
    failures: list[BaseException] = []

    def finish(length: int, future: Future[Receipt]) -> None:
        if not future.cancelled() and (error := future.exception()):
            failures.append(error)
            for queued in futures:
                queued.cancel()
        budget.give_back(length)

    with LastingExecutor(PARTS_AT_ONCE, thread_name_prefix="roptim-upload") as pool:
        try:
            for number, length in enumerate(lengths, 1):
                budget.take(length)
                try:
                    if failures:
                        raise failures[0]
                    futures.append(pool.submit(send, number, next(parts)))
                except BaseException:
                    budget.give_back(length)
                    raise
                futures[-1].add_done_callback(partial(finish, length))
        except BaseException:
            for future in futures:
                future.cancel()
            raise
    if failures:
        raise failures[0]
    return [future.result() for future in futures]


def _join(views: Iterator[memoryview], lengths: list[int]) -> Iterator[bytes]:
    rest = memoryview(b"")

    def take(length: int, last: bool) -> bytes:
        nonlocal rest
        part = io.BytesIO()
        while missing := length - part.tell():
            rest = rest or next(views)
            part.write(rest[:missing])
            rest = rest[missing:]
        if last:
            next(views, None)  # Lets the source finish, and fail, before anything is published.
        return part.getvalue()

    for number, length in enumerate(lengths, 1):
        yield take(length, last=number == len(lengths))
