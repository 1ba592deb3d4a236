"""What lies around one model of a checkpoint: its configs, its base and its tokenizer."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ....adapters import names
from ....adapters.finding import Bases, config_of
from ....schema.errors import InvalidArgumentError, ResilientOptimError, UnsupportedFormatError
from ....schema.snapshot import TensorRef, Weight
from ....schema.text import first_few
from ....serialization.foreign.models.weights import CONFIG
from ....serialization.foreign.parsing.files import ForeignFile, ForeignFolder, locate
from ....serialization.store import Location, StorageOptions
from . import bases, companions
from .companions import Settings, folder_of, settings_in
from .parts import ModelPart
from .skeletons import contradictions, embeddings_of, library_of, skeletons, ties_of


@dataclass
class Given:
    """What the caller named, and the folders of the checkpoint and of its run."""

    config: ForeignFile | ForeignFolder | None
    base: Location | None
    tokenizer: ForeignFolder | None
    beside: list[ForeignFolder]
    storage_options: StorageOptions


class Context:
    """Each thing is looked for in what was given, in the checkpoint, beside it, and in the base."""

    def __init__(self, part: ModelPart, given: Given) -> None:
        self.part, self.given = part, given
        self.notes, self.warnings = part.snapshot.notes, part.snapshot.warnings

    def _with_subfolder(self, folder: ForeignFolder, *more: str) -> list[ForeignFolder]:
        keys = (*more, self.part.root.rstrip(".").rpartition(".")[2], self.part.component)
        return [*(folder.child(k) for k in keys if k in folder.names(folders=True)), folder]

    def _given(self, name: str, *subfolders: str) -> Settings | None:
        if isinstance(place := self.given.config, ForeignFolder):
            return settings_in(self._with_subfolder(place, *subfolders), name)
        found = place and settings_in([place], name)
        return found if found and ("peft_type" in found.values) == (name == names.CONFIG) else None

    def _beside(self, name: str, *subfolders: str) -> Settings | None:
        folders = (f for at in self.given.beside for f in self._with_subfolder(at, *subfolders))
        return settings_in(folders, name)

    def lacks(self, name: str) -> InvalidArgumentError:
        where = self.given.config.url if self.given.config else self.part.snapshot.source
        return InvalidArgumentError(
            f"{where} has no {name}. Nothing was written. Pass as --config the folder that the "
            "model was loaded from, or one that its config's save_pretrained wrote."
        )

    @cached_property
    def given_config(self) -> Settings | None:
        return self._given(CONFIG)

    @cached_property
    def own_config(self) -> Settings | None:
        """The config of the model as it was saved."""
        if isinstance(recorded := self.part.record.get("config"), dict):
            return Settings(recorded, f"the config in {self.part.snapshot.source}")
        found = None if self.given_config else self._beside(CONFIG)
        # A run's folder may have a config.json of the training script's own.
        return None if found and self.part.adapters and not library_of(found.values) else found

    @cached_property
    def config(self) -> Settings | None:
        published = [self.base.folder] if self.base else []
        return self.given_config or self.own_config or settings_in(published, CONFIG)

    @cached_property
    def given_adapter_config(self) -> Settings | None:
        return self._given(names.CONFIG, *{each.name for each in self.part.adapters})

    @cached_property
    def adapter_config(self) -> Settings | None:
        if not self.part.adapters:
            return None
        first = self.part.adapters[0]
        if self.given_adapter_config or not first.name:
            return self.given_adapter_config
        snapshot = self.part.snapshot
        held = config_of(snapshot, first)
        own = Settings(dict(held), f"the adapter's config in {snapshot.source}") if held else None
        return own if own and snapshot.adapters else self._beside(names.CONFIG, first.name) or own

    @cached_property
    def base_name(self) -> Any:
        settings = self.adapter_config.values if self.adapter_config else {}
        return settings.get("base_model_name_or_path") or self.part.record.get("source")

    @cached_property
    def base(self) -> bases.Published | None:
        component, given = self.part.component, self.given.base
        if given is None:
            record = self.part.record
            known = (record.get("source"), self.base_name)
            places = (bases.published_as(n, record.get("revision"), component) for n in known)
            return next(filter(None, places), None)
        place = locate(given, self.given.storage_options)
        found = bases.published_at(place, component) or bases.published_as(
            os.fspath(given), None, component
        )
        if not (found and found.file):
            raise InvalidArgumentError(
                f"There are no weights of a model at {place.url}. Pass its folder as --base, or "
                "its name after `hf download NAME`."
            )
        return found

    @cached_property
    def model(self) -> Any:
        """The config's model on the meta device, with the head that fits best. May be None."""
        part, best = self.part, None
        shapes = {local: part.weight(local).dequantised.shape for local in part.originals}
        settings = self.adapter_config.values if self.adapter_config else {}
        config = self.config.values if self.config else {}
        for model in skeletons(config, part.record.get("class"), settings.get("task_type")):
            misses = len(contradictions(model, shapes))
            best = min(best or (misses, model), (misses, model), key=lambda pair: pair[0])
            if not misses or not self.lists_base:
                break
        return best and best[1]

    @cached_property
    def lists_base(self) -> bool:
        """Whether the checkpoint names all of the model's tensors, and not only the adapter's."""
        rest = set(self.part.originals) - set(embeddings_of(None))
        adapted = {each.module for each in self.part.adapters if each.name and each.kind != "copy"}
        held = {name.rpartition(".")[0] for name in self.part.originals if name[-4:] != "bias"}
        return bool(rest) and {self.part.local(f"{module}.")[:-1] for module in adapted} <= held

    @property
    def needs_base(self) -> bool:
        saved = all(self.part.weight(local).parts for local in self.part.originals)
        return bool(self.part.adapters) or not saved

    @cached_property
    def embeddings(self) -> list[str]:
        return [name for name in embeddings_of(self.model) if name in self.part.originals]

    @cached_property
    def published(self) -> dict[str, TensorRef]:
        """The base's tensors by their local names. Empty if it is not at hand."""
        try:
            tensors = self.base.tensors(self.model, ties_of(self.model)) if self.base else {}
        except ResilientOptimError as error:
            if self.given.base is not None:
                raise
            self.warnings.append(f"The base cannot be read. {error}")
            return {}
        foreign = self.lists_base and tensors.keys().isdisjoint(self.part.originals)
        return {} if foreign and self.given.base is None else tensors

    @cached_property
    def _ties(self) -> dict[str, str]:
        return ties_of(self.model)

    def tied_to(self, local: str) -> tuple[str, ...]:
        """The other names of a weight in the model that the config describes."""
        source = self._ties.get(local, local)
        names = (source, *(name for name, first in self._ties.items() if first == source))
        return tuple(name for name in names if name != local)

    def is_published(self, weight: Weight, local: str) -> bool:
        assert self.base is not None
        ref, whole = self.published.get(local), local in self.embeddings
        return bool(
            ref and bases.is_same(weight, ref, remote=self.base.folder.store.remote, whole=whole)
        )

    def place_adapters(self) -> None:
        """Find in the base the weights of a network that was saved without its model."""
        part = self.part
        if any(each.target is None for each in part.adapters) and self.published:
            known = Bases({}, {n: Weight(r.shape, r.dtype) for n, r in self.published.items()})
            for index, each in enumerate(part.adapters):
                # Transformers 5 dropped `text_model.` from the names of `CLIPTextModel`, and AI
                # Toolkit's files have a word before each name.
                name = each.module
                for module in (name, name.replace("_text_model_", "_"), name.partition(".")[2]):
                    target = known.place(replace(each, module=module)).target
                    if each.target is None and target:
                        part.adapters[index] = replace(each, target=part.root + target)

    def check_statistics(self) -> None:
        """Batch norms go on learning in a frozen base, and PEFT's own file leaves that out."""
        part = self.part
        if not part.adapters or self.lists_base:
            return
        copied = {each.target for each in part.adapters if each.kind == "copy"}
        held = {*part.originals, *(part.local(name) for name in copied if name)}
        if lost := [n for n in self.published if n.endswith("running_mean") and n not in held]:
            self.warnings.append(
                f"{part.title} does not hold {first_few(lost)}, so the base's are used. The output "
                "is not the trained one unless those layers were in eval mode during training."
            )

    def tokenizer(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, bytes]:
        """Its files, unless they cannot be those of the model, whose embeddings have `shapes`."""
        given = self.given.tokenizer
        config = [folder_of(self.given.config)] if self.given.config else []
        base = self.base and self.base.folder
        folders = [given] if given else [*self.given.beside, *config, *([base] if base else [])]
        folder = next(filter(companions.has_tokenizer, folders), None)
        if folder is None:
            if given:
                raise InvalidArgumentError(f"{given.url} holds no tokenizer. Nothing was written.")
            if self.part.record.get("generation_config") and not self.part.component:
                self.notes.append("No tokenizer was found. Pass its folder as --tokenizer.")
            return {}
        if first := next((name for name in embeddings_of(self.model) if name in shapes), None):
            rows, tokens = shapes[first][0], companions.token_count(folder)
            if given and tokens > rows:
                raise InvalidArgumentError(
                    f"The tokenizer in {given.url} has {tokens:,} tokens, and {first} only "
                    f"{rows:,} rows. Nothing was written."
                )
            before = self.published[first].shape[0] if first in self.published else rows
            of_base = not given and base and folder.url == base.url
            if tokens > rows or (of_base and rows != before and tokens != rows):
                self.warnings.append(
                    f"The tokenizer in {folder.url} is left out, since {first} was resized to "
                    f"{rows:,} rows. Save the one that you trained with, and pass --tokenizer."
                )
                return {}
        return companions.tokenizer_files(folder)

    def other_base(self, local: str) -> UnsupportedFormatError:
        where = self.base.folder.url if self.base and self.published else self.base_name
        held = local in self.part.originals and self.part.weight(local).parts
        return UnsupportedFormatError(
            f"{self.part.title} was not trained on {where or 'a published base'} as it is: {local} "
            "differs, as after a full fine-tune or a merge. Nothing was written. "
            f"{'Use --merge, or pass' if held else 'Pass'} the model that it was trained on as "
            "--base."
        )
