"""Compile a program with Numba, once per machine.

Numba caches only functions that come from a file, so each kernel gets a small module in the user's
cache directory. Nothing is written beside the package, which may be read-only.
"""

from __future__ import annotations

import os
import sys
import uuid
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash
from numba import types
from numba.extending import intrinsic

from ..program import Program
from .loops import table_width, write_blocks

BLOCKS_PER_CLAIM = 256

# One call serves any number of tensors of any shape. Every thread gets the same job,
# [next block, blocks, address of the table, address of the scalars], and claims runs of
# blocks until none is left.
_MODULE = """\
from numba import cfunc, types


@cfunc(types.void(types.CPointer(types.int64)), cache=CACHE)
def kernel(job):
    tensor = 0
    while True:
        first = claim(job, BLOCKS_PER_CLAIM)
        if first >= job[1]:
            return
        last = min(first + BLOCKS_PER_CLAIM, job[1])
        while first < last:
            row = job[2] + 8 * WIDTH * tensor
            begin, end = load(row), load(row + 8)
            if first < end:
                stop = min(last, end)
                run_blocks(row, job[3] + 8 * SCALARS * tensor, first - begin, stop - begin)
                first = stop
            else:
                tensor += 1
"""


@intrinsic
def _claim(typing_context: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "monotonic")

    return types.int64(counter, types.int64), generate


@intrinsic
def _load(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[0].type.as_pointer()))

    return types.int64(types.int64), generate


def _run_blocks(program: Program) -> Any:
    def run_blocks(typing_context: Any, row: Any, scalars: Any, first: Any, last: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            write_blocks(builder, program, args)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), generate

    return intrinsic(run_blocks)


def cache_directory() -> Path:
    if chosen := os.environ.get("ROPTIM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resilient_optim"


@cache
def _generator_source() -> bytes:
    """Numba would not notice a change to the code that wrote a cached kernel."""
    kernels = Path(__file__).parent.parent
    return b"".join(path.read_bytes() for path in sorted(kernels.rglob("*.py")))


def compile_kernel(program: Program) -> Any:
    digest = xxhash.xxh3_128_hexdigest(_generator_source() + program.text().encode())
    name = f"roptim_kernel_{digest}"
    if name in sys.modules:
        return sys.modules[name].kernel
    try:
        return _execute(name, program, _write(name))
    except (OSError, RuntimeError):  # no home directory, or none that can be written
        return _execute(name, program, None)


def _write(name: str) -> Path:
    path = cache_directory() / f"{name}.py"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        draft.write_text(_MODULE)
        # Numba stamps its cache with the time, so processes that race here must agree on it.
        os.utime(draft, (1e9, 1e9))
        draft.replace(path)
    return path


def _execute(name: str, program: Program, path: Path | None) -> Any:
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(
        CACHE=path is not None,
        BLOCKS_PER_CLAIM=BLOCKS_PER_CLAIM,
        WIDTH=table_width(program),
        SCALARS=len(program.scalars),
        claim=_claim,
        load=_load,
        run_blocks=_run_blocks(program),
    )
    try:
        exec(compile(_MODULE, str(path or f"<{name}>"), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module.kernel
