"""A whole model as `save_pretrained` writes it, with its adapter merged into it."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from ....adapters.merging import merged
from ....containers.coding import cast
from ....schema.errors import InvalidArgumentError, UnsupportedFormatError
from ....schema.snapshot import TensorRef, Weight
from ....schema.text import first_few
from ....serialization.exports.layouts import as_in_files
from ....serialization.foreign.models.weights import CONFIG
from . import companions
from .companions import Settings, contradiction, folder_of
from .context import Context
from .parts import is_quantised
from .skeletons import contradictions, embeddings_of, library_of, skeletons, ties_of
from .writing import Release, json_bytes

_GENERATION = "generation_config.json"
_BOOKKEEPING = ("dtype", "version", "architectures", "use_cache", "token_id", "tie_word_embeddings")
"""Endings of the keys in a config that this module sets, or that do not bear on the output."""


def whole_model(context: Context) -> Release:
    part, settings = context.part, context.config
    unused = context.given.config and not (context.given_config or context.adapter_config)
    if unused or not (settings or part.adapters):
        raise context.lacks(CONFIG)
    tensors = _with_adapters(context, _base_tensors(context))
    if modules := part.snapshot.runtime.get("modules"):
        paths = [path for path in modules.load() if f"{path}.".startswith(part.root)]
        if paths and not any(map(is_quantised, part.snapshot.weights.values())):
            context.warnings.append(f"The extra state of {first_few(paths)} is left out.")
    if settings is None:
        context.warnings.append(f"{part.title} has no {CONFIG}, so only its weights are written.")
        return Release("model", _untied(tensors, None), shardable=True)
    config, model = _fitted(context, settings, tensors)
    texts = {CONFIG: json_bytes(config)} | _generation(context) | _remote_code(context, config)
    texts |= context.tokenizer({name: ref.shape for name, ref in tensors.items()})
    if library_of(config) == "diffusers":
        return Release("diffusion_pytorch_model", tensors, texts, shardable=True)
    tensors = _untied(tensors, model)
    if model is not None:
        if context.published:  # as from_pretrained would leave them
            model._weight_conversions = context.model._weight_conversions
        tensors = as_in_files(model, tensors)
    return Release("model", tensors, texts, shardable=True)


def _base_tensors(context: Context) -> dict[str, TensorRef]:
    """The model's own tensors: from the checkpoint, or else from the base, if that has them."""
    part = context.part
    replaced = {each.target for each in part.adapters if each.kind == "copy"}
    contained = {each.base for each in part.adapters if each.merged}
    tensors = {} if context.lists_base else dict(_published(context, "the base model"))
    found: dict[str, TensorRef] = {}
    for local, name in part.originals.items():
        weight = part.weight(local)
        if part.root + local in replaced:
            continue
        if name in found:
            pass
        elif (weight.parts and not is_quantised(weight)) or not (
            part.adapters or context.published
        ):
            found[name] = part.values(name)
        else:
            found[name] = _from_base(context, local, weight, verify=name not in contained)
        tensors[local] = found[name]
        if not context.lists_base:  # PEFT's file may have a resized embedding without its head
            tensors |= {n: found[name] for n in context.tied_to(local) if n not in part.originals}
    for each in part.adapters:
        if each.base is None and each.fingerprint and each.shape:
            local = part.target(each)
            weight = Weight(each.shape, "float32", fingerprint=each.fingerprint)
            _from_base(context, local, weight, verify=True)
    if lossy := [local for local in part.originals if is_quantised(part.weight(local))]:
        if context.given.base is None:
            raise UnsupportedFormatError(
                f"{lossy[0]} in {part.title} is quantised, so no merge gives the model's output. "
                "Nothing was written. Export the adapter alone, or pass the unquantised model as "
                "--base to merge into that."
            )
        context.warnings.append(
            f"{first_few(lossy)} were quantised in training, and are taken from the unquantised "
            "base. The output differs by that quantisation."
        )
    return tensors


def _published(context: Context, what: str) -> dict[str, TensorRef]:
    if not context.published:
        name = f", {context.base_name}," if context.base_name else ""
        raise InvalidArgumentError(
            f"{context.part.title} does not hold {what}, and its base{name} is not on this "
            "machine. Nothing was written. Pass the base's folder as --base, or fetch it with "
            "`hf download NAME`."
        )
    return context.published


def _from_base(context: Context, local: str, weight: Weight, *, verify: bool) -> TensorRef:
    ref = _published(context, f"the values of {local}").get(local)
    if ref is None or (verify and not context.is_published(weight, local)):
        raise context.other_base(local)
    return ref if is_quantised(weight) else cast(ref, weight.dtype)


def _with_adapters(context: Context, tensors: dict[str, TensorRef]) -> dict[str, TensorRef]:
    """Tied names stay one reference if the same is done to both."""
    part = context.part
    values = {name: part.values(name) for each in part.adapters for name in each.tensors.values()}
    by_target = defaultdict(list)
    for each in part.adapters:
        held = each.base and part.snapshot.weights[each.base].parts
        if not (each.merged and held):
            by_target[part.target(each)].append(each)
    result, done = dict(tensors), dict[Any, TensorRef]()
    for local, adapters in by_target.items():
        copy = next(
            (values[each.tensors["copy"]] for each in adapters if each.kind == "copy"), None
        )
        if (ref := copy or tensors.get(local)) is None:
            raise UnsupportedFormatError(
                f"{adapters[0].module} in {part.snapshot.source} adapts {local}, which the base "
                "model lacks, so it cannot be merged. Nothing was written."
            )
        key = (id(ref), *(name for each in adapters for name in each.tensors.values()))
        for each in adapters:
            ref = ref if each.kind == "copy" else merged(each, values, ref)
        result[local] = done.setdefault(key, ref)
    return result


def _fitted(
    context: Context, settings: Settings, tensors: dict[str, TensorRef]
) -> tuple[dict[str, Any], Any]:
    """The config as `save_pretrained` would write it, and its model. Refuses one that misfits."""
    part, model = context.part, context.model
    config = json.loads(json.dumps(settings.values))
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]

    def update(key: str, value: Any) -> None:
        for section in sections:
            section |= {key: value} if key in section else {}

    def split() -> list[tuple[str, str]]:
        pairs = (pair for pair in ties_of(model).items() if tensors.keys() >= set(pair))
        return [(a, b) for a, b in pairs if tensors[a] is not tensors[b]]

    config.pop("quantization_config", None)
    if library_of(config) == "transformers":
        floats = (ref.dtype for ref in tensors.values() if "float" in ref.dtype)
        config["dtype"] = next(floats, "float32")
        update("dtype", config["dtype"])
        update("torch_dtype", config["dtype"])
        if kind := part.record.get("class") if model is None else type(model).__name__:
            config["architectures"] = [kind]
    if model is None:
        if library_of(config):
            context.notes.append(
                f"{settings.source} is not checked, as {library_of(config)} cannot build its model."
            )
        return config, None
    before = json_bytes(config)
    first = next((name for name in embeddings_of(model) if name in tensors), None)
    if first and not (context.given_config or context.own_config):  # the base's, before new tokens
        update("vocab_size", tensors[first].shape[0])
    if part.adapters and (untied := split()):
        config["tie_word_embeddings"] = False
        update("tie_word_embeddings", False)
        context.notes.append(f"{' and '.join(untied[0])} now differ, and are no longer tied.")
    if json_bytes(config) != before:
        model = next(skeletons(config, type(model).__name__))
    if not context.lists_base:  # a published file may have tensors that its model ignores
        for name in context.published.keys() - model.state_dict().keys():
            del tensors[name]
    own = context.given_config is None and "config" in part.record
    known = model.state_dict().keys() if own else tensors.keys()
    if added := [name for name in tensors if name not in known]:
        context.warnings.append(f"from_pretrained will ignore {first_few(added)}.")
    problems = contradictions(model, {n: ref.shape for n, ref in tensors.items() if n in known})
    problems += [f"{a}  differs from {b}, and the config ties them" for a, b in split()]
    if problems:
        raise contradiction(settings, part.title, problems, recorded=bool(part.record) and not own)
    if context.given_config and context.own_config:
        saved = context.own_config.values
        if changed := [
            f"{key} ({config[key]!r:.40}, not {saved[key]!r:.40})"
            for key in saved.keys() & config.keys()
            if config[key] != saved[key] and key[:1] != "_" and not key.endswith(_BOOKKEEPING)
        ]:
            context.warnings.append(
                f"{settings.source} differs from the config that the model was trained with: "
                f"{first_few(sorted(changed), 5)}."
            )
    return config, model


def _untied(tensors: dict[str, TensorRef], model: Any) -> dict[str, TensorRef]:
    """Without the names that a loader ties to another."""
    if model is None:
        firsts = {id(ref): name for name, ref in reversed(tensors.items())}
        return {name: ref for name, ref in tensors.items() if firsts[id(ref)] == name}
    dropped = {name for name, source in ties_of(model).items() if source in tensors}
    dropped |= set(model._keys_to_ignore_on_save or ())
    return {name: ref for name, ref in tensors.items() if name not in dropped}


def _generation(context: Context) -> dict[str, bytes]:
    given = [folder_of(context.given.config)] if context.given.config else []
    if found := companions.settings_in(given, _GENERATION):
        return {_GENERATION: json_bytes(found.values)}
    if recorded := context.part.record.get("generation_config"):
        return {_GENERATION: json_bytes(recorded)}
    folders = [*context.given.beside, *([context.base.folder] if context.base else [])]
    found = None if context.part.record else companions.settings_in(folders, _GENERATION)
    return {_GENERATION: json_bytes(found.values)} if found else {}


def _remote_code(context: Context, config: dict[str, Any]) -> dict[str, bytes]:
    """The modules that `auto_map` names lie beside the config. They are copied, and never run."""
    given = [folder_of(context.given.config)] if context.given.config else []
    folders = [*given, *context.given.beside, *([context.base.folder] if context.base else [])]
    for folder in folders if "auto_map" in config else ():
        if folder.find(CONFIG) and (code := [n for n in folder.names() if n.endswith(".py")]):
            return companions.contents(folder, code)
    return {}
