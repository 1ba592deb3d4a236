"""Run one job at a time in a non-daemon thread, and hand its error to the caller."""

from __future__ import annotations

import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait

from ..schema.text import printable

_log = logging.getLogger("resilient_optim")
Job = Callable[[], list[str]]
"""Returns its warnings."""


class Background:
    def __init__(self) -> None:
        self._outcome: Future[list[str]] | None = None
        self._process = os.getpid()

    def start(self, title: str, job: Job) -> None:
        outcome: Future[list[str]] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                # Logged now too, in case the program ends without calling `collect`.
                _log.error("%s failed: %s", printable(title), printable(str(error)))
                traceback.clear_frames(error.__traceback__)
                outcome.set_exception(error)

        threading.Thread(target=run, name="roptim-save", daemon=False).start()
        self._outcome, self._process = outcome, os.getpid()

    @property
    def ended(self) -> bool:
        """Whether a job has ended, and is still to be collected."""
        return self._outcome is not None and self._outcome.done()

    def collect(self) -> list[str]:
        """The last job's warnings, or its error; either comes only once."""
        outcome = self._outcome
        # A forked child has no such thread, and would wait for ever.
        if outcome is None or self._process != os.getpid():
            return []
        wait([outcome])  # if this is interrupted, the job is still there to be waited for
        self._outcome = None
        return outcome.result()
