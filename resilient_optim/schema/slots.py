"""Slot declarations: what each piece of a parameter's state means, and how it is stored.

Saving, migrating, converting and inspecting are written against these, never against an algorithm.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any, Literal

from .errors import InvalidArgumentError

Shape = tuple[int, ...]

BLOCK = 256
"""The most elements that share a scale in 8-bit or 4-bit state."""
MIN_COLUMNS = 32
"""Shorter rows are never a block each, since their scales would cancel much of the saving."""
MIN_BANDED = 4096
"""Smaller tensors have no bands, but for matrices of `MIN_NARROW` elements with shorter rows."""
MIN_NARROW = 512
NARROW = "quantise_narrow"
"""A group option. If False, no slot has bands, as in format version 1."""


class Role(str, Enum):
    """What a slot means."""

    AVERAGE = "average"  # of gradient**power, forgetting at `decay`
    SUM = "sum"  # of gradient**power, forgetting at `decay` if there is one
    MAXIMUM = "maximum"  # of an average or sum of gradient**power
    RESIDUAL = "residual"  # gradient that has not been applied yet
    RATE = "rate"  # a learning rate
    SIGN = "sign"  # 1 where the last update was positive, else 0
    WEIGHTS = "weights"  # a copy of the weights; never quantised
    REMAINDER = "remainder"  # the bits of a master weight that its 16-bit weight has no room for
    COUNTER = "counter"  # of updates
    BIRTH = "birth"  # per index of one axis, the parameter's `step` when an edit added that index
    KEY = "key"  # seeds the parameter's stochastic rounding
    OTHER = "other"  # unknown, so tools can only copy or reset it


class Fill(str, Enum):
    """The initial value of the entries that a model edit adds."""

    INIT = "init"  # the slot's first value
    NEWBORN = "newborn"  # the first value, with a step count of their own (BIRTH slots)
    MEAN = "mean"  # the mean of the surviving entries
    LARGEST = "largest"  # the largest surviving entry
    WEIGHTS = "weights"  # the new entries' own weights
    RESET = "reset"  # nothing can be carried: the whole slot starts again


@dataclass(frozen=True)
class Storage:
    """How a slot is stored: the container's `kind`, its dtype, and its other options."""

    kind: str
    dtype: str = "float32"
    options: tuple[tuple[str, int | str], ...] = ()

    def option(self, name: str) -> Any:
        return dict(self.options)[name]

    @property
    def label(self) -> str:
        if self.kind != "dense":
            return str(dict(self.options).get("label", self.kind.removeprefix("auto")))
        return self.dtype.replace("bfloat", "bf").replace("float", "fp")

    @property
    def is_coded(self) -> bool:
        """Whether it is our own 8 or 4 bits, in the blocks that a checkpoint has."""
        return self.kind.startswith("auto")

    @property
    def height(self) -> int:
        """The rows that share a block, and so are one row of each part. Several are a *band*."""
        return int(self.options[-1][1]) if self.options and self.options[-1][0] == "rows" else 1

    def with_height(self, height: int) -> Storage:
        options = self.options[:1]
        return replace(self, options=(*options, ("rows", height)) if height > 1 else options)

    def bands(self, rows: range) -> range:
        """The rows of the parts that hold these rows of the values."""
        start = rows.start // self.height
        return range(start, -(-rows.stop // self.height) if rows else start)

    def rows_of(self, bands: range, length: int) -> range:
        """The reverse of `bands`, for values of `length` rows."""
        return range(min(bands.start * self.height, length), min(bands.stop * self.height, length))

    def without_bands(self, shape: Shape) -> Storage:
        """The storage for the same values in which no row depends on another."""
        if self.height == 1:
            return self
        return self.with_height(1) if _has_long_rows(shape) else FP32

    def in_chunks(self, shape: Shape, chunk: int | None) -> Storage:
        """The storage whose bands lie within chunks of so many rows. None stands for other cuts."""
        if self.height == 1:
            return self
        height = max(n for n in range(1, self.height + 1) if (chunk or 1) % n == 0)
        if height > 1 and height * math.prod(shape[1:]) >= 8:
            return self.with_height(height)
        return self.without_bands(shape)


def _has_long_rows(shape: Shape) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) >= MIN_COLUMNS


FP32 = Storage("dense")
FP64 = Storage("dense", "float64")
"""Takes the place of `FP32` where the weights are fp64."""
BF16 = Storage("dense", "bfloat16")
INT64 = Storage("dense", "int64")
SIGNED_8BIT = Storage("auto8bit", "uint8", (("code", "signed"),))
POSITIVE_8BIT = Storage("auto8bit", "uint8", (("code", "positive"),))
PLAIN = Storage("plain", "")
"""Not a tensor: a number, a list or other plain data, as other people's optimizers keep."""


@dataclass(frozen=True)
class StateFormat:
    """What a value of `state_format` means. A new one needs only its container and its codecs."""

    storage: Storage
    averages: str = ""
    """Another kind of container, for averages. Sums and rates grow by steps too small for it."""
    widest_band: int = 0
    """Rows up to this length share blocks, so that their scales stay cheap."""

    def storage_for(self, slot: ResolvedSlot, bands: bool) -> Storage:
        if not self.storage.is_coded:
            return self.storage
        storage = SIGNED_8BIT if slot.power % 2 else POSITIVE_8BIT
        if self.averages and slot.role is Role.AVERAGE:
            storage = replace(storage, kind=self.averages)
        size, columns = math.prod(slot.shape), math.prod(slot.shape[1:])
        least = MIN_NARROW if 1 < columns < MIN_COLUMNS else MIN_BANDED
        if bands and columns <= self.widest_band and size >= least:
            return storage.with_height(BLOCK // columns)
        return storage if _has_long_rows(slot.shape) else FP32


FORMATS = {
    "fp32": StateFormat(FP32),
    "bf16": StateFormat(BF16),
    "8bit": StateFormat(SIGNED_8BIT, widest_band=63),
    "4bit": StateFormat(SIGNED_8BIT, "auto4bit", widest_band=128),
}
STATE_FORMATS = tuple(FORMATS)


@dataclass(frozen=True)
class Slot:
    """One named piece of a parameter's state.

    `axes` says, for each axis of the slot, which axis of the parameter it follows, or None for an
    axis of its own. An axis that is a whole number of times shorter than the one it follows holds
    one entry per run of indices (an attention head). `"all"` is short for the parameter's own
    axes and `()` is a scalar; an `"opaque"` slot has no relation to them. `shape` is needed only
    where `axes` does not imply it.

    `bias_corrected` means that the update divides the slot by `1 - decay**step`.
    With a `scale`, it is a statistic of the gradient times that, as Prodigy's are.
    Without a `storage`, the optimizer's `state_format` chooses the container.
    """

    role: Role
    power: int = 0
    decay: float | None = None
    bias_corrected: bool = False
    axes: tuple[int | None, ...] | Literal["all", "opaque"] = "all"
    shape: Shape | None = None
    init: float = 0.0
    fill: Fill = Fill.INIT
    bounds: tuple[float, float] | None = None
    storage: Storage | None = None
    scale: float = 1.0

    def resolve(self, shape: Shape, state_format: str = "fp32", bands: bool = True) -> ResolvedSlot:
        """Fix the axes, shape and container for a parameter of the given shape."""
        try:
            return _remembered(self, tuple(shape), state_format, bands)
        except TypeError:  # a list stands where a tuple should, and has no hash
            return self._resolve(shape, state_format, bands)

    def _resolve(self, shape: Shape, state_format: str, bands: bool) -> ResolvedSlot:
        axes = tuple(range(len(shape))) if self.axes == "all" else self.axes
        own = self.shape
        if own is None:
            if axes == "opaque" or None in axes:
                raise InvalidArgumentError("A slot with axes of its own must declare its shape.")
            own = tuple(shape[axis] for axis in axes if axis is not None)
        slot = ResolvedSlot(
            role=self.role,
            power=self.power,
            decay=None if self.decay is None else float(self.decay),
            bias_corrected=self.bias_corrected,
            axes=axes,
            shape=tuple(own),
            init=float(self.init),
            fill=self.fill,
            bounds=self.bounds,
            storage=self.storage or FP32,
            pinned=self.storage is not None,
            scale=float(self.scale),
        )
        return slot.in_format(state_format, shape, bands)


# Layers repeat, and training waits while a save describes each of them.
_remembered = lru_cache(maxsize=4096)(Slot._resolve)


@dataclass(frozen=True)
class ResolvedSlot:
    """A `Slot` of one particular parameter. This is what a checkpoint stores."""

    role: Role
    power: int
    decay: float | None
    bias_corrected: bool
    axes: tuple[int | None, ...] | Literal["opaque"]
    shape: Shape
    init: float
    fill: Fill
    bounds: tuple[float, float] | None
    storage: Storage
    pinned: bool
    """The algorithm fixed the container, so `state_format` does not change it."""
    scale: float = 1.0

    def is_elementwise(self, shape: Shape) -> bool:
        """Whether the slot has one entry per element of a parameter of this shape."""
        return self.shape == tuple(shape) and self.axes == tuple(range(len(shape)))

    def in_format(self, state_format: str, shape: Shape, bands: bool = True) -> ResolvedSlot:
        """The same slot in the container that `state_format` gives it.

        Only statistics and rates with an entry per element are worth narrowing, and small vectors
        stay in fp32. What would be fp32 stays fp64 if it is.
        """
        check_state_format(state_format)
        if self.pinned or self.role not in _NARROWABLE or not self.is_elementwise(shape):
            return self
        storage = FORMATS[state_format].storage_for(self, bands)
        return self if (storage, self.storage) == (FP32, FP64) else replace(self, storage=storage)

    def lacks_bands(self, state_format: str, shape: Shape) -> bool:
        """Whether it has no bands, though `state_format` would give it some."""
        return self.storage.height == 1 < self.in_format(state_format, shape).storage.height

    def widened(self) -> ResolvedSlot:
        """The same slot for fp64 weights. Only fp32 gives way: a narrower container was chosen."""
        return replace(self, storage=FP64) if self.storage == FP32 else self


_NARROWABLE = (Role.AVERAGE, Role.SUM, Role.MAXIMUM, Role.RESIDUAL, Role.RATE)

STEP = "step"
KEY = "rounding_key"
STEP_SLOT = Slot(Role.COUNTER, axes=(), storage=INT64)
KEY_SLOT = Slot(Role.KEY, axes=(), storage=INT64)


def has_bands(options: Mapping[str, Any]) -> bool:
    """Whether a group with these options gives bands to the slots that they suit."""
    return options.get(NARROW) is not False


def check_state_format(state_format: str) -> None:
    if state_format not in STATE_FORMATS:
        raise InvalidArgumentError(
            f"state_format must be one of {STATE_FORMATS}, not {state_format!r}."
        )


MASTER_BITS = "master_bits"
REMAINDER_DTYPES = {24: "int8", 32: "int16"}
"""By `master_bits`."""
REMAINDERS = {"bfloat16_remainder": "bfloat16", "float16_remainder": "float16"}
"""The slots of a master weight, with the dtype of the weight that each completes."""


def remainder_slots(dtype: str, bits: int | None) -> dict[str, Slot]:
    """The slot that `master_bits` gives a weight of this dtype, if any."""
    return {
        name: Slot(Role.REMAINDER, storage=Storage("dense", REMAINDER_DTYPES[bits]))
        for name, completed in REMAINDERS.items()
        if bits and completed == dtype
    }


def birth_name(axis: int) -> str:
    return f"birth_{axis}"


def birth_slot(axis: int, shape: Shape) -> ResolvedSlot:
    """The slot that records, for each index of an axis, the step at which an edit added it.

    An element's own step count is `step` minus the latest birth among its indices.
    """
    return Slot(Role.BIRTH, axes=(axis,), storage=INT64).resolve(shape)


def is_plain_name(key: Any) -> bool:
    """False for a key that needs a path as its name, and for such a path; see `docs/format.md`."""
    return isinstance(key, str) and "/*" not in key


def holder_of(slot: str) -> str:
    """The wrapper that a slot belongs to, or "" for the optimizer itself."""
    return "" if is_plain_name(slot) else slot.partition("/")[0]


def part_key(slot: str, part: str) -> str:
    """The flat key of a container's part: `exp_avg` if dense, else `exp_avg::codes`."""
    return f"{slot}::{part}" if part else slot
