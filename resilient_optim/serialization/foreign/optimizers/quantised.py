"""Other tools' 8-bit and 4-bit state, decoded to fp32 when it is read.

The layouts are those of bitsandbytes (Dettmers et al.), torchao, and Ostris' AI Toolkit.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....schema.slots import Shape
from ....schema.snapshot import TensorRef
from ....tensors.refs import row_chunks
from ..parsing.file_tensors import flat
from ..parsing.pickles import TensorSubclass

BNB_KEY = "__bnb_optimizer_quant_state__"
_BNB_BLOCKS = (256, 2048, 4096)
"""Today's, then those of earlier releases. The file does not say which."""


class QuantisedRef(TensorRef):
    """Quantised values that read as fp32. `label` and `stored_bytes` describe the encoding."""

    dtype = "float32"
    label: str
    stored_bytes: int

    def read(self, rows: range | None = None) -> Tensor:
        if rows is not None:
            width = math.prod(self.shape[1:])
            values = self._decode(rows.start * width, rows.stop * width)
            return values.reshape(len(rows), *self.shape[1:])
        count = math.prod(self.shape)
        values = torch.empty(count, dtype=torch.float32, device="cpu")
        for span in row_chunks((count,)):
            start, stop = (0, count) if span is None else (span.start, span.stop)
            values[start:stop] = self._decode(start, stop)
        return values.reshape(self.shape)

    def _decode(self, start: int, stop: int) -> Tensor:
        """A range of the flattened values."""
        raise NotImplementedError


class BlockwiseRef(QuantisedRef):
    """Element i is `codebook[code[i]] * scale[i // block]`. Float codes have no codebook."""

    def __init__(
        self,
        tool: str,
        shape: Shape,
        codes: TensorRef,
        scales: TensorRef,
        codebook: TensorRef | None,
        block: int,
    ) -> None:
        self.shape, self._block = tuple(shape), block
        self._codes, self._scales, self._codebook = codes, scales, codebook
        bits = 4 if codebook is not None and codebook.shape == (16,) else 8
        self._packed = bits == 4
        count = math.prod(shape)
        if (
            math.prod(codes.shape) != -(-count * bits // 8)
            or scales.shape != (-(-count // block),)
            or (codebook is not None and (codebook.shape, codes.dtype) != ((2**bits,), "uint8"))
        ):
            raise ValueError(f"the codes, scales and codebook of {tool} do not fit one another")
        self.label = f"{tool} {'fp8' if codebook is None else f'{bits}bit'}"
        self.stored_bytes = sum(ref.nbytes for ref in (codes, scales, codebook) if ref is not None)

    def _decode(self, start: int, stop: int) -> Tensor:
        if self._packed:  # High nibble first.
            pairs = flat(self._codes).read(range(start // 2, -(-stop // 2)))
            codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[start % 2 :][: stop - start]
        else:
            codes = flat(self._codes).read(range(start, stop))
        values = codes if self._codebook is None else self._codebook.read()[codes.int()]
        first = start // self._block
        scales = self._scales.read(range(first, -(-stop // self._block)))
        blocks = torch.arange(start, stop, device=scales.device) // self._block - first
        return (values.float() * scales.float()[blocks]).cpu()


class Int8Ref(QuantisedRef):
    """AI Toolkit's `Auto8bitTensor`: int8 codes times one scale."""

    label = "ai-toolkit 8bit"

    def __init__(self, codes: TensorRef, scale: float) -> None:
        self.shape, self._codes, self.scale = codes.shape, codes, float(scale)
        self.stored_bytes = codes.nbytes + 8

    def _decode(self, start: int, stop: int) -> Tensor:
        return flat(self._codes).read(range(start, stop)).float().cpu() * self.scale


def decoded_slots(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, with each quantised slot as one tensor."""
    if BNB_KEY in state or "state1" in state:
        return _bitsandbytes({**state, **state.get(BNB_KEY, {})})
    return {name: _decoded(value) for name, value in state.items()}


def _decoded(value: Any) -> Any:
    if (
        isinstance(value, TensorSubclass)
        and value.kind.startswith("torchao.")
        and "OptimState" in value.kind
    ):
        held = value.attributes
        block = math.prod(value.shape) // held["scale"].shape[0]
        return BlockwiseRef(
            "torchao", value.shape, held["codes"], held["scale"], held.get("qmap"), block
        )
    if isinstance(value, dict) and value.get("_type") == "Auto8bitTensor":
        value = value["state"]
    if isinstance(value, dict) and {"quantized", "scale"} <= set(value):
        return Int8Ref(value["quantized"], value["scale"])
    return value


def _bitsandbytes(state: dict[str, Any]) -> dict[str, Any]:
    slots = {"step": state["step"]} if "step" in state else {}
    for n in "12":
        codes = state.get(f"state{n}")
        if codes is None:
            continue
        if codes.dtype == "uint8":
            count = math.prod(codes.shape)
            if f"absmax{n}" in state:
                scales = state[f"absmax{n}"]
                fitting = (size for size in _BNB_BLOCKS if scales.shape == (-(-count // size),))
                block = next(fitting, _BNB_BLOCKS[0])
            else:  # block_wise=False, in earlier releases
                scales, block = state[f"max{n}"], count
            codes = BlockwiseRef("bnb", codes.shape, codes, scales, state[f"qmap{n}"], block)
        slots[f"state{n}"] = codes
    return slots
