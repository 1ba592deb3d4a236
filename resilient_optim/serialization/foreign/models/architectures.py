"""The order and ties of a Transformers model's parameters, which its weights file does not keep."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ....schema.snapshot import TensorRef, Weight
from ....schema.text import first_few
from ...exports.layouts import as_in_memory
from .model_info import ModelInfo, of_module, with_structure

Config = dict[str, Any]

_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "IMAGE_CLS": "AutoModelForImageClassification",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""By PEFT's `task_type`, where it has one."""
_FETCHING = ("attn_implementation", "experts_implementation", "auto_map", "quantization_config")
"""Settings that can name code to download, and that do not bear on the order."""

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
_LLAMA_LAYER = (
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    *("input_layernorm", "post_attention_layernorm"),
)


def with_config(saved: ModelInfo, config: Config, source: str) -> ModelInfo:
    """Saved weights under the names of the live model that `config` describes, in its order."""
    best: tuple[int, Any, ModelInfo] | None = None
    try:
        for model in candidates(config):
            skeleton = _skeleton(model, source)
            if not saved.weights:
                return replace(skeleton, notes=[f"Took the model to be a {type(model).__name__}."])
            renamed = _with_live_names(saved, model, skeleton.aligned(saved))
            skeleton = skeleton.aligned(renamed)
            misses = len(set(renamed.weights) - set(skeleton.all_names()))
            if best is None or misses < best[0]:
                best = misses, renamed, skeleton
            if not misses:
                break
    except _UnknownError as error:
        return _from_table(saved, config, source, str(error))
    assert best is not None
    return with_structure(best[1], best[2])


def base_model(config: Config, task: str | None, source: str) -> ModelInfo:
    """The model under a PEFT adapter."""
    try:
        return _skeleton(next(candidates(config, task)), source)
    except _UnknownError as error:
        return _from_table(ModelInfo(source, {}), config, source, str(error))


class _UnknownError(Exception):
    """The architecture cannot be built."""


def candidates(config: Config, task: str | None = None) -> Iterator[Any]:
    """The model on the meta device: one for each head, if the config does not say which."""
    try:
        import transformers
    except ImportError:
        raise _UnknownError("transformers is not installed") from None
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise _UnknownError(f"transformers has no model type {kind!r}, and remote code is not run")
    named = config.get("architectures")
    heads = [*(named[:1] if isinstance(named, list) else ()), *_HEADS.values()]
    failures = []
    for head in [_HEADS[task], *heads] if task in _HEADS else heads:
        try:
            model = build(transformers, head, config)
        except Exception as error:  # Each architecture has its own ways of refusing a config.
            failures.append(error)
            continue
        yield model
        if head not in _HEADS.values():
            return
    if len(failures) >= len(heads):
        raise _UnknownError(f"transformers cannot build it ({failures[0]!r:.120})")


def build(transformers: Any, head: str, config: Config) -> Any:
    with contained():
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
            _without_fetching(config)
        )
        # Found outside the meta device, as finding it imports modules that make tensors.
        kind = getattr(transformers, head)
        if head in _HEADS.values():
            kind = kind._model_mapping[type(settings)]
        if not issubclass(kind, transformers.PreTrainedModel):
            raise TypeError(f"{head} is not a model")
        with torch.device("meta"):
            return kind(settings)


def _without_fetching(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _without_fetching(v) for k, v in config.items() if k.lstrip("_") not in _FETCHING}


@contextmanager
def contained() -> Iterator[None]:
    """Run Transformers with no network and no output, and restore the random generator after."""
    from huggingface_hub import constants

    offline, muted = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        constants.HF_HUB_OFFLINE = offline
        logging.disable(muted)


def _skeleton(model: Any, source: str) -> ModelInfo:
    return of_module(model, f"the {type(model).__name__} of {source}")


def _with_live_names(saved: ModelInfo, model: Any, skeleton: ModelInfo) -> ModelInfo:
    """Undo what `save_pretrained` does to keep to the layout of older releases."""
    if set(saved.weights) <= set(skeleton.all_names()):
        return saved
    live = model.state_dict()
    try:
        from transformers.core_model_loading import revert_weight_conversion

        with contained():
            written = revert_weight_conversion(model, dict(live))
    except Exception:  # The function is private, so do without it if it has changed.
        return saved
    names = {id(tensor): name for name, tensor in live.items()}
    renames = {key: names[id(tensor)] for key, tensor in written.items() if id(tensor) in names}
    pieces = [key for key in written if key not in renames and key in saved.weights]
    result = saved.renamed(renames)
    if not pieces:
        return result
    whole = set(renames.values())
    values = _fused(model, {key: result.weights.pop(key) for key in pieces})
    left = []
    for name in (name for name in live if name not in whole and name in skeleton.weights):
        weight = result.weights[name] = skeleton.weights[name]
        if name in values and (ref := values[name]).shape == weight.shape:
            result.weights[name] = replace(weight, dtype=ref.dtype, parts={"": ref})
        else:
            left.append(name)
    if left:
        result.notes = [
            *result.notes,
            f"The values of {first_few(left, 4)} are left behind, as save_pretrained stored them "
            "in pieces that do not fit together.",
        ]
    return result


def _fused(model: Any, pieces: dict[str, Weight]) -> dict[str, TensorRef]:
    """The tensors that are saved in pieces, such as one for each expert."""
    try:
        with contained():
            return as_in_memory(model, {key: weight.parts[""] for key, weight in pieces.items()})
    except Exception:  # Each conversion has its own way of failing on a piece that is missing.
        return {}


def _from_table(saved: ModelInfo, config: Config, source: str, reason: str) -> ModelInfo:
    """Without transformers, the order is known for the commonest layout only."""
    layers = config.get("num_hidden_layers")
    if config.get("model_type") not in _LLAMA_LIKE or not isinstance(layers, int):
        return replace(saved, gaps=[*saved.gaps, f"{source} is of no help: {reason}."])
    inner = (f"layers.{i}.{name}" for i in range(min(layers, 10_000)) for name in _LLAMA_LAYER)
    modules = [*(f"model.{name}" for name in ("embed_tokens", *inner, "norm")), "lm_head"]
    order = [f"{module}.weight" for module in modules]
    known = {name: saved.weights.get(name) for name in order}
    skeleton = ModelInfo(source, {n: w for n, w in known.items() if w}, [order], set())
    if config.get("tie_word_embeddings") and order[0] in skeleton.weights:
        skeleton.weights[order[0]] = replace(skeleton.weights[order[0]], aliases=(order[-1],))
        skeleton.weights.pop(order[-1], None)
    return with_structure(saved, skeleton)
