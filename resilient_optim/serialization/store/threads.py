"""A thread pool that a background save can still use while the interpreter exits."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
REQUESTS_AT_ONCE = 16
_AHEAD = 8


class LastingExecutor(ThreadPoolExecutor):
    """Runs a task in the calling thread once the standard pool would refuse it.

    That happens as soon as the main thread ends, before Python waits for the other threads.
    """

    def submit(self, task: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        outcome: Future[Result] = Future()
        first = threading.Lock()  # The pool may queue a task and then fail to start a thread.

        def run() -> None:
            if first.acquire(blocking=False) and outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(task(*args, **kwargs))
                except BaseException as error:
                    outcome.set_exception(error)

        try:
            super().submit(run)
        except RuntimeError:
            run()
        return outcome


_POOLS: dict[int, LastingExecutor] = {}  # By process: a forked child has none of the threads.


def in_order(task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, running a few items ahead. None is still running when the iterator is closed.

    All callers share one pool, to bound a process's requests. So a task must not call this.
    """
    pool = _POOLS.setdefault(os.getpid(), LastingExecutor(REQUESTS_AT_ONCE, "roptim-read"))
    ahead: deque[Future[Result]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(task, item))
            if len(ahead) == _AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        wait([future for future in ahead if not future.cancel()])
