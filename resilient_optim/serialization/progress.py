"""Progress bars for reads and writes. They are drawn only on a terminal."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ..schema.text import printable

Advance = Callable[[int], object]
SMALLEST = 4 << 20
_drawing = threading.Lock()


def no_progress(count: int) -> None:
    """The `Advance` of a transfer that has no bar."""


def _is_watched(total: int) -> bool:
    # A background save must not draw over the training loop's own output.
    foreground = threading.current_thread() is threading.main_thread()
    wanted = os.environ.get("ROPTIM_PROGRESS") != "0" and total >= SMALLEST
    return foreground and wanted and getattr(sys.stderr, "isatty", bool)()


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Yield a function that counts bytes as done. It may be called from any thread."""
    if not _is_watched(total) or not _drawing.acquire(blocking=False):
        yield no_progress
        return
    with ExitStack() as stack:
        stack.callback(_drawing.release)
        from rich import console
        from rich import progress as bars

        display = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = display.add_task(printable(title), total=total)
        stack.enter_context(display)
        yield partial(display.advance, task)
