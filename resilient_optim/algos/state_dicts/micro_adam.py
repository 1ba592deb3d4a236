"""Import IST-DASLab's MicroAdam, whose groups do not record its block sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...declarations.registry import own_class
from ...kernels.compression import MAX_SELECTION_BLOCK, kept
from ...schema.slots import STEP, STEP_SLOT
from ...schema.snapshot import SlotState, Snapshot
from ...tensors.portable import from_portable
from ...tensors.refs import MemoryRef
from .parsed import ParsedOptimizer, ParsedParam, counter, live_options, refusal


def adopt(saved: ParsedOptimizer, live: Snapshot | None) -> None:
    states = [entry.values for entry in saved.entries if entry.values]
    if any(state["I"].dtype != "int16" for state in states):
        raise refusal(saved.source, "has MicroAdam positions that a resume has cast and corrupted.")
    template = own_class("MicroAdam")([torch.zeros(1, device="cpu", requires_grad=True)])
    defaults = template.defaults | live_options(live, "MicroAdam")
    geometry = _geometry(states, defaults, saved.source)
    step = _step(states, geometry["m"], saved)
    for group in saved.groups:
        group.options |= geometry | {"optim_steps": step}

    def describe(entry: ParsedParam, options: dict[str, Any]) -> dict[str, SlotState]:
        state = entry.values
        shape = (_length(state),) if entry.shape is None else entry.shape
        if -(-math.prod(shape) // 2) != state["error"].shape[0]:
            raise ValueError(f"the error of {entry.name} is not that of a parameter of {shape}")
        blocks = range(-(-math.prod(shape) // options["quant_block_size"]))
        extremes = {key: MemoryRef(state[key].read(blocks)) for key in ("min_vals", "max_vals")}
        parts = {
            STEP: {"": counter(step)},
            "window": {"indices": state["I"], "values": state["V"]},
            "error": {"codes": state["error"], **extremes},
        }
        declared = {STEP: STEP_SLOT, **template.slots(shape, defaults | options)}
        return {
            name: SlotState(slot.resolve(shape), parts[name]) for name, slot in declared.items()
        }

    saved.name = saved.family = "MicroAdam"
    saved.describe = describe
    sizes = ", ".join(f"{key}={value}" for key, value in geometry.items())
    saved.notes.append(f"The sizes of MicroAdam's state fit {sizes}.")


def _length(state: dict[str, Any]) -> int:
    return int(state.get("d", 2 * state["error"].shape[0]))


def _geometry(states: list[dict[str, Any]], given: dict[str, Any], source: str) -> dict[str, Any]:
    """The live or default sizes if they fit, else those that the saved block counts imply."""

    def choose(name: str, implied: Iterable[Any], fits: Callable[[Any, Any, int], bool]) -> Any:
        for value in (given[name], *implied):
            # Two elements share a byte of the error, so without `d` the length may be odd.
            lengths = ((s, {_length(s), _length(s) - ("d" not in s)}) for s in states)
            if value > 0 and all(any(fits(value, s, d) for d in ds) for s, ds in lengths):
                return value
        raise refusal(source, f"has MicroAdam state that does not fit {name}={given[name]}.")

    largest = max(states, key=_length)
    block = int(largest.get("d_block_size", given["selection_block_size"]))
    if _length(largest) <= min(block, given["selection_block_size"]):
        block = given["selection_block_size"]  # Each parameter is one block either way.
    if block > MAX_SELECTION_BLOCK:
        raise refusal(source, f"has MicroAdam selection blocks of {block}, too long for int16.")
    share = largest.get("k_block_size_many", 0) / largest.get("d_block_size", 1)
    shares = [*(round(share, digits) for digits in range(1, 5)), share]
    whole = largest.get("d_index_quant", 0) // max(1, largest.get("quant_full_blocks_count", 1))
    return {
        "m": largest["I"].shape[0],
        "selection_block_size": block,
        "k_init": choose("k_init", shares, lambda k, s, d: kept(d, block, k) == s["I"].shape[1]),
        "quant_block_size": choose("quant_block_size", (whole, 100_000, 64, 32), _quantised_by),
    }


def _quantised_by(size: int, state: dict[str, Any], length: int) -> bool:
    """The original allows for a last, shorter block even where there is none."""
    whole = max(1, length // size)
    covered = min(length, whole * size)
    return (
        size % 2 == 0
        and state["min_vals"].shape[0] in (-(-length // size), whole + 1)
        and state.get("d_index_quant", covered) == covered
    )


def _step(states: list[dict[str, Any]], rows: int, saved: ParsedOptimizer) -> int:
    """The file has only the next row of the ring, which is the step count modulo its length."""
    indices = {int(from_portable(state["index"])) for state in states}
    if len(indices) > 1:
        raise refusal(saved.source, "has MicroAdam windows that are out of step with one another.")
    index = indices.pop()
    if saved.step is not None and saved.step % rows == index:
        return saved.step
    full = any(state["V"].read(range(index, index + 1)).any() for state in states)
    step = index + rows if full else index
    if full:
        saved.notes.append(
            f"MicroAdam did not save its step count. It is taken as {step}, the least that fits "
            "the window, so bias correction is that of a young run."
        )
    return step
