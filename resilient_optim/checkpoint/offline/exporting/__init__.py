"""`export`: a checkpoint's weights as Transformers, PEFT, diffusers or ComfyUI loads them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....containers.coding import cast
from ....migration.masters.values import remainders_of, with_master_weights
from ....migration.schedule_free import with_averaged_weights
from ....schema.errors import InvalidArgumentError, UnsupportedFormatError, warn
from ....schema.snapshot import Snapshot
from ....schema.text import first_few
from ....serialization.foreign.models.weights import CONFIG, in_order, of_location
from ....serialization.foreign.parsing.files import ForeignFolder, locate
from ....serialization.format.filenames import STEP_NAME, numbered_folders
from ....serialization.opening import choose, open_snapshot, passing_over_damage
from ....serialization.store import Location, StorageOptions, Store, open_store
from ....serialization.store.base import checked_name
from ....serialization.writing.guards import output_folder
from ....tensors.devices import host_by_default
from . import adapter_files, peft_config, writing
from .averages import averages_in
from .companions import folder_of, settings_in
from .context import Context, Given
from .parts import UNNAMED, ModelPart, divide, is_quantised, trained_in
from .skeletons import library_of
from .whole_model import whole_model

FORMATS = ("peft", "diffusers", "kohya")


@passing_over_damage
@host_by_default()
def export(
    source: Location,
    destination: Location,
    *,
    config: Location | None = None,
    prefix: str = "",
    adapter: str = UNNAMED,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    merge: bool = False,
    format: str | None = None,
    from_extra: str | Sequence[str] = (),
    base: Location | None = None,
    tokenizer: Location | None = None,
    max_shard_size: int | str = "5GB",
    master: bool = False,
) -> dict[str, Any]:
    """Write a checkpoint's model, or its adapter, as a folder that gives the model's output.

    What would give another output is refused. It streams, and verifies what it reads from the
    checkpoint. Returns a summary.

    Args:
        config: a `config.json` or `adapter_config.json`, or its folder, if the checkpoint has none.
        prefix: take only the weights whose names start with this, and remove it.
        adapter: which one, of a model that has several.
        merge: write the whole model, with the adapter folded into it.
        format: the adapter's file: "peft", "diffusers" or "kohya".
        from_extra: the extras whose averages of the weights to write in place of the weights.
        base: the model that the adapter was trained on, if it is no longer where it was.
        tokenizer: its folder, if it lies neither beside the checkpoint nor with the base.
        max_shard_size: a larger model is written in shards, with an index.
        master: write fp32, with the master weights of a run that had `master_bits`.
    """
    if format not in (None, *FORMATS):
        raise InvalidArgumentError(f"format must be one of {FORMATS}, not {format!r}.")
    if merge and format:
        raise InvalidArgumentError(
            "--merge writes a whole model, and --format an adapter alone. Pass one of them."
        )
    limit = writing.parse_size(max_shard_size)
    store = output_folder(
        destination, inputs=[source], overwrite=overwrite, storage_options=storage_options
    )
    snapshot = with_averaged_weights(_opened(source, storage_options))
    given = Given(
        None if config is None else locate(config, storage_options),
        base,
        None if tokenizer is None else folder_of(locate(tokenizer, storage_options)),
        _beside(snapshot, source, storage_options),
        storage_options,
    )
    snapshot = replace(snapshot, notes=[], warnings=[])
    snapshot = _in_fp32(snapshot) if master else snapshot
    if remainders_of(snapshot) and not from_extra:
        snapshot.notes.append(
            "These are the 16-bit weights that the model ran with. --master writes their masters."
        )
    settings = given.config and settings_in([given.config], CONFIG)
    custom = bool(settings and not library_of(settings.values))
    parts = divide(snapshot, prefix, adapter, custom=custom, strict=bool(merge or format))
    _use_averages(parts, [from_extra] if isinstance(from_extra, str) else from_extra)
    contexts = [Context(part, given) for part in parts]
    releases = _releases(contexts, merge, format)
    written_to = {os.path.realpath(f"{store.url}/{folder}") for folder in releases}
    for context in contexts:
        file = context.base.file if context.base and context.needs_base else None
        if file and os.path.realpath(file.store.url) in written_to:
            raise InvalidArgumentError(
                f"The output {file.store.url} is the base of {context.part.title}, which is never "
                "changed. Choose another location."
            )
    written = writing.write(store, releases, limit)
    warn(*snapshot.warnings)
    return {"source": snapshot.source, "destination": store.url, **written, "notes": snapshot.notes}


def _opened(source: Location, options: StorageOptions) -> Snapshot:
    """A checkpoint, or weights that were saved with no optimizer."""
    try:
        return open_snapshot(source, options)
    except UnsupportedFormatError as error:
        if not str(error).endswith("and no optimizer state."):
            raise
    place = choose(open_store(source, options))
    assert isinstance(place, Store)
    info = of_location(place, options)
    return Snapshot(
        {}, weights=in_order(info), source=place.url, adapter_configs=info.adapter_configs
    )


def _in_fp32(snapshot: Snapshot) -> Snapshot:
    """The masters, and the other weights widened: a loader gives a model one dtype."""
    if not (remainders_of(snapshot) or snapshot.metadata.get("masters")):
        snapshot.warnings.append(f"{snapshot.source} holds no master weights, only the model's.")
    snapshot = with_master_weights(snapshot)
    widened = {
        name: replace(weight, dtype="float32", parts={"": cast(weight.parts[""], "float32")})
        for name, weight in snapshot.weights.items()
        if weight.dtype.endswith("float16") and weight.parts and not is_quantised(weight)
    }
    return replace(snapshot, weights=snapshot.weights | widened)


def _beside(snapshot: Snapshot, source: Location, options: StorageOptions) -> list[ForeignFolder]:
    """The checkpoint's folder, and that of its run."""
    folder = folder_of(locate(source, options))
    own = snapshot.source.removeprefix(folder.store.url).replace(os.sep, "/").strip("/")
    if (name := own.partition("/")[0]) in folder.names(folders=True):
        return [folder.child(name), folder]
    name = folder.store.name
    in_run = STEP_NAME.fullmatch(name) or numbered_folders([name])
    return [folder, folder.parent()] if in_run else [folder]


def _use_averages(parts: list[ModelPart], extras: Sequence[str]) -> None:
    if not extras:
        return
    snapshot = parts[0].snapshot
    averages, trained = averages_in(snapshot, extras), trained_in(snapshot)
    names = [name for part in parts for name in part.originals.values()]
    names += [name for part in parts for each in part.adapters for name in each.tensors.values()]
    training = [name for name in dict.fromkeys(names) if not snapshot.weights[name].frozen]
    if not averages.keys() & set(training or names):
        raise InvalidArgumentError(
            f"{first_few(map(repr, extras))} in {snapshot.source} averages none of the weights to "
            f"export, but {first_few(averages)}."
        )
    if rest := [n for n in training if n not in averages and not snapshot.weights[n].buffer]:
        snapshot.warnings.append(f"{first_few(rest)} have no average, and are exported as trained.")
    # The average of a weight that never trained is that weight, but for rounding.
    for name, ref in averages.items():
        if name in trained or snapshot.weights[name].buffer:
            snapshot.weights[name] = replace(
                snapshot.weights[name], parts={"": ref}, dtype=ref.dtype
            )


def _releases(
    contexts: list[Context], merge: bool, format: str | None
) -> dict[str, writing.Release]:
    """By subfolder. Several models go into one file for a pipeline, or each into its own folder."""
    scales = [peft_config.settle(context) if context.part.adapters else {} for context in contexts]
    adapted = [context.part for context in contexts if context.part.adapters]
    whole = [context.part for context in contexts if not context.part.adapters]
    if merge and not adapted:
        whole[0].snapshot.notes.append("There is no adapter to merge.")
    if format and whole:
        raise InvalidArgumentError(
            f"--format is for adapters, and {whole[0].title} has none. Leave it out"
            + (f", or pass the prefix {adapted[0].root!r}." if adapted else ".")
        )
    if not (format or merge or whole):
        if not adapted[0].adapters[0].name:
            format = "kohya"
        elif len(adapted) > 1 and all(part.component for part in adapted):
            format = "diffusers"
    for context in contexts:
        context.place_adapters()
        context.check_statistics()
    if format == "kohya":
        return {"": adapter_files.kohya_file(contexts)}
    if format == "diffusers":
        return {"": adapter_files.diffusers_file(contexts)}
    return {
        checked_name(context.part.root.rstrip(".")) if len(contexts) > 1 else "": (
            adapter_files.peft_file(context, scale)
            if context.part.adapters and not merge
            else whole_model(context)
        )
        for context, scale in zip(contexts, scales, strict=True)
    }
