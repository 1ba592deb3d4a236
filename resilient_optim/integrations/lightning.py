"""Strategies that make Lightning write and read our checkpoints.

Of Lightning's plug-ins only a strategy will do: a `CheckpointIO` sees nothing but dictionaries by
position, and only on the first rank.
"""

from __future__ import annotations

import io
import os
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor
from torch.optim import Optimizer

from ..checkpoint.loading import load
from ..live.model import LiveModel, describe_weight, memory_of
from ..live.restore import not_asked_for
from ..migration.groups import Policy
from ..migration.matching.links import Matching
from ..migration.matching.match import match
from ..migration.matching.router import Router
from ..migration.names import strip_wrappers
from ..migration.report import Report
from ..migration.rules import Rules
from ..migration.weights import WeightPolicy
from ..schema.errors import InvalidArgumentError, UnsupportedFormatError, warn
from ..schema.snapshot import Snapshot
from ..serialization.opening import locate, open_checkpoint, passing_over_damage
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.store import Location, StorageOptions
from ..serialization.store.syscalls import when_free
from ..tensors.portable import from_portable
from ..tensors.refs import read_owned
from ..tensors.regions import is_distributed, local_of
from . import folders, multi_optimizer, sharded
from .folders import TrainerFolder
from .saver import Saver

Module = TypeVar("Module", bound=LightningModule)
_EXTRA = "lightning"
_REST = "meta.pt"
"""In Lightning's own sharded folder, all but the weights and the optimizers."""
_BY_NAME = ("state_dict", "optimizer_states", "lr_schedulers")
_CURRENT = "current_model_state"
"""Where weight averaging keeps the module's state, having put the average in `state_dict`."""

if TYPE_CHECKING:
    _Base = Strategy
else:
    _Base = object


class ResilientStrategyMixin(_Base):
    """Put it before a single-device, DDP or model-parallel strategy. It adds these arguments.

    Args:
        migrate, weights, hyperparameters, low_memory: as in `resilient_optim.load`, for a resume.
        storage_options: passed to fsspec.
        background: write the checkpoints of `ModelCheckpoint` while training goes on.
    """

    def __init__(
        self,
        *args: Any,
        migrate: Migrate = False,
        weights: WeightPolicy = True,
        hyperparameters: Policy = "saved",
        low_memory: bool | None = None,
        storage_options: StorageOptions = None,
        background: bool = False,
        **kwargs: Any,
    ) -> None:
        for kind, mode in ((FSDPStrategy, "FSDP1"), (DeepSpeedStrategy, "DeepSpeed")):
            if isinstance(self, kind):
                use_fsdp2 = "ResilientModelParallelStrategy, with fully_shard in configure_model"
                raise sharded.unsupported(mode, use_fsdp2, f"Lightning's own {kind.__name__}")
        super().__init__(*args, **kwargs)
        self._saver, self._in_background, self._low_memory = Saver(), background, low_memory
        self._sharded = isinstance(self, ModelParallelStrategy)
        self.resume_report: Report | None = None
        """What the last resume did with each parameter."""
        self._migrate, self._hyperparameters = as_policy(migrate), hyperparameters
        self._weights, self._storage_options = weights, storage_options
        self._source: Location = ""
        self._weights_pending = False
        self._callbacks: dict[str, Any] | None = None
        """The callbacks' saved states, while an average waits for the plan."""
        self._is_ours = False
        self._schedulers_apart = False
        """Lightning's sharded folder has them only in its dictionary, which it loads itself."""

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.lr_scheduler_configs]

    # Saving

    def setup(self, trainer: Any) -> None:
        links = (getattr(c, "save_last", None) == "link" for c in trainer.checkpoint_callbacks)
        if self._in_background and any(links):
            raise InvalidArgumentError(
                "With background=True, save_last='link' would point at a checkpoint before it is "
                "whole. Use save_last=True, or drop one of the two."
            )
        super().setup(trainer)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Of shards too, the live tensors: none is gathered or copied."""
        return self._module.state_dict() if self._sharded else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._sharded:
            return Strategy.optimizer_state(self, optimizer)
        return super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: Any = None
    ) -> None:
        if not checkpoint.get("optimizer_states"):  # weights alone stay a file of Lightning's own
            if self._sharded:
                kept = set(map(strip_wrappers, checkpoint["state_dict"]))
                own = super().lightning_module_state_dict().items()
                checkpoint["state_dict"] = {k: v for k, v in own if strip_wrappers(k) in kept}
            super().save_checkpoint(checkpoint, os.fspath(filepath), storage_options)
            return
        self.wait_for_save()
        # A name may have a metric in it, of which each rank has its own value.
        url = self.broadcast(os.fspath(filepath))
        target = TrainerFolder(url, storage_options or self._storage_options)
        named = multi_optimizer.for_saving(self.optimizers, self._schedulers())
        links, others = _divided(checkpoint["state_dict"], self._module)
        current, _ = _divided(checkpoint.get(_CURRENT, {}), self._module)
        rest = {key: value for key, value in checkpoint.items() if key not in _BY_NAME}
        if isinstance(rest.get("hparams_type"), type):  # OmegaConf's, which comes back as a dict
            del rest["hparams_type"]
        trained = {name for name, p in LiveModel(self._module).tensors.items() if p.requires_grad}
        replaced = self._move_file_aside(target)
        self._saver.save(
            target,
            named.optimizers,
            self._module,
            step=checkpoint["global_step"],
            extras=named.schedulers | {_EXTRA: {"rest": rest, "links": links, "others": others}},
            weights=trained | {*links.values(), *current.values()},
            background=self._in_background and not replaced and self._is_routine(target),
        )
        if replaced and self.is_global_zero:
            target.store.parent().remove(replaced)

    def _is_routine(self, target: TrainerFolder) -> bool:
        """Whether `ModelCheckpoint` asks for it. Who calls `save_checkpoint` expects the files."""
        trainer = self._module.trainer
        places = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
        running = trainer.state.status == TrainerStatus.RUNNING
        return running and any(place and target.url.startswith(str(place)) for place in places)

    def wait_for_save(self) -> None:
        """Block until the save in the background is committed, or raise its error."""
        self._saver.wait()

    def teardown(self) -> None:
        try:
            self._saver.release()
        finally:
            super().teardown()

    def _move_file_aside(self, target: TrainerFolder) -> str | None:
        """Our folder may have to take the name of a file, such as the `last.ckpt` just resumed."""
        store, name = target.store, None
        if self.is_global_zero and target.parent().has(store.name):
            name = store.name
            if not store.remote:  # on an object store, a file and a folder can share a name
                name += ".replaced"
                when_free(os.replace, store.url, f"{store.url}.replaced")
        return self.broadcast(name)

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            target = TrainerFolder(os.fspath(filepath), self._storage_options)
            self._saver.then(partial(self._remove, target))

    def _remove(self, target: TrainerFolder) -> None:
        if target.saved:
            folders.remove(target.store)
            get_filesystem(target.url).invalidate_cache()
        else:
            super().remove_checkpoint(target.url)

    # Resuming

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @property
    def _fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    @passing_over_damage
    def load_checkpoint(
        self, checkpoint_path: Location, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        self._source, self.resume_report = checkpoint_path, None
        found = open_checkpoint(checkpoint_path, self._storage_options)
        self._is_ours, self._schedulers_apart = found is not None, False
        if found:
            if found.store.url != locate(checkpoint_path, self._storage_options).url:
                # Of a run, the optimizers must come from this very step, and not an older one.
                self._source = f"{os.fspath(checkpoint_path).rstrip('/')}/{found.store.name}"
            saved = _as_dictionary(found.snapshot, weights=not self._sharded)
            if self._sharded and not self._fitting:
                sharded.load_weights(
                    found.snapshot, self._module, strict=self._module.strict_loading
                )
            return saved | {"optimizer_states": [], "lr_schedulers": []}
        path = os.fspath(checkpoint_path)
        if not self._sharded:
            return super().load_checkpoint(path, *args, **kwargs)
        # This strategy's own loader fills the module and the optimizers at once, with no plan.
        if self._fitting:
            self._schedulers_apart = os.path.isdir(path)
            file = os.path.join(path, _REST) if self._schedulers_apart else path
            saved = torch.load(file, "cpu", mmap=True, weights_only=True)
            return saved | {"optimizer_states": []} if "lr_schedulers" in saved else saved
        optimizers, self.optimizers = self.optimizers, []  # those of an earlier fit
        try:
            return super().load_checkpoint(path, *args, **kwargs)
        finally:
            self.optimizers = optimizers

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Shards, and an edited model's weights, wait for the optimizers, to follow one plan."""
        steered = not isinstance(self._migrate, bool) or self._weights is not True
        self._weights_pending = self._fitting and (
            steered
            or self._sharded
            or not _fits(checkpoint["state_dict"], self._module.state_dict(), strict)
            or (self._migrate is True and _has_moved(checkpoint, self._module))
        )
        if not self._weights_pending:
            super().load_model_state_dict(checkpoint, strict)
        waits = self._weights_pending and _CURRENT in checkpoint
        # Lightning calls no callback for a dictionary without this key.
        self._callbacks = cast(dict[str, Any], checkpoint).pop("callbacks", None) if waits else None

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        schedulers = [] if self._schedulers_apart else self._schedulers()
        named = multi_optimizer.for_loading(
            self._source, self.optimizers, schedulers, self._module, self._storage_options
        )
        extras = named.schedulers | ({} if self._callbacks is None else self._averaging_extras())
        # Lightning has loaded the rest of its dictionary, such as a callback's copy of the model.
        taken = {not_asked_for(name): name for name in [_EXTRA, *checkpoint]}
        with warnings.catch_warnings():
            for text in taken:
                warnings.filterwarnings("ignore", re.escape(text))
            report = self.resume_report = load(
                self._source,
                named.optimizers,
                self._module,
                extras=extras,
                weights=self._weights_pending and self._weights,
                migrate=self._migrate,
                hyperparameters=self._hyperparameters,
                low_memory=self._low_memory,
                storage_options=self._storage_options,
            )
        if self._callbacks is not None:
            self._resume_callbacks(cast(dict[str, Any], checkpoint), extras)
        report.warnings = [text for text in report.warnings if text not in taken]
        report.extras = {k: v for k, v in report.extras.items() if k not in taken.values()}
        if not self._schedulers_apart:
            checkpoint["lr_schedulers"].clear()  # or it would load them again, by position
        if self.is_global_zero and set(report.counts()) - {"kept"}:
            print(report)

    def _module_state(self) -> dict[str, Any]:
        state = self._module.state_dict().items()
        return {k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in state}

    def _averaging_extras(self) -> dict[str, Any]:
        """Copies of the edited module, in the places of the saved ones that are to follow it."""
        if self._is_ours:
            return {
                _EXTRA: {"others": self._module_state(), "rest": {_CURRENT: self._module_state()}}
            }
        return {_CURRENT: _StateHolder(self._module_state())}

    def _resume_callbacks(self, checkpoint: dict[str, Any], loaded: dict[str, Any]) -> None:
        if self._is_ours:
            average, current = loaded[_EXTRA]["others"], loaded[_EXTRA]["rest"][_CURRENT]
        else:  # the weights of a plain file are the average
            average, current = {}, loaded[_CURRENT].state
        if not self._weights:
            current = self._module_state()
            if not self._is_ours and _fits(checkpoint["state_dict"], current, strict=False):
                average = checkpoint["state_dict"]
            elif not self._is_ours:
                warn("The saved average does not fit, and starts again from the model's weights.")
        checkpoint["state_dict"] = self._module_state() | average
        checkpoint[_CURRENT], checkpoint["callbacks"] = current, self._callbacks
        self._callbacks = None
        self._module.trainer._checkpoint_connector.restore_callbacks()


class _StateHolder:
    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


class ResilientStrategy(ResilientStrategyMixin, SingleDeviceStrategy):
    """For one device: the one that the Trainer's `accelerator` and `devices` choose."""

    parallel_devices: list[torch.device] | None = None
    """The Trainer fills this in."""

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices or [super().root_device]
        if len(devices) > 1:
            raise InvalidArgumentError(
                f"ResilientStrategy trains on one device, and the Trainer has {len(devices)}. Pass "
                "devices=1, or use ResilientDDPStrategy."
            )
        return devices[0]


class ResilientDDPStrategy(ResilientStrategyMixin, DDPStrategy):
    """`DDPStrategy`, with the arguments of `ResilientStrategyMixin`."""


class ResilientModelParallelStrategy(ResilientStrategyMixin, ModelParallelStrategy):
    """`ModelParallelStrategy`, for FSDP2, with the arguments of `ResilientStrategyMixin`."""


@passing_over_damage
def load_from_checkpoint(
    kind: type[Module], url: Location, *, storage_options: StorageOptions = None, **kwargs: Any
) -> Module:
    """`kind.load_from_checkpoint(url, **kwargs)`, which by itself opens only Lightning's files."""
    if not (found := open_checkpoint(url, storage_options)):
        return kind.load_from_checkpoint(os.fspath(url), **kwargs)
    file = io.BytesIO()
    torch.save(_as_dictionary(found.snapshot), file)
    file.seek(0)
    # The pickle was made just above, of plain data.
    kwargs.setdefault("weights_only", False)
    return kind.load_from_checkpoint(file, **kwargs)


def _divided(state_dict: Mapping[str, Any], module: LightningModule) -> tuple[Any, Any]:
    """The keys that stand for a tensor of the module, with its name; and all other entries.

    Hooks may have changed the dictionary: weight averaging puts its own tensors there.
    """
    live = LiveModel(module)
    names = {memory_of(tensor): name for name, tensor in live.tensors.items()}
    names.pop(None, None)
    links = {
        key: names[at] for key, value in state_dict.items() if (at := memory_of(value)) in names
    }
    tensors = {name: t for t in live.tensors.values() for name in live.names[id(t)]}
    for key, value in state_dict.items():  # by name, since a rank's shard may be empty
        own = tensors.get(strip_wrappers(key)) if is_distributed(value) else None
        if own is not None and memory_of(local_of(own)) == memory_of(local_of(value)):
            links[key] = live.names[id(own)][0]
    return links, {key: value for key, value in state_dict.items() if key not in links}


def _as_dictionary(snapshot: Snapshot, *, weights: bool = True) -> dict[str, Any]:
    """Lightning's own dictionary, without the optimizers and schedulers."""
    if _EXTRA not in snapshot.extras:
        raise UnsupportedFormatError(
            f"{snapshot.source} was not saved by Lightning, so it has no loops to resume. Load it "
            "with resilient_optim.load, in the module's on_fit_start."
        )
    saved = from_portable(snapshot.extras[_EXTRA].load())
    wanted = snapshot.weights.items() if weights else ()
    read = {name: read_owned(weight.parts[""]) for name, weight in wanted if "" in weight.parts}
    linked = {key: read[name] for key, name in saved["links"].items() if name in read}
    return saved["rest"] | {"state_dict": linked | saved["others"]}


def _has_moved(checkpoint: Mapping[str, Any], module: LightningModule) -> bool:
    """Whether values show an edit that kept every name and shape, such as a swap of layers."""
    state = checkpoint.get(_CURRENT, checkpoint["state_dict"])
    weights = LiveModel(module).weights(values=False)
    live = {n: w for n, w in weights.items() if not w.buffer and isinstance(state.get(n), Tensor)}
    saved = {name: describe_weight(name, state[name], values=False) for name in live}
    matching = Matching(saved, live, frozenset(n for n in live if not live[n].frozen))
    match(matching, Rules())
    routes = Router(matching, Rules()).routes().items()
    return any(route.link.source != name or not route.is_identity for name, route in routes)


def _fits(saved: Mapping[str, Any], live: Mapping[str, Any], strict: bool) -> bool:
    if saved.keys() - live.keys() or (strict and live.keys() - saved.keys()):
        return False
    return all(
        getattr(v, "shape", None) == getattr(live[k], "shape", None) for k, v in saved.items()
    )
