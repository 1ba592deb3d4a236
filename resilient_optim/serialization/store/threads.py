"""A thread pool that a background save can still use while the interpreter exits."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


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
