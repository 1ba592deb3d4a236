"""Synthetic inputs for a kernel's signature, to compare a backend with the torch path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..schema.slots import BLOCK
from . import masters
from .codecs import CODES, round_to
from .program import Signature
from .reduction import Reduction
from .update import Operand, Outer, Update, matrix_shape


class SampleContainer:
    """A minimal `Encoded`, in any codec that the kernels know."""

    def __init__(self, codec: str, values: Tensor, height: int = 1) -> None:
        self.codec, self.shape = codec, tuple(values.shape)
        self.height = height if codec in CODES else 1
        self.rounds = codec not in ("float32", "bits")
        self._length = self.height * matrix_shape(self.shape)[1]
        self.store(values)

    def rows(self, rows: range) -> None:
        return None

    def _lines(self, values: Tensor) -> Tensor:
        return pad(values.reshape(-1), (0, -values.numel() % self._length)).view(-1, self._length)

    def decode(self) -> Tensor:
        held, *rest = self.parts.values()
        if self.codec in CODES:
            lines = CODES[self.codec].decode(held, rest[0], self._length)
            return lines.reshape(-1)[: math.prod(self.shape)].view(self.shape)
        if self.codec != "bits":
            return masters.join(held, *rest) if rest else held.float()
        bits = (held[..., None] >> torch.arange(8, device=held.device)) & 1
        return bits.flatten(1)[:, : self._length].reshape(self.shape).float()

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        parts: Sequence[Tensor]
        dtype, _, more = self.codec.partition("+")
        if self.codec in CODES:
            noise = None if noise is None else self._lines(noise)
            parts = CODES[self.codec].encode(self._lines(values), noise)
        elif self.codec == "bits":
            bits = pad(self._lines(values != 0), (0, -self._length % 8)).unflatten(1, (-1, 8))
            parts = [(bits << torch.arange(8, device=bits.device)).sum(-1).to(torch.uint8)]
        elif more:
            parts = masters.split(
                values, getattr(torch, dtype), getattr(torch, f"int{more}"), noise
            )
        else:
            parts = [round_to(values, getattr(torch, dtype), noise)]
        self.parts = {
            str(i): part.clone(memory_format=torch.contiguous_format)
            for i, part in enumerate(parts)
        }


def sample(
    signature: Signature,
    scalars: Sequence[float],
    shape: tuple[int, ...],
    device: torch.device,
    seed: int = 0,
) -> Any:
    """An `Update` or a `Reduction` on fixed random data. Torch's generators are not used."""
    generator = torch.Generator().manual_seed(seed)

    def draw(size: Sequence[int], codec: str = "float32", signed: bool = False) -> Tensor:
        values = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu") / 64
        values = values > 0 if codec == "bits" else values
        # The rule may take the square root of any dense state or operand, so none is negative.
        return (values if signed or "signed" in codec else values.float().abs()).to(device)

    numbers = iter(scalars)
    operands: dict[str, Operand] = {}
    for name, kind in signature.operands:
        if kind in ("max", "min", "mul"):
            rows, columns = matrix_shape(shape)
            operands[name] = Outer(draw([rows]), draw([columns]), kind)  # type: ignore[arg-type]
        elif isinstance(kind, str):
            operands[name] = next(numbers) if kind == "scalar" else draw(shape)
        else:
            operands[name] = kind
    grad = draw(shape, signed=True).to(getattr(torch, signature.grad))
    clip = 0.5 + draw(()) if signature.clips else None
    if signature.reduces:
        return Reduction(signature.rule, grad, operands, *signature.reduces, clip)
    weight = SampleContainer(signature.weight, draw(shape, signed=True) / 16)
    height = BLOCK // matrix_shape(shape)[1] if signature.banded else 1
    states = {n: SampleContainer(c, draw(shape, c), height) for n, c in signature.states}
    return Update(signature.rule, weight, grad, states, operands, seed=0x9ABCDEF0 + seed, clip=clip)
