"""`Form`: how a library holds the slots that were declared for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ..schema.slots import FP32, FP64, PLAIN, ResolvedSlot, Shape, Storage
from ..schema.snapshot import DTYPES, TensorRef

if TYPE_CHECKING:
    from torch import Tensor


class Coded(NamedTuple):
    """A slot's values in a container other than a dense tensor."""

    storage: Storage
    shape: Shape
    parts: dict[str, TensorRef]


class Holder(NamedTuple):
    """A live parameter, with its group and its optimizer."""

    optimizer: Any
    group: dict[str, Any]
    param: Tensor

    @property
    def dtype(self) -> str:
        return str(self.param.dtype).removeprefix("torch.")


class Form:
    """By default, each slot is a tensor or a plain value under its own name."""

    def __init__(self, **fixed: Any) -> None:
        self.fixed = fixed
        """Options that the class has at one value, and does not keep in its groups."""
        self.implied: dict[str, Any] = {}
        """Options that are fixed only in those releases of the class whose groups lack them."""

    def unpack(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """One parameter's portable state, under the declared names and with any codes `Coded`."""
        return state

    def storage(
        self, holder: Holder, slot: ResolvedSlot, held: Storage | None, saved_dtype: str
    ) -> Storage:
        """The container that the library needs for a slot which was saved as `held`."""
        if slot.storage == PLAIN or slot.axes == ():
            return slot.storage if slot.pinned else held or FP32
        # State that was wider than the weights is so on purpose.
        dense = held is not None and held.kind == "dense" and saved_dtype in DTYPES
        if held and dense and DTYPES[held.dtype][1] > DTYPES[saved_dtype][1]:
            return held
        return Storage("dense", holder.dtype)

    def pack(self, holder: Holder, state: dict[str, Any]) -> dict[str, Any]:
        """Undo `unpack`, on live values. A container's parts have the keys of `part_key`."""
        return state

    def follow_weights(self, holder: Holder, state: dict[str, Any]) -> None:
        """Complete a parameter's live state from its weights, which a load writes last."""


class InWeightsDtype(Form):
    """Torch's kernels rely on state in the dtype of the weights, and on a step count in floats."""

    def __init__(self, **implied: Any) -> None:
        super().__init__()
        self.implied = implied

    def storage(
        self, holder: Holder, slot: ResolvedSlot, held: Storage | None, saved_dtype: str
    ) -> Storage:
        if slot.storage == PLAIN:
            return PLAIN
        if slot.axes == ():
            return held if held and held.dtype.startswith("float") else FP32
        return Storage("dense", holder.dtype)


class InFloat32(Form):
    def storage(
        self, holder: Holder, slot: ResolvedSlot, held: Storage | None, saved_dtype: str
    ) -> Storage:
        if slot.axes == ():
            return PLAIN if slot.storage == PLAIN else held or FP32
        return FP64 if holder.dtype == "float64" else FP32
