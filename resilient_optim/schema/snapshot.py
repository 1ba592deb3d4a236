"""`Snapshot`: the common form of a live optimizer, our checkpoints and other tools' files.

Tensors are references that are read on demand, so a snapshot of any size is cheap to hold.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from .adapters import AdaptedWeight
from .facts import Facts
from .slots import ResolvedSlot, Shape

if TYPE_CHECKING:
    from torch import Tensor

DTYPES: dict[str, tuple[str, int]] = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}
"""The storable dtypes, by torch's name: safetensors' name and the bytes per element."""

SOLE = "optimizer"
"""The key in `Snapshot.optimizers` of an optimizer that was not given in a dict."""


class BatchReader(Protocol):
    def read_many(self, wanted: Sequence[tuple[Any, range | None]]) -> list[Tensor]:
        """As `ref.read(rows)` for each pair, where this is the `reader` of each `ref`."""


class TensorRef(ABC):
    """A tensor that can be read whole, or by a range of its first axis."""

    shape: Shape
    dtype: str
    borrowed: bool = False
    """`read` returns memory that something else owns: copy it before keeping or changing it."""
    byproduct: bool = False
    """It is computed along with another tensor, and is free if it is read right after that one."""

    reader: BatchReader | None = None
    """Reads it along with other tensors, for less than `read` costs on each."""

    @abstractmethod
    def read(self, rows: range | None = None) -> Tensor: ...

    def is_known_equal(self, other: TensorRef) -> bool:
        """Whether `other` has the same bytes, if that can be told without reading this tensor."""
        return False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


@dataclass
class SlotState:
    """A slot's declaration with its container's tensors, or with `value` if it is plain data."""

    slot: ResolvedSlot
    parts: dict[str, TensorRef] = field(default_factory=dict)
    value: Any = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


@dataclass
class ParamState:
    """One parameter's state. `slots` is empty if it never had a gradient.

    `shape` is None only where another tool's file does not record it.
    """

    shape: Shape | None
    dtype: str
    slots: dict[str, SlotState] = field(default_factory=dict)
    frozen: bool = False


@dataclass
class Group:
    """A parameter group. `options` holds portable values (see `schema.plain`)."""

    params: list[str]
    options: dict[str, Any]


@dataclass
class OptimizerState:
    """One optimizer. A parameter in `params` but in no group is parked.

    Optimizers of one `family` keep the same state and can resume from one another.
    Unless `named`, the keys of `params` are positions: "0", "1", ...
    `shared` holds the portable values that the optimizer keeps under no parameter.
    """

    name: str
    family: str
    groups: list[Group]
    params: dict[str, ParamState]
    named: bool = True
    shared: dict[Any, Any] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)


@dataclass
class Weight:
    """A parameter or buffer of the model, under its first name; `aliases` are its tied names.

    `parts` is `{"": tensor}`, the inner tensors of a quantised weight, or empty if the values
    were not saved. `fingerprint` is empty until it is computed. `live` gives the values of
    a tensor that is in memory, dequantised if need be; it is never saved.

    `unpacked` describes the values of a `quantised` weight whose own tensor holds only codes, as
    in bitsandbytes. A `tuned` weight is frozen, but was trained or had an adapter merged into it.
    """

    shape: Shape
    dtype: str
    parts: dict[str, TensorRef] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    buffer: bool = False
    frozen: bool = False
    fingerprint: str = ""
    live: TensorRef | None = None
    quantised: bool = False
    unpacked: Weight | None = None
    tuned: bool = False

    @property
    def dequantised(self) -> Weight:
        return self.unpacked or self

    @property
    def values(self) -> TensorRef | None:
        return self.live or self.parts.get("")


@dataclass
class Extra:
    """A scheduler's state or other data. `load` returns it as a portable value.

    `stateful` tells an object's state from plain data. For a scheduler, `optimizer` is the key of
    the optimizer whose groups its lists follow.
    """

    type: str
    load: Callable[[], Any]
    stateful: bool = True
    optimizer: str | None = None


@dataclass
class Snapshot:
    """Everything in one checkpoint.

    `runtime` holds what is always saved: `"rng"`, the global random generators, and `"modules"`,
    module state other than parameters and buffers. `metadata` is JSON for the writer's own use.
    `notes` and `warnings` say what a reader repaired or inferred, and end up in the report.

    `adapters` is empty if none were recorded; `adapters.finding.adapters_of` works without.
    `adapter_configs` has PEFT's, by the prefix of their model and the adapter's name, and `models`
    describes each model of a known library, by its prefix. Both are JSON. `published` gives the
    weights of the model that another tool's adapter names as its base, if they are at hand.
    """

    optimizers: dict[str, OptimizerState]
    step: int | None = None
    weights: dict[str, Weight] = field(default_factory=dict)
    extras: dict[str, Extra] = field(default_factory=dict)
    runtime: dict[str, Extra] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str = "the saved state"
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    adapters: list[AdaptedWeight] = field(default_factory=list)
    adapter_configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    published: Callable[[], dict[str, Weight]] = dict
