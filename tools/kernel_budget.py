"""Compile the update kernels for a GPU that is not there, and count what they need.

    python -m tools.kernel_budget [ARCHITECTURE]

The instructions are those of the loop over blocks, without the calls that division and roots make
for zeros and denormals. This says nothing of memory traffic, and is no timing.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import resilient_optim as ro
from resilient_optim.kernels import dispatch
from resilient_optim.kernels.gpu import source
from resilient_optim.kernels.gpu.compiler import VECTOR, kernel_for
from resilient_optim.kernels.program import Signature
from resilient_optim.schema.slots import BLOCK

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
_WARP = 32


class Budget(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float
    """For each element."""


def compiled(
    function: Any, types: dict[str, str], constants: dict[str, Any], architecture: int, options: Any
) -> Any:
    code = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants)
    return triton.compile(code, GPUTarget("cuda", architecture, _WARP), options)


def signature_of(name: str, dtype: torch.dtype, **options: Any) -> Signature:
    """That of the kernel which an optimizer launches for a matrix."""
    weight = torch.nn.Parameter(torch.zeros(BLOCK, BLOCK, dtype=dtype))
    weight.grad = torch.zeros_like(weight)
    optimizer = getattr(ro, name)([weight], **options)
    ((group, state, _),) = optimizer.loop_params()
    state.advance()
    (job,) = dispatch.run([optimizer.update(group, state, weight)])
    return job.signature


def measure(signature: Signature, architecture: int = 90, vector: int = VECTOR) -> Budget:
    kernel, types = kernel_for(signature), {"table": "*i64", "tensors": "i32"}
    binary = compiled(kernel.function, types, {"vector": vector}, architecture, kernel.options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(binary.asm["cubin"])
        usage, listing = (_dump(option, f"{folder}/kernel") for option in ("-res-usage", "-sass"))
    used = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    per_thread = BLOCK // (_WARP * source.UPDATE_WARPS)
    return Budget(used["REG"], used["STACK"] + used["LOCAL"], _loop_length(listing) / per_thread)


def _dump(option: str, file: str) -> str:
    environment = os.environ | {"PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["cuobjdump", option, file], text=True, env=environment)


def _loop_length(listing: str) -> int:
    code = {
        int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", listing)
    }
    jumps = {
        at: int(found[1], 16)
        for at, text in code.items()
        if (found := re.match(r"@!?U?P\d BRA.*0x([0-9a-f]+)", text))
    }
    end = max(jumps, key=lambda at: at - jumps[at])
    loop = {at for at in code if jumps[end] <= at <= end}
    for at, target in jumps.items():
        passed = {other for other in code if at < other < target}
        if len(passed) < 10 and any("CALL" in code[other] for other in passed):
            loop -= passed
    return len(loop)


def main() -> None:
    architecture = int(sys.argv[1]) if sys.argv[1:] else 90
    print(f"sm_{architecture}, Triton {triton.__version__}")
    print("| Kernel | Registers | Spilled bytes | Instructions per element |")
    for name, dtype, vector, options in (
        ("Adam8bit", torch.bfloat16, VECTOR, {}),
        ("Adam8bit", torch.float32, VECTOR, {}),
        ("Adam8bit", torch.bfloat16, 1, {}),
        ("Adam8bit", torch.bfloat16, VECTOR, {"state_format": "4bit"}),
        ("Adam8bit", torch.bfloat16, VECTOR, {"master_bits": 24}),
        ("AdamW", torch.float32, VECTOR, {}),
    ):
        signature = signature_of(name, dtype, **options)
        registers, spilled, instructions = measure(signature, architecture, vector)
        title = f"{name}, {dtype}{', unaligned' * (vector == 1)}"
        title += "".join(f", {key}={value}" for key, value in options.items())
        print(f"| {title} | {registers} | {spilled} | {instructions:.0f} |")


if __name__ == "__main__":
    main()
