"""`export`: a checkpoint's weights as a folder that Transformers or PEFT loads."""

from __future__ import annotations

import re
from typing import Any

from ...migration.names import without_adapter_name, without_wrappers
from ...migration.schedule_free import with_averaged_weights
from ...schema.errors import CheckpointNotFoundError, InvalidArgumentError, UnsupportedFormatError
from ...schema.snapshot import Snapshot, TensorRef, Weight
from ...serialization.format.shard_writer import ShardWriter
from ...serialization.opening import open_snapshot, passing_over_damage
from ...serialization.store import Location, StorageOptions, Store, open_store
from ...serialization.writing.guards import output_folder

_PEFT = "base_model.model."
_MODEL = ("model.safetensors", "config.json", "generation_config.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
_ADAPTER_NAME = re.compile(r"\.(?:lora_\w+|modules_to_save)\.([^.]+)")


@passing_over_damage
def export(
    source: Location,
    destination: Location,
    *,
    config: Location,
    prefix: str = "",
    adapter: str = "default",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write a checkpoint's weights for `from_pretrained`, verified and in bounded memory.

    Of a LoRA model it writes the adapter, for `PeftModel.from_pretrained`. Returns a summary.

    Args:
        config: a folder with the model's `config.json`, or the adapter's `adapter_config.json`.
        prefix: take only the weights whose names start with this, and remove it.
        adapter: which one, of a model that has several.
    """
    store = output_folder(
        destination, inputs=[source], overwrite=overwrite, storage_options=storage_options
    )
    snapshot = with_averaged_weights(open_snapshot(source, storage_options))
    weights = _below(snapshot, prefix)
    if any(name.startswith(_PEFT) for name in weights):
        (file, *settings), weights = _ADAPTER, _of_adapter(snapshot, weights, prefix, adapter)
    elif inner := next((name for name in weights if _PEFT in name), None):
        raise InvalidArgumentError(
            f"{snapshot.source} holds a PEFT model inside another module. Pass the prefix "
            f"{prefix + inner.partition(_PEFT)[0]!r}."
        )
    else:
        file, *settings = _MODEL
    texts = _read_settings(open_store(config, storage_options), settings)
    shard = ShardWriter(file, {name: _values(name, w, snapshot) for name, w in weights.items()})
    # The weights' file cannot appear at once, so the config, which every loader needs, comes last.
    for name in (*texts, file):
        store.remove(name)
    store.write(file, shard.chunks({}), shard.size)
    for name, text in reversed(texts.items()):
        store.commit(name, text, overwrite=True)
    return {
        "source": snapshot.source,
        "destination": store.url,
        "files": [file, *texts],
        "tensors": len(weights),
        "bytes": shard.size,
    }


def _below(snapshot: Snapshot, prefix: str) -> dict[str, Weight]:
    """Tied weights go under their first name only, as `save_pretrained` has them."""
    found = {}
    for first, weight in snapshot.weights.items():
        if name := next((n for n in (first, *weight.aliases) if n.startswith(prefix)), None):
            found[name.removeprefix(prefix).lstrip(".")] = weight
    if not any(weight.parts for weight in found.values()):
        example = f" Its first is {next(iter(snapshot.weights))}." if snapshot.weights else ""
        which = f" whose names start with {prefix!r}.{example}" if prefix and not found else "."
        raise CheckpointNotFoundError(f"{snapshot.source} holds no weights{which}")
    return found


def _of_adapter(
    snapshot: Snapshot, weights: dict[str, Weight], prefix: str, adapter: str
) -> dict[str, Weight]:
    """The adapter's tensors as PEFT names them, and those of the base that were trained."""
    owners = {name: match[1] for name in weights if (match := _ADAPTER_NAME.search(name))}
    if not any(".lora_" in name for name in owners):
        raise UnsupportedFormatError(
            f"{snapshot.source} holds a PEFT model, but no LoRA adapter, and only those can be "
            "exported. Load it into the model, and call save_pretrained."
        )
    if adapter not in owners.values():
        known = ", ".join(map(repr, sorted(set(owners.values()))))
        raise InvalidArgumentError(f"{snapshot.source} has no adapter {adapter!r}, only {known}.")
    states = (each for held in snapshot.optimizers.values() for each in held.params.items())
    trained = {name.removeprefix(prefix).lstrip(".") for name, state in states if state.slots}
    return {
        (_PEFT + without_adapter_name(name) if name in owners else name): weight
        for name, weight in weights.items()
        if (owners[name] == adapter if name in owners else name in trained or not weight.frozen)
    }


def _values(name: str, weight: Weight, snapshot: Snapshot) -> TensorRef:
    if "" not in weight.parts:
        problem = "is quantised" if weight.parts else "was saved without its values"
        raise UnsupportedFormatError(
            f"{without_wrappers(name)} in {snapshot.source} {problem}. Nothing was written. Load "
            "the checkpoint into the model, and call save_pretrained."
        )
    return weight.parts[""]


def _read_settings(folder: Store, names: list[str]) -> dict[str, bytes]:
    """Only the first of `names` must exist."""
    folder = folder.parent() if folder.name == names[0] else folder
    texts = {}
    for name in names:
        try:
            texts[name] = folder.read(name, folder.size(name))
        except FileNotFoundError:
            if not texts:
                raise InvalidArgumentError(
                    f"{folder.url} has no {name}. Nothing was written. Pass the folder that the "
                    "model was loaded from, or one that its config's save_pretrained wrote."
                ) from None
    return texts
