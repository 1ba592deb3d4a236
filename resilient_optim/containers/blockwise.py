"""`Blockwise`: the 8-bit and 4-bit state of bitsandbytes (Dettmers et al., 2022) and torchao."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from ..schema.slots import Shape, Storage
from ..schema.snapshot import TensorRef
from ..tensors.refs import ComputedRef, MemoryRef, flat, row_chunks
from .base import Container, Layout

_LEVELS = {"signed8": 256, "unsigned8": 256, "signed4": 16, "unsigned4": 16, "float8": 0, "int8": 0}


def blockwise(tool: str, code: str, block: int) -> Storage:
    """`code` is `signed` or `unsigned` with 8 or 4 for its bits, or `float8` or `int8`."""
    label = f"{tool} {'fp8' if code == 'float8' else code[-1] + 'bit'}"
    dtype = {"float8": "float8_e4m3fn", "int8": "int8"}.get(code, "uint8")
    return Storage("blockwise", dtype, (("label", label), ("code", code), ("block", block)))


@cache
def codebook(code: str) -> Tensor:
    """The paper's dynamic levels: even steps within each power of ten, fewer in the lower ones."""
    if code == "unsigned4":
        return torch.arange(1, 17, device="cpu") / 16
    decades, signed = int(code[-1]) - 1, code.startswith("signed")
    levels = [torch.tensor([0.0, 1.0], device="cpu")]
    for decade in range(decades):
        bounds = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1, device="cpu")
        middles = 10 ** (decade + 1 - decades) * ((bounds[:-1] + bounds[1:]) / 2)
        levels += [middles, -middles] if signed else [middles]
    return torch.cat(levels).sort().values


class Blockwise(Container):
    """Flat element i is `codebook[codes[i]] * scales[i // block]`, or has no codebook to ask."""

    kind = "blockwise"

    @classmethod
    def layout(cls, storage: Storage, shape: Shape) -> Layout:
        size, levels = math.prod(shape), _LEVELS[storage.option("code")]
        return {
            "codes": ((-(-size // 2),) if levels == 16 else tuple(shape), storage.dtype),
            "scales": ((-(-size // storage.option("block")),), "float32"),
            **({"codebook": ((levels,), "float32")} if levels else {}),
        }

    @classmethod
    def decode_lazily(
        cls, storage: Storage, shape: Shape, parts: Mapping[str, TensorRef]
    ) -> TensorRef:
        block, width = storage.option("block"), math.prod(shape[1:])

        def span(start: int, stop: int) -> Tensor:
            if _LEVELS[storage.option("code")] == 16:  # the high nibble comes first
                pairs = parts["codes"].read(range(start // 2, -(-stop // 2)))
                codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()
                codes = codes[start % 2 :][: stop - start]
            else:
                codes = flat(parts["codes"]).read(range(start, stop))
            values = parts["codebook"].read()[codes.int()] if "codebook" in parts else codes.float()
            scales = parts["scales"].read(range(start // block, -(-stop // block)))
            blocks = torch.arange(start, stop, device=scales.device) // block - start // block
            return values * scales[blocks]

        def compute(rows: range | None) -> Tensor:
            if rows is None:
                return span(0, math.prod(shape)).view(shape)
            return span(rows.start * width, rows.stop * width).view(len(rows), *shape[1:])

        return ComputedRef(shape, "float32", compute)

    def decode(self) -> Tensor:
        parts = {name: MemoryRef(part) for name, part in self.parts.items()}
        return self.decode_lazily(self.storage, self.shape, parts).read()

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        code, block = self.storage.option("code"), self.storage.option("block")
        values, codes, scales = values.reshape(-1), self.parts["codes"], self.parts["scales"]
        if _LEVELS[code]:
            self.parts["codebook"].copy_(codebook(code))
        for rows in row_chunks((len(scales), block)):
            rows = rows or range(len(scales))
            start, stop = rows.start * block, min(rows.stop * block, len(values))
            blocks = values.new_zeros((len(rows), block), dtype=torch.float32)
            blocks.view(-1)[: stop - start] = values[start:stop]
            tops, found = _fitted(blocks, code)
            scales[rows.start : rows.stop], found = tops, found.view(-1)
            if _LEVELS[code] == 16:
                found, start, stop = found[::2] * 16 + found[1::2], start // 2, -(-stop // 2)
            codes.view(-1)[start:stop] = found[: stop - start].to(codes.dtype)


def _fitted(blocks: Tensor, code: str) -> tuple[Tensor, Tensor]:
    """Each block's scale, and the codes. A block that was decoded gets its own again."""
    tiny = torch.finfo().tiny
    if not _LEVELS[code]:
        tops = blocks.abs().amax(1) / (127 if code == "int8" else 448)
        found = blocks / tops.clamp(min=tiny)[:, None]
        return tops, found.round() if code == "int8" else found
    levels = codebook(code).to(blocks.device)
    tops = blocks.amax(1)
    if code.startswith("signed"):  # the lowest level is not quite -1
        tops = torch.maximum(tops, blocks.amin(1) / levels[0]).abs()
    found = torch.bucketize(blocks / tops.clamp(min=tiny)[:, None], (levels[:-1] + levels[1:]) / 2)
    if code == "unsigned8":  # a nonzero second moment never becomes zero
        found = found.maximum(blocks > 0)
    for neighbour in (tops.nextafter(tops * 2), tops.nextafter(tops * 0)):  # the division rounded
        tops = torch.where((levels[found] * neighbour[:, None] == blocks).all(1), neighbour, tops)
    return tops, found
