"""Fast, low-memory PyTorch optimizers whose state follows the model by name.

Names are imported on first use, so that the command line does not pay for `import torch`.
"""

# ruff: noqa: F401
from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .algos.adam import Adam8bit, AdamW
    from .algos.base import ResilientOptimizer
    from .checkpoint.loading import load, rebind
    from .checkpoint.reading import named_state, read_state
    from .checkpoint.saving import save
    from .containers import Auto8bit, Dense
    from .migration.report import Report
    from .migration.rules import Rules
    from .schema.errors import (
        CheckpointExistsError,
        CheckpointNotFoundError,
        CorruptCheckpointError,
        InvalidArgumentError,
        MismatchError,
        NamingError,
        ResilientOptimError,
        ResilientOptimWarning,
        StorageError,
        UnstorableValueError,
        UnsupportedFormatError,
        UnsupportedGradientError,
    )
    from .schema.slots import Fill, Role, Slot

_MODULES = {
    "algos.adam": ("Adam8bit", "AdamW"),
    "algos.base": ("ResilientOptimizer",),
    "checkpoint.loading": ("load", "rebind"),
    "checkpoint.reading": ("named_state", "read_state"),
    "checkpoint.saving": ("save",),
    "containers": ("Auto8bit", "Dense"),
    "migration.report": ("Report",),
    "migration.rules": ("Rules",),
    "schema.errors": (
        "CheckpointExistsError",
        "CheckpointNotFoundError",
        "CorruptCheckpointError",
        "InvalidArgumentError",
        "MismatchError",
        "NamingError",
        "ResilientOptimError",
        "ResilientOptimWarning",
        "StorageError",
        "UnstorableValueError",
        "UnsupportedFormatError",
        "UnsupportedGradientError",
    ),
    "schema.slots": ("Fill", "Role", "Slot"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
