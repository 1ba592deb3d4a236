"""Synthetic inputs for a kernel's signature, to compare a backend with the torch path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import codecs
from .program import SCALES, Signature
from .reduction import Reduction
from .update import Operand, Outer, Update, matrix_shape

_BLOCKWISE = {
    "signed": (codecs.encode_signed, codecs.decode_signed),
    "positive": (codecs.encode_positive, codecs.decode_positive),
}


class SampleContainer:
    """A minimal `Encoded`, in any codec that the kernels know."""

    def __init__(self, codec: str, values: Tensor) -> None:
        self.codec, self.shape = codec, tuple(values.shape)
        self.rounds = codec not in ("float32", "bits")
        self.store(values)

    def rows(self, rows: range) -> None:
        return None

    def decode(self) -> Tensor:
        if self.codec in SCALES:
            return _BLOCKWISE[self.codec][1](*self.parts.values())
        held = self.parts["0"]
        if self.codec != "bits":
            return held.float()
        bits = (held[..., None] >> torch.arange(8, device=held.device)) & 1
        return bits.flatten(1)[:, : matrix_shape(self.shape)[1]].reshape(self.shape).float()

    def store(self, values: Tensor, noise: Tensor | None = None) -> None:
        parts: Sequence[Tensor]
        if self.codec in SCALES:
            parts = _BLOCKWISE[self.codec][0](values, noise)
        elif self.codec == "bits":
            bits = (values != 0).reshape(matrix_shape(self.shape))
            bits = pad(bits, (0, -bits.shape[1] % 8)).unflatten(1, (-1, 8))
            parts = [(bits << torch.arange(8, device=bits.device)).sum(-1).to(torch.uint8)]
        else:
            parts = [codecs.round_to(values, getattr(torch, self.codec), noise)]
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
        return (values if signed or codec == "signed" else values.float().abs()).to(device)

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
    states = {name: SampleContainer(codec, draw(shape, codec)) for name, codec in signature.states}
    return Update(signature.rule, weight, grad, states, operands, seed=0x9ABCDEF0 + seed, clip=clip)
