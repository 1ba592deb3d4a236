"""Fast, low-memory PyTorch optimizers whose state follows the model by name.

Names are imported on first use, so that the command line does not pay for `import torch`.
"""

# ruff: noqa: F401
from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .algos.adam import Adam8bit, AdamW, AdamW8bit
    from .algos.adam_mini import AdamMini
    from .algos.automagic import Automagic
    from .algos.base import ResilientOptimizer
    from .algos.dct_adamw import DCTAdamW
    from .algos.lion import Lion
    from .algos.madgrad import MADGRAD
    from .algos.micro_adam import MicroAdam
    from .algos.muon import Muon
    from .algos.sm3 import SM3
    from .algos.trion import Trion
    from .analysis.diffing import diff
    from .analysis.inspecting import inspect
    from .checkpoint.loading import load, rebind
    from .checkpoint.manager import CheckpointManager
    from .checkpoint.offline.converting import convert
    from .checkpoint.offline.exporting import export
    from .checkpoint.offline.maintenance import copy, prune, verify
    from .checkpoint.offline.merging import merge
    from .checkpoint.offline.migrating import migrate
    from .checkpoint.reading import named_state, read_state
    from .checkpoint.saving import save
    from .checkpoint.weights import read_weights
    from .containers import Auto8bit, Dense, Factored, LowRank
    from .declarations.registry import declare
    from .migration.report import Report
    from .migration.rules import Rules
    from .schema.errors import (
        CheckpointExistsError,
        CheckpointNotFoundError,
        CorruptCheckpointError,
        InvalidArgumentError,
        MismatchError,
        NamingError,
        PartialLoadError,
        RankError,
        ResilientOptimError,
        ResilientOptimWarning,
        StorageError,
        UnstorableValueError,
        UnsupportedFormatError,
        UnsupportedGradientError,
    )
    from .schema.slots import Fill, Role, Slot

_MODULES = {
    "algos.adam": ("Adam8bit", "AdamW", "AdamW8bit"),
    "algos.adam_mini": ("AdamMini",),
    "algos.automagic": ("Automagic",),
    "algos.base": ("ResilientOptimizer",),
    "algos.dct_adamw": ("DCTAdamW",),
    "algos.lion": ("Lion",),
    "algos.madgrad": ("MADGRAD",),
    "algos.micro_adam": ("MicroAdam",),
    "algos.muon": ("Muon",),
    "algos.sm3": ("SM3",),
    "algos.trion": ("Trion",),
    "analysis.diffing": ("diff",),
    "analysis.inspecting": ("inspect",),
    "checkpoint.offline.converting": ("convert",),
    "checkpoint.offline.exporting": ("export",),
    "checkpoint.loading": ("load", "rebind"),
    "checkpoint.offline.maintenance": ("copy", "prune", "verify"),
    "checkpoint.manager": ("CheckpointManager",),
    "checkpoint.offline.merging": ("merge",),
    "checkpoint.offline.migrating": ("migrate",),
    "checkpoint.reading": ("named_state", "read_state"),
    "checkpoint.saving": ("save",),
    "checkpoint.weights": ("read_weights",),
    "containers": ("Auto8bit", "Dense", "Factored", "LowRank"),
    "declarations.registry": ("declare",),
    "migration.report": ("Report",),
    "migration.rules": ("Rules",),
    "schema.errors": (
        "CheckpointExistsError",
        "CheckpointNotFoundError",
        "CorruptCheckpointError",
        "InvalidArgumentError",
        "MismatchError",
        "NamingError",
        "PartialLoadError",
        "RankError",
        "ResilientOptimError",
        "ResilientOptimWarning",
        "StorageError",
        "UnstorableValueError",
        "UnsupportedFormatError",
        "UnsupportedGradientError",
    ),
    "schema.slots": ("Fill", "Role", "Slot"),
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
