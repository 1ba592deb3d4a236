"""Compile a program as a Triton kernel, and compute its uniform values on the host."""

from __future__ import annotations

import linecache
from functools import lru_cache
from typing import Any

import numpy as np
import triton
import xxhash

from ..expr import ARITHMETIC, in_order
from ..program import HEADER, Signature, trace
from . import device, source

_ON_HOST: dict[str, Any] = {
    **ARITHMETIC,
    "where": np.where,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "**": np.power,
}
VECTOR: int = device.VECTOR.value


class Kernel:
    def __init__(self, signature: Signature) -> None:
        self.program = program = trace(signature)
        self.function = _define(source.kernel_source(program))
        warps = source.REDUCTION_WARPS if program.reduces else source.UPDATE_WARPS
        # Without fused multiply-adds, the bits are those of the CPU's kernels.
        self.options = {"num_warps": warps, "enable_fp_fusion": False}
        self._uniforms = source.uniforms(program)
        self._nodes = in_order(self._uniforms)
        low_bits = [max(0, VECTOR * size - 1) for _, _, size in source.parts(program)]
        self._misaligned_bits = np.array(
            [(VECTOR - 1) * (name == "columns") for name in HEADER] + low_bits
        )

    def is_aligned(self, table: np.ndarray) -> np.ndarray:
        """For each tensor, whether a thread can fetch `VECTOR` neighbours at once."""
        return np.logical_not((table & self._misaligned_bits).any(1))

    def completed(self, table: np.ndarray, scalars: np.ndarray) -> np.ndarray:
        """The table with each tensor's uniform values, from its row of `scalars`."""
        known: dict[Any, Any] = dict(zip(self.program.scalars, scalars.T, strict=True))
        for node in self._nodes:
            if node.op == "input":
                known[id(node)] = known[node.args[0]]
            elif node.op == "constant":
                known[id(node)] = np.float64(node.args[0])
            else:
                known[id(node)] = _ON_HOST[node.op](*(known[id(arg)] for arg in node.args))
        values = np.empty((len(table), len(self._uniforms)), np.float32)
        for column, node in enumerate(self._uniforms):
            values[:, column] = known[id(node)]
        return np.concatenate([table, values.view(np.int32)], 1)


@lru_cache(maxsize=1024)
def kernel_for(signature: Signature) -> Kernel:
    return Kernel(signature)


def _define(text: str) -> Any:
    # Triton reads a function's source through `inspect`, which looks in `linecache` first.
    name = f"<roptim_kernel_{xxhash.xxh3_64_hexdigest(text.encode())}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    names = dict(vars(device))
    exec(compile(text, name, "exec"), names)
    return triton.jit(names["kernel"], do_not_specialize=["tensors"])
