"""Between a Transformers model's tensors in memory and in its files, by the library's mappings.

The files keep older names, and a tensor for each expert. `model` is on the meta device, and the
conversion runs when a tensor is read, on the few tensors that it is made from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ...schema.snapshot import TensorRef
from ...tensors.refs import ComputedRef, MemoryRef, dtype_name, torch_dtype

Tensors = dict[str, TensorRef]
Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def as_in_memory(model: Any, saved: Mapping[str, TensorRef]) -> Tensors:
    """As `from_pretrained` reads them. Like it, this leaves the mappings it used on the model."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mappings, live = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mappings if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mappings if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    result: Tensors = {}
    pieces: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, live
        )
        if name not in live:
            result[key] = saved[key]
        elif pattern is None:
            result[name] = saved[key]
        else:
            pieces[name][key] = pattern
    model._weight_conversions = [each for each in mappings if each.was_used()]

    def fuse(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(by_pattern[next(iter(pieces[name].values()))])
        for key, pattern in pieces[name].items():
            converter.add_tensor(name, key, pattern, tensors[key])
        made = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    return result | _lazily(saved, [(partial(fuse, name), keys) for name, keys in pieces.items()])


def as_in_files(model: Any, live: Mapping[str, TensorRef]) -> Tensors:
    """As `save_pretrained` writes them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, revert_weight_conversion

    if getattr(model, "_weight_conversions", None) is None:  # found once, not at every call
        mappings = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [m for m in mappings if not isinstance(m, PrefixChange)]
    revert, given = partial(revert_weight_conversion, model), _on_meta(live, live)
    written, names = revert(given), {id(tensor): name for name, tensor in given.items()}
    renamed = {key: names[id(tensor)] for key, tensor in written.items() if id(tensor) in names}
    result = {key: live[name] for key, name in renamed.items()}
    rest = sorted(live.keys() - set(renamed.values()))
    wanted = {key: tuple(tensor.shape) for key, tensor in written.items() if key not in result}
    # Which tensors a conversion joins is not public, so try the smallest groups first.
    for depth in range(max((name.count(".") + 1 for name in rest), default=0), 0, -1):
        groups = defaultdict(list)
        for name in rest:
            groups[tuple(name.split(".")[:depth])].append(name)
        try:
            converted = _lazily(live, [(revert, group) for group in groups.values()])
        except Exception:  # Each conversion has its own way of failing on half of its input.
            continue
        if {key: ref.shape for key, ref in converted.items()} == wanted:
            return result | converted
    return result | _lazily(live, [(revert, rest)])


def _on_meta(tensors: Mapping[str, TensorRef], names: Iterable[str]) -> dict[str, Tensor]:
    return {
        name: torch.empty(
            tensors[name].shape, dtype=torch_dtype(tensors[name].dtype), device="meta"
        )
        for name in names
    }


def _lazily(
    tensors: Mapping[str, TensorRef], groups: list[tuple[Convert, Iterable[str]]]
) -> Tensors:
    """What each conversion makes of its group. Only the last result stays in memory."""

    @lru_cache(maxsize=1)
    def run(number: int) -> dict[str, Tensor]:
        convert, names = groups[number]
        return convert({name: tensors[name].read() for name in names})

    def read(number: int, key: str, rows: range | None) -> Tensor:
        return MemoryRef(run(number)[key]).read(rows).clone()

    return {
        key: ComputedRef(tuple(made.shape), dtype_name(made.dtype), partial(read, number, key))
        for number, (convert, names) in enumerate(groups)
        for key, made in convert(_on_meta(tensors, names)).items()
    }
