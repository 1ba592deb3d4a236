"""`merge`: one checkpoint from several."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ...analysis.outcome import outcome
from ...analysis.reading import open_input
from ...migration.merge.average import average
from ...migration.merge.union import union
from ...migration.precision import choice, compressed
from ...schema.errors import InvalidArgumentError
from ...serialization.opening import passing_over_damage
from ...serialization.store import Location, StorageOptions
from ...serialization.writing.guards import output_folder
from ...tensors.devices import host_by_default
from .outputs import write_output

MODES = ("union", "average")


@passing_over_damage
@host_by_default()
def merge(
    sources: Sequence[Location],
    destination: Location,
    *,
    mode: str = "union",
    weights: Sequence[float] | None = None,
    prefixes: Sequence[str] | None = None,
    on_conflict: str = "error",
    state: str | None = None,
    model: Any = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Merge any tools' checkpoints, and return the sizes and remarks as JSON data.

    Args:
        mode: `"union"` joins different parameters; `"average"` takes the mean of branches of a run.
        weights: for an average, one for each source. Only their ratios matter.
        prefixes: for a union, what to put before each source's names.
        on_conflict: for a union, who wins a name that several sources trained: `"error"`,
            `"first"`, `"last"` or `"newest"`.
        state: the precision of the result, as for `convert`.
        model: a module, or the location of weights or a config, to name positional state.
        overwrite: replace the destination. An input is never changed.
    """
    if isinstance(sources, str | os.PathLike) or len(sources) < 2:
        raise InvalidArgumentError("A merge needs two checkpoints or more.")
    if mode not in MODES:
        raise InvalidArgumentError(f"The mode must be union or average, not {mode!r}.")
    if mode == "union" and weights is not None:
        raise InvalidArgumentError("--weights goes with --mode average.")
    if mode == "average" and (prefixes is not None or on_conflict != "error"):
        raise InvalidArgumentError("--prefix and --on-conflict go with --mode union.")
    if state is not None:
        choice(state)
    guards: dict[str, Any] = {
        "inputs": [*sources, *([model] if isinstance(model, str | os.PathLike) else [])],
        "overwrite": overwrite,
        "storage_options": storage_options,
    }
    store = output_folder(destination, **guards)
    inputs = [open_input(source, storage_options, model) for source in sources]
    if mode == "union":
        merged = union(inputs, prefixes, on_conflict)
    else:
        merged = average(inputs, weights, exact=state is not None)
    merged = merged if state is None else compressed(merged, state)
    merged.notes = [*(note for snapshot in inputs for note in snapshot.notes), *merged.notes]
    write_output(merged, destination, **guards)
    return outcome(inputs, merged, store.url) | {"mode": mode}
