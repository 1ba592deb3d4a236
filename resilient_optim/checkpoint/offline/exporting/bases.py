"""The published model that a run started from: find it, read it, and compare with it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ....migration.matching import fingerprint
from ....schema.snapshot import TensorRef, Weight
from ....serialization.exports.layouts import as_in_memory
from ....serialization.foreign.models.weights import CONFIG, of_file
from ....serialization.foreign.parsing.files import ForeignFile, ForeignFolder, locate
from ....tensors.refs import CHUNK_ELEMENTS, row_chunks, torch_dtype
from .companions import folder_of
from .parts import is_quantised

_FILES = [
    f"{stem}{variant}.{suffix}"
    for variant in ("", ".fp16", ".bf16")
    for suffix in ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
    for stem in ("model", "diffusion_pytorch_model", "pytorch_model")
]


@dataclass
class Published:
    """`file` is None where only the config and the tokenizer are at hand."""

    folder: ForeignFolder
    file: ForeignFile | None

    def tensors(self, model: Any, ties: Mapping[str, str]) -> dict[str, TensorRef]:
        """By their names in memory. Tied names share one reference."""
        weights = of_file(self.file).weights if self.file else {}
        tensors = {key: w.parts[""] for name, w in weights.items() for key in (name, *w.aliases)}
        if self.file and hasattr(model, "base_model_prefix"):
            with self.file.parsing(f"weights of a {type(model).__name__}"):
                tensors = as_in_memory(model, tensors)
        for name, source in ties.items():
            if ref := tensors.get(source) or tensors.get(name):
                tensors[name] = tensors[source] = ref
        return tensors


def published_at(place: ForeignFile | ForeignFolder, component: str) -> Published | None:
    """A model's folder or file, or a pipeline's folder with the model in it."""
    if isinstance(place, ForeignFile):
        return Published(folder_of(place), place)
    for folder in (place.child(component), place) if component else (place,):
        if (file := folder.find(*_FILES)) or folder.find(CONFIG):
            return Published(folder, file)
    return None


def published_as(name: Any, revision: Any, component: str) -> Published | None:
    """In a folder on this machine, or in the Hugging Face cache. Nothing is downloaded."""
    if not isinstance(name, str) or not name:
        return None
    if not os.path.exists(name):
        with suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            revision = revision if isinstance(revision, str) else None
            for file in (f"{component}/{CONFIG}".lstrip("/"), CONFIG):
                if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                    return published_at(locate(os.path.dirname(path), None), "")
        return None
    return published_at(locate(os.path.abspath(name), None), component)


def is_same(weight: Weight, published: TensorRef, *, remote: bool, whole: bool = False) -> bool:
    """Whether a weight is the published one, perhaps cast or quantised, as far as can be told.

    The sample in its fingerprint decides, or with `whole` all of its values, if they were saved.
    """
    quantised, own = is_quantised(weight), weight.dequantised
    if quantised and not weight.quantised:
        return True  # an older checkpoint knows only the codes
    if own.shape != published.shape:
        return False
    if whole and not quantised and (saved := own.parts.get("")):
        chunks = row_chunks(own.shape)
        return all(_is_cast(saved.read(at), published.read(at), own.dtype) for at in chunks)
    sample = torch.from_numpy(np.frombuffer(fingerprint.recorded(own), "<f4").copy())
    if not len(sample) or not sample.isfinite().all():
        return True
    theirs = _sample(published, CHUNK_ELEMENTS if remote else 1 << 14)
    if quantised:
        return sample.shape == theirs.shape and bool((sample - theirs).norm() <= theirs.norm() / 2)
    return _is_cast(sample, theirs, own.dtype)


def _is_cast(ours: torch.Tensor, theirs: torch.Tensor, dtype: str) -> bool:
    """A model is often loaded in half precision, and some of its weights are then widened."""
    ways: Iterable[torch.dtype] = (theirs.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(theirs.to(w).to(torch_dtype(dtype)).to(ours.dtype), ours) for w in ways)


def _sample(ref: TensorRef, chunk: int) -> torch.Tensor:
    """The values that a fingerprint records, from only the rows that have them."""
    indices = fingerprint.sample_indices(math.prod(ref.shape))
    indices = indices[fingerprint.sample_indices(len(indices), fingerprint.RECORDED)]
    if math.prod(ref.shape) <= chunk:
        return fingerprint.real(ref.read().reshape(-1)[indices])
    width = math.prod(ref.shape[1:])
    step, values = max(1, chunk // width), []
    for number, here in groupby(indices.tolist(), lambda index: index // (step * width)):
        rows = range(number * step, min((number + 1) * step, ref.shape[0]))
        values.append(ref.read(rows).reshape(-1)[[index - rows.start * width for index in here]])
    return fingerprint.real(torch.cat(values))
