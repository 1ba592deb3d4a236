"""When a save is due: by steps, by time, or because a signal came."""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..schema.errors import InvalidArgumentError, warn

_USER = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_USUAL = [signal.SIGTERM, *_USER[:1]]


class Intervals:
    def __init__(self, steps: int | None, seconds: float | None) -> None:
        if steps is not None and (type(steps) is not int or steps < 1):
            raise InvalidArgumentError(
                f"every_steps must be a whole number, 1 or more, or None, not {steps!r}."
            )
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise InvalidArgumentError(f"every_seconds must be above 0, or None, not {seconds!r}.")
        self._steps, self._seconds = steps, seconds
        self.restart(None)

    @property
    def given(self) -> bool:
        return self.timed or self._steps is not None

    @property
    def timed(self) -> bool:
        return self._seconds is not None

    def restart(self, step: int | None) -> None:
        self._step, self._time = step, time.monotonic()

    def due(self, step: int) -> bool:
        """Whether an interval has passed. A multiple of the steps that was skipped over counts."""
        if self._seconds and time.monotonic() - self._time >= self._seconds:
            return True
        if self._step is None:
            self._step = max(step - 1, 0)
        return self._steps is not None and step // self._steps > self._step // self._steps


class Signals:
    """Records signals for the training loop to act on. Earlier handlers still run."""

    def __init__(self, numbers: bool | Iterable[int]) -> None:
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}
        self._process, self._open = os.getpid(), True
        try:
            chosen = _USUAL if numbers is True else [] if numbers is False else list(numbers)
            for number in dict.fromkeys(chosen):
                self._previous[number] = signal.signal(number, self._handle)
        except (ValueError, OSError, TypeError) as error:
            self.close()
            raise InvalidArgumentError(
                f"Cannot catch save_on_signals={numbers!r}: {error}. Pass True or a list of "
                "signals, and build the manager in the main thread."
            ) from None
        if self._previous:
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if self.watching and self._received:
            warn(
                f"{signal_names(self._received)} came after the last maybe_save, and nothing was "
                "saved for it. Close the manager, or use it in a `with` block."
            )

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number)
        listening = self._listening
        if listening:
            self._received.append(number)
        if callable(previous):
            if not listening or previous is not signal.default_int_handler:
                previous(number, frame)
        elif not listening and previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    @property
    def _listening(self) -> bool:
        return self._open and os.getpid() == self._process  # not in a data loader's worker

    @property
    def watching(self) -> bool:
        return bool(self._previous) and self._listening

    def take(self) -> list[int]:
        """The signals that came since the last call."""
        return [self._received.pop(0) for _ in range(len(self._received))]

    def close(self) -> None:
        self._open = False
        atexit.unregister(self._at_exit)
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def stop(self, numbers: Iterable[int]) -> None:
        """Raise if one of these would have ended the program, had it not been caught here."""
        for number in numbers:
            previous = self._previous.get(number)
            if previous is signal.default_int_handler:
                raise KeyboardInterrupt
            if number not in _USER and previous in (None, signal.SIG_DFL):
                raise SystemExit(128 + number)


def signal_names(numbers: Iterable[int]) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return " and ".join(known.get(n, f"Signal {n}") for n in sorted(set(numbers)))


def versions(optimizers: Iterable[Optimizer]) -> list[int]:
    """Counters that move when the parameters do. torch's fused steps move only that of `step`."""
    return [
        tensor._version
        for optimizer in optimizers
        for group in optimizer.param_groups
        for param in group["params"]
        for tensor in (param, optimizer.state.get(param, {}).get("step"))
        if isinstance(tensor, Tensor) and not tensor.is_inference()
    ]


def asks_to_stop(numbers: Iterable[int]) -> bool:
    return any(number not in _USER for number in numbers)
