"""Compile a program with Numba, once per machine.

Numba caches only functions that come from a file, so each kernel gets a small module in the user's
cache directory. Nothing is written beside the package, which may be read-only.
"""

from __future__ import annotations

import gc
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ...schema.slots import BLOCK
from ..program import Program
from .caching import compile_entry
from .loops import write_blocks
from .reducing import write_tiles

_WRITERS = ("cpu/*.py", "codecs.py", "expr.py", "noise.py", "ops.py", "program.py")

# One call serves any number of tensors of any shape. Every thread gets the same job,
# [next unit, units, address of the table, address of the scalars, units to a claim], and claims
# runs of units until none is left.
_MODULE = """\
@entry()
def kernel(job):
    tensor = 0
    while True:
        first = claim(job, job[4])
        if first >= job[1]:
            return
        last = min(first + job[4], job[1])
        while first < last:
            row = job[2] + 8 * WIDTH * tensor
            begin, end = load(row), load(row + 8)
            if first < end:
                stop = min(last, end)
                run_units(row, job[3] + 8 * SCALARS * tensor, first - begin, stop - begin)
                first = stop
            else:
                tensor += 1
"""


@intrinsic
def claim(typing_context: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "monotonic")

    return types.int64(counter, types.int64), generate


@intrinsic
def load(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[0].type.as_pointer()))

    return types.int64(types.int64), generate


def _run_units(program: Program) -> Any:
    def run_units(typing_context: Any, row: Any, scalars: Any, first: Any, last: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            (write_tiles if program.reduces else write_blocks)(builder, program, args)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 4), generate

    return intrinsic(run_units)


def cache_directory() -> Path:
    if chosen := os.environ.get("ROPTIM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resilient_optim"


@cache
def _generator_source() -> bytes:
    """The source of the code generators. It goes into the cache key, since Numba ignores it."""
    kernels = Path(__file__).parent.parent
    paths = [path for pattern in _WRITERS for path in sorted(kernels.glob(pattern))]
    return b"".join(path.read_bytes() for path in paths)


def compile_kernel(program: Program) -> Any:
    names = {
        "WIDTH": program.width,
        "SCALARS": len(program.scalars),
        "claim": claim,
        "load": load,
        "run_units": _run_units(program),
    }
    return compile_module(_MODULE, names, program.text())


def compile_module(source: str, names: dict[str, Any], key: str = "") -> Any:
    """Compile or load the `kernel` that `source` defines. `key` identifies the globals `names`."""
    digest = xxhash.xxh3_128_hexdigest(_generator_source() + f"{BLOCK}{source}{key}".encode())
    name = f"roptim_kernel_{digest}"
    with global_compiler_lock, _uncollected():  # a background save may ask for a kernel, too
        if name in sys.modules:
            return sys.modules[name].kernel
        for _ in range(2):
            try:
                return _execute(name, source, names, _write(name, source))
            except Exception:  # the cache cannot be written or used; a bug fails again below
                _discard(name)
        return _execute(name, source, names, None)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pause garbage collection, which would double the time that Numba takes to load a kernel."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _write(name: str, source: str) -> Path:
    path = cache_directory() / f"{name}.py"
    if not path.exists() or path.read_bytes() != source.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        draft.write_bytes(source.encode())
        # Numba stamps its cache with the time, so processes that race here must agree on it.
        os.utime(draft, (1e9, 1e9))
        draft.replace(path)
    return path


def _discard(name: str) -> None:
    with suppress(OSError, RuntimeError):  # no home directory, or none that can be written
        for path in cache_directory().glob(f"__pycache__/{name}.*"):
            path.unlink()


def _execute(name: str, source: str, names: dict[str, Any], path: Path | None) -> Any:
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(
        names, entry=lambda **options: partial(compile_entry, options, cached=path is not None)
    )
    try:
        exec(compile(source, str(path or f"<{name}>"), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module.kernel
