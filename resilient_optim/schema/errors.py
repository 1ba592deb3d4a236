"""Every error and warning that the package raises on purpose."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from .text import printable

_INSIDE = (__name__.partition(".")[0], "contextlib")  # whose decorators wrap some of our calls


class ResilientOptimError(Exception):
    """Base class of all our errors."""


class ResilientOptimWarning(UserWarning):
    """Something was carried out, but not exactly as it may have been meant."""


def warn(*texts: str) -> None:
    """Give a warning for each text, at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _INSIDE:
        frame, level = frame.f_back, level + 1
    for text in texts:
        warnings.warn(printable(text), ResilientOptimWarning, stacklevel=level)


class InvalidArgumentError(ResilientOptimError, ValueError):
    """An argument or a hyperparameter is out of range or of the wrong kind."""


class UnsupportedGradientError(ResilientOptimError, RuntimeError):
    """The optimizer cannot use a gradient. No weight has moved."""


class MismatchError(ResilientOptimError, ValueError):
    """Saved state does not fit the live objects. `problems` holds every difference."""

    def __init__(self, headline: str, problems: Sequence[str] = (), advice: str = "") -> None:
        super().__init__(headline, tuple(problems), advice)
        self.headline, self.problems, self.advice = headline, tuple(problems), advice

    def __str__(self) -> str:
        lines = [self.headline, *(f"  {problem}" for problem in self.problems)]
        return "\n".join(printable(line) for line in [*lines, *self.advice.splitlines()])


class NamingError(MismatchError):
    """The evidence does not settle which parameter some state belongs to."""


class UnstorableValueError(ResilientOptimError, TypeError):
    """A value is neither a tensor nor plain data, so only a pickle could hold it."""


class CorruptCheckpointError(ResilientOptimError):
    """A checkpoint is incomplete, altered or malformed."""

    _stand_in: str | None = None
    """The checkpoint's URL, if it was opened in place of a run, which may have an older one."""


class UnsupportedFormatError(ResilientOptimError):
    """The input is of a newer format version, or is no optimizer checkpoint."""


class CheckpointNotFoundError(ResilientOptimError, FileNotFoundError):
    """No checkpoint was committed at the location."""


class CheckpointExistsError(ResilientOptimError, FileExistsError):
    """A checkpoint is already committed at the location."""


class StorageError(ResilientOptimError, OSError):
    """The store failed or cannot be reached. This says nothing about a checkpoint's health."""


class PartialLoadError(ResilientOptimError, RuntimeError):
    """A load with `low_memory` failed after it had begun to change the model and the optimizer."""


class RankError(ResilientOptimError, RuntimeError):
    """Another rank failed, did not come in time, or disagrees with this one."""
