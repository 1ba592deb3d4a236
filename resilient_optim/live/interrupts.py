"""Keep signals waiting while live objects are half changed, and deliver them afterwards.

Python runs handlers on the main thread alone. Work on another thread cannot be interrupted by one,
so there nothing is held.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_SIGNALS: list[int] = sorted(signal.valid_signals(), key=lambda number: number != signal.SIGINT)
"""SIGINT is taken first and given back last, so that it cannot cut the exchange short."""
_scope = threading.local()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold SIGINT, SIGTERM and every signal with a Python handler, since any handler may raise."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous: dict[int, Any] = {}
    waiting: dict[int, FrameType | None] = {}
    holder: int | None = os.getpid()

    def give_back(number: int) -> None:
        if signal.getsignal(number) is hold:
            signal.signal(number, previous[number])

    def hold(number: int, frame: FrameType | None) -> None:
        if holder == os.getpid():
            waiting[number] = frame
        else:  # in a forked child, or after the block
            give_back(number)
            _deliver(previous[number], number, frame)

    try:
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            fatal = handler == signal.SIG_DFL and number in (signal.SIGINT, signal.SIGTERM)
            if fatal or callable(handler):
                previous[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        with ExitStack() as ending:  # it goes on past a handler that raises
            holder = None
            for number, frame in reversed(waiting.items()):
                ending.callback(_deliver, previous[number], number, frame)
            for number in previous:
                ending.callback(give_back, number)


def _deliver(handler: Any, number: int, frame: FrameType | None) -> None:
    if callable(handler):
        handler(number, frame)  # raising it again would wake an event loop twice
    else:
        signal.raise_signal(number)


@contextmanager
def whole_load() -> Iterator[Callable[[], object]]:
    """Yield a function that holds signals from its call to the end of the outermost such block.

    Put it around a load and the work that completes it. The reading can still be interrupted.
    """
    outer = getattr(_scope, "stack", None)
    with ExitStack() as own:
        try:
            stack = _scope.stack = outer or own
            yield lambda: stack.enter_context(uninterrupted())
        finally:
            _scope.stack = outer
