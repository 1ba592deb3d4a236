"""`ResilientAccelerator`.

It is a subclass because hooks are not enough: Accelerate loads `optimizer.bin` after them.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.checkpointing import load_accelerator_state
from torch import nn

from ..checkpoint.loading import load
from ..checkpoint.ranks.coordinator import ProcessGroup
from ..live.interrupts import whole_load
from ..migration.copies import held_in
from ..migration.groups import Policy
from ..migration.report import Report
from ..migration.weights import WeightPolicy
from ..schema.errors import CheckpointNotFoundError, InvalidArgumentError, warn
from ..serialization.opening import open_checkpoint
from ..serialization.rules_file import Migrate
from ..serialization.store import Location, StorageOptions
from . import folders, multi_optimizer, sharded
from .folders import TrainerFolder
from .saver import Saver

_STEP = "accelerator_step"


class ResilientAccelerator(Accelerator):
    """An `Accelerator` whose `save_state` and `load_state` use our checkpoints, at any URL."""

    step: int

    @cached_property
    def _saver(self) -> Saver:
        return Saver()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As the Accelerator's. A mode that could not be saved is refused before it trains."""
        self._refuse_other_modes()
        return super().prepare(*args, **kwargs)

    def save_state(
        self,
        output_dir: Location | None = None,
        *,
        step: int | None = None,
        extras: dict[str, Any] | None = None,
        storage_options: StorageOptions = None,
        process_group: ProcessGroup = None,
        weights: bool | Collection[str] = True,
        background: bool = False,
    ) -> str:
        """Save all that was prepared or registered, whole or not at all, and return where.

        A checkpoint that is there stays whole until the new one is. The keywords are as in
        `resilient_optim.save`: every rank calls this, unless `process_group="alone"`. With
        `background`, it returns once all is copied to host memory; see `wait_for_save`.
        """
        self.wait_for_save()
        config, model = self.project_configuration, self._whole_model()
        if config.automatic_checkpoint_naming:
            output_dir = f"{self._run(storage_options).url}/checkpoint_{self.save_iteration}"
        target = TrainerFolder(os.fspath(_required(output_dir)), storage_options)
        for hook in self._save_model_state_pre_hook.values():
            if not target.store.remote:
                os.makedirs(target.store.url, exist_ok=True)
            hook(self._models, [each.state_dict() for each in self._hooked()], target.url)
        named = multi_optimizer.for_saving(self._optimizers, self._own_schedulers())
        objects = named.schedulers | self._stateful() | self._registered()
        self._saver.save(
            target,
            named.optimizers,
            model,
            step=step,
            extras=_joined(objects | {_STEP: self.step}, extras),
            overwrite=not config.automatic_checkpoint_naming,
            weights=weights,
            background=background,
            process_group=process_group,
        )
        if config.automatic_checkpoint_naming and config.total_limit and self.is_main_process:
            # Accelerate deletes before it saves, so that with a limit of 1 a kill leaves nothing.
            self._saver.then(partial(self._rotate, self.save_iteration, storage_options))
        config.iteration += 1
        if process_group is None:
            self.wait_for_everyone()
        return target.url

    def wait_for_save(self) -> None:
        """Block until the save in the background is committed, or raise its error."""
        self._saver.wait()

    def end_training(self) -> None:
        """As the Accelerator's, once the last save is committed."""
        try:
            self._saver.release()
        finally:
            super().end_training()

    def load_state(
        self,
        input_dir: Location | None = None,
        *,
        migrate: Migrate = False,
        weights: WeightPolicy = True,
        hyperparameters: Policy = "saved",
        low_memory: bool | None = None,
        extras: dict[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> Report:
        """Load a checkpoint of ours or of a plain `Accelerator`, as `resilient_optim.load` does."""
        self.wait_for_save()
        model, config = self._whole_model(), self.project_configuration
        iteration = config.iteration
        if input_dir is None and config.automatic_checkpoint_naming:
            number, input_dir = self._newest(storage_options)
            iteration = max(iteration, number + 1)
        source = TrainerFolder(os.fspath(_required(input_dir)), storage_options)
        ours = open_checkpoint(source.url, storage_options) is not None
        named = multi_optimizer.for_loading(
            source.url, self._optimizers, self._own_schedulers(), model, storage_options
        )
        objects = named.schedulers | self._stateful(loaders=ours)
        registered = {} if ours else self._read_registered(source)
        positional = [
            f"{name}.pkl holds a list of tensors, which is loaded by position. If they are "
            "averages of the weights, they are right only for the saved model, with its "
            "parameters in the saved order."
            for name, state in registered.items()
            if any(0 in held for _, held in held_in(state))
        ]
        warn(*positional)  # first, in case warnings are errors
        with whole_load():
            report = load(
                source.url,
                named.optimizers,
                model,
                extras=_joined(objects | (self._registered() if ours else {}), extras),
                weights=weights,
                migrate=migrate,
                hyperparameters=hyperparameters,
                low_memory=low_memory,
                storage_options=storage_options,
            )
            self.step, config.iteration = report.extras.pop(_STEP, self.step), iteration
            if extras is not None:
                extras.update({key: report.extras[key] for key in extras if key in report.extras})
            report.warnings += positional
            if not ours:
                self._load_the_rest(source, registered, report)
            for hook in self._load_model_state_pre_hook.values():
                hook(self._hooked(), source.url)
        return report

    # What there is to save

    def _refuse_other_modes(self) -> None:
        use_fsdp2 = "give Accelerate an FSDP plug-in or config with fsdp_version=2"
        sharded.refuse_other_modes(self, use_fsdp2, "a plain Accelerator")

    def _whole_model(self) -> nn.Module:
        self._refuse_other_modes()
        if not self._models or not self._optimizers:
            raise InvalidArgumentError("Pass the model and the optimizer to prepare() first.")
        models = multi_optimizer.numbered("model", self._models)
        return self._models[0] if len(models) == 1 else nn.ModuleDict(models)

    def _hooked(self) -> list[nn.Module]:
        """The models whose weights a hook may handle. Accelerate leaves out sharded ones."""
        return [] if sharded.is_fsdp2(self) else list(self._models)

    def _own_schedulers(self) -> list[Any]:
        return [getattr(each, "scheduler", each) for each in self._schedulers]

    def _stateful(self, *, loaders: bool = True) -> dict[str, Any]:
        stateful = [d for d in self._dataloaders if getattr(d, "use_stateful_dataloader", False)]
        scaler = {} if self.scaler is None else {"scaler": self.scaler}
        return scaler | multi_optimizer.numbered("dataloader", stateful if loaders else [])

    def _registered(self) -> dict[str, Any]:
        return {f"custom_checkpoint_{i}": each for i, each in enumerate(self._custom_objects)}

    # A plain Accelerator's checkpoint

    def _read_registered(self, source: TrainerFolder) -> dict[str, Any]:
        paths = {name: os.path.join(source.store.url, f"{name}.pkl") for name in self._registered()}
        if missing := [path for path in paths.values() if not os.path.isfile(path)]:
            raise CheckpointNotFoundError(
                f"An object is registered for checkpointing, but {missing[0]} is not a local file. "
                "Nothing was changed. Register the objects that were saved, and only those."
            )
        return {name: torch.load(path, "cpu", weights_only=True) for name, path in paths.items()}

    def _load_the_rest(
        self, source: TrainerFolder, registered: dict[str, Any], report: Report
    ) -> None:
        """The files that the importer leaves behind."""
        for name, each in self._registered().items():
            each.load_state_dict(registered[name])
        if not source.store.remote and source.has(f"random_states_{self.process_index}.pkl"):
            path, rank = source.store.url, self.process_index
            rest = load_accelerator_state(path, [], [], [], self._dataloaders, rank)
            self.step = rest.get("step", self.step)
            report.notes = [note for note in report.notes if not note.startswith("Left behind")]

    # Automatic names

    def _run(self, storage_options: StorageOptions) -> TrainerFolder:
        return TrainerFolder(os.fspath(self.project_dir), storage_options).child("checkpoints")

    def _numbered(self, storage_options: StorageOptions) -> list[tuple[int, TrainerFolder]]:
        """The finished checkpoints, newest first."""
        run = self._run(storage_options)
        found = {n: run.child(name) for n, name in run.numbered() if name.startswith("checkpoint_")}
        newest_first = reversed(found.items())
        return [(n, f) for n, f in newest_first if f.saved or f.has("random_states_0.pkl")]

    def _rotate(self, newest: int, storage_options: StorageOptions) -> None:
        older = [folder for n, folder in self._numbered(storage_options) if n < newest]
        for folder in older[self.project_configuration.total_limit - 1 :]:
            folders.remove(folder.store)

    def _newest(self, storage_options: StorageOptions) -> tuple[int, str]:
        for number, folder in self._numbered(storage_options):
            return number, folder.url
        url = self._run(storage_options).store.url
        raise CheckpointNotFoundError(f"There is no finished checkpoint in {url}.")


def _required(location: Location | None) -> Location:
    if location is None:
        raise InvalidArgumentError("Give a location, or turn on automatic_checkpoint_naming.")
    return location


def _joined(own: dict[str, Any], extras: dict[str, Any] | None) -> dict[str, Any]:
    if taken := own.keys() & (extras or {}).keys():
        raise InvalidArgumentError(
            f"The Accelerator saves an extra called {min(taken)!r} itself. Choose another name."
        )
    return own | (extras or {})
