"""`ResilientTrainer`, and the mixin that makes the same of any subclass of `Trainer`.

The Trainer still writes the model's own files. All that a resume needs, its state and the random
generators too, is in one checkpoint of ours, whose manifest is committed before any rotation.
"""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ..algos.base import ResilientOptimizer
from ..checkpoint.loading import load
from ..checkpoint.saving import save
from ..live.extras import Generators
from ..migration.groups import Policy
from ..migration.report import Report
from ..migration.weights import WeightPolicy
from ..schema.errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    ResilientOptimWarning,
    StorageError,
)
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.store import Location, StorageOptions
from . import folders, trainer_resume
from .adapters import weights_to_save
from .decay import with_decay_groups
from .folders import TrainerFolder

_Base = Trainer if TYPE_CHECKING else object


class ResilientTrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """Put it first: `class Mine(ResilientTrainerMixin, SFTTrainer)`. It adds these arguments.

    Args:
        optimizer: an optimizer's class, or a `functools.partial` of one with options. Without it
            the Trainer chooses as always, and only the checkpoints are ours.
        migrate, weights, hyperparameters: as in `resilient_optim.load`, for a resume.
        checkpoint_url: keep the checkpoints there. `output_dir` then gets only the model's files.
        storage_options: passed to fsspec.
    """

    optimizer_cls_and_kwargs: Any
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        optimizer: Callable[..., Optimizer] | None = None,
        migrate: Migrate = False,
        weights: WeightPolicy = True,
        hyperparameters: Policy = "saved",
        checkpoint_url: Location | None = None,
        storage_options: StorageOptions = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.resume_report: Report | None = None
        """What the last resume did with each parameter."""
        self._load_options: dict[str, Any] = {
            "migrate": as_policy(migrate),
            "weights": weights,
            "hyperparameters": hyperparameters,
        }
        self._storage_options = storage_options
        self._remote = (
            TrainerFolder(os.fspath(checkpoint_url), storage_options) if checkpoint_url else None
        )
        self._resuming: TrainerFolder | None = None
        self._restore_generators: Callable[[], None] | None = None
        if optimizer is not None:
            self._choose_optimizer(optimizer)
        self._refuse_unsupported()

    def _choose_optimizer(self, optimizer: Any) -> None:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            raise InvalidArgumentError(
                "Pass only one of optimizer, optimizers and optimizer_cls_and_kwargs."
            )
        is_partial = isinstance(optimizer, partial) and not optimizer.args
        kind, options = (optimizer.func, optimizer.keywords) if is_partial else (optimizer, {})
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise InvalidArgumentError(
                "optimizer must be a class, such as Adam8bit, or a functools.partial of one with "
                "keyword arguments. Pass one that is already built as optimizers=(optimizer, None)."
            )
        rate = {} if issubclass(kind, ResilientOptimizer) else {"lr": self.args.learning_rate}
        self.optimizer_cls_and_kwargs = kind, rate | options

    def _refuse_unsupported(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.is_fsdp_xla_enabled:
            raise InvalidArgumentError(
                "The Trainer's DeepSpeed and FSDP modes save through code of their own, and are "
                "not supported. Use DDP, or the stock Trainer."
            )
        if self._remote is None:
            return
        if self.args.save_only_model:
            raise InvalidArgumentError(
                "save_only_model=True makes no checkpoint to keep at checkpoint_url. Drop one."
            )
        if self._remote.store.url == TrainerFolder(self.args.output_dir).store.url:
            self._remote = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        kind, options = self.optimizer_cls_and_kwargs or (None, {})
        if (
            self.optimizer is None
            and isinstance(kind, type)
            and issubclass(kind, ResilientOptimizer)
        ):
            decayed = self.get_decay_parameter_names(self.model)
            self.optimizer = with_decay_groups(kind, options, self.model, self.args, decayed)
        return super().create_optimizer(*args, **kwargs)

    # Saving

    def _extras(self) -> dict[str, Any]:
        scaler = getattr(self.accelerator, "scaler", None)
        return {"scheduler": self.lr_scheduler} | ({} if scaler is None else {"scaler": scaler})

    def _state_text(self) -> str:
        """What the Trainer is about to write into `trainer_state.json`."""
        callbacks = [*self.callback_handler.callbacks, self.control]
        exportable = [each for each in callbacks if isinstance(each, ExportableState)]
        state = dataclasses.replace(self.state, stateful_callbacks=exportable)
        return json.dumps(dataclasses.asdict(state))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        step, local = self.state.global_step, TrainerFolder(output_dir)
        remote = self._remote and self._run_of(output_dir)
        target = remote.checkpoint(step) if remote else local
        if remote and self.is_world_process_zero():
            folders.copy_model_files(local.store, target.store)
        self.accelerator.wait_for_everyone()  # the adapter's file tells every rank what to save
        save(
            target.url,
            self.optimizer,
            self.model,
            step=step,
            extras=self._extras() | {trainer_resume.STATE_EXTRA: self._state_text()},
            weights=weights_to_save(self.optimizer, self.model, output_dir),
            overwrite=True,
            storage_options=target.options,
        )
        if self.args.should_save:
            for name in trainer_resume.STOCK_FILES:  # of an earlier run that had this step
                local.store.remove(name)
        if remote and self.is_world_process_zero():
            self._rotate(remote, step)

    def _run_of(self, output_dir: str) -> TrainerFolder:
        """The remote counterpart of a checkpoint's parent. Each trial of a search has its own."""
        assert self._remote is not None
        trial = os.path.relpath(os.path.dirname(output_dir), self.args.output_dir)
        return self._remote if trial == os.curdir else self._remote.child(trial)

    def _rotate(self, run: TrainerFolder, step: int) -> None:
        try:
            protected = {step, self.state.best_global_step or step}
            folders.rotate(run, self.args.save_total_limit, protected)
        except StorageError as error:
            text = f"Step {step} was saved, but removing older checkpoints failed. {error}"
            warnings.warn(text, ResilientOptimWarning, stacklevel=2)

    def _save_scaler(self, output_dir: str) -> None:
        """Nothing to do: our checkpoint holds the scaler."""

    def _save_rng_state(self, output_dir: str) -> None:
        """Nothing to do: our checkpoint holds the generators."""

    # Resuming

    def last_checkpoint(self) -> str | None:
        """The newest finished checkpoint, or None on a new run. Pass either to `train`."""
        found = folders.newest(folders.merged(TrainerFolder(self.args.output_dir), self._remote))
        return found.url if found else None

    def train(
        self, resume_from_checkpoint: Location | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As the Trainer's. What to resume may also be a URL, or a folder of checkpoints."""
        self.resume_report = None
        if not resume_from_checkpoint:
            return super().train(None, *args, **kwargs)
        given = resume_from_checkpoint
        location = self.last_checkpoint() if given is True else given
        if location is None:
            places = [self.args.output_dir, *([self._remote.store.url] if self._remote else [])]
            raise CheckpointNotFoundError(
                f"There is no finished checkpoint in {' or '.join(places)}. To resume only if "
                "there is one, call train(trainer.last_checkpoint())."
            )
        source = trainer_resume.find(TrainerFolder(os.fspath(location), self._storage_options))
        # The Trainer opens its small files by path, and the checkpoint may be remote or read-only.
        with tempfile.TemporaryDirectory() as stand_in:
            state = trainer_resume.stage(source, TrainerFolder(stand_in))
            self._find_best(state, source)
            with open(os.path.join(stand_in, folders.TRAINER_STATE), "w") as file:
                json.dump(state, file)
            self._resuming = source
            try:
                return super().train(stand_in, *args, **kwargs)
            finally:
                self._resuming = self._restore_generators = None

    def _find_best(self, state: dict[str, Any], source: TrainerFolder) -> None:
        """Make `best_model_checkpoint` a local folder: the saved path may be of another host."""
        step, recorded = state.get("best_global_step"), state.get("best_model_checkpoint")
        if not step or os.path.isdir(recorded or ""):
            return
        local = TrainerFolder(self.args.output_dir).checkpoint(step)
        if self.args.load_best_model_at_end and self.args.should_save:
            with suppress(FileNotFoundError):
                trainer_resume.fetch_model(source.store.parent().child(local.store.name), local)
        self.accelerator.wait_for_everyone()
        if os.path.isdir(local.url):
            state["best_model_checkpoint"] = local.url

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        """A resume loads the weights together with their state, so that both follow an edit."""
        if self._resuming is None:
            super()._load_from_checkpoint(checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (source := self._resuming) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        report = self.resume_report = load(
            source.url,
            self.optimizer,
            self.model,
            extras=self._extras(),
            storage_options=source.options,
            **self._load_options,
        )
        if source.saved:
            # The Trainer wants them later, once it has skipped the batches that it has seen.
            # Offloaded parameters are on the CPU, while dropout draws on `args.device`.
            generators = Generators(
                [self.args.device, *(p.device for p in self.model.parameters())]
            )
            self._restore_generators = partial(generators.load_state_dict, generators.state_dict())
        self._forget_best_if_edited(report)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            moved = folders.set_aside(
                TrainerFolder(self.args.output_dir), after=self.state.global_step
            )
            report.notes += [f"A checkpoint that cannot be resumed is now {at}." for at in moved]
        if self.is_world_process_zero() and set(report.counts()) - {"kept"}:
            print(report)

    def _forget_best_if_edited(self, report: Report) -> None:
        entries = (report.weights or report.entries).values()
        edited = any(entry.action not in ("kept", "converted", "parked") for entry in entries)
        if edited and self.state.best_global_step:
            warnings.warn(
                f"The model was edited, so the best checkpoint so far, of step "
                f"{self.state.best_global_step}, no longer fits it. The search for the best "
                "starts again, and save_total_limit no longer spares that one.",
                ResilientOptimWarning,
                stacklevel=2,
            )
            self.state.best_metric = self.state.best_global_step = None
            self.state.best_model_checkpoint = None

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._restore_generators is None:
            super()._load_rng_state(checkpoint)
        else:
            self._restore_generators()


class ResilientTrainer(ResilientTrainerMixin, Trainer):
    """`transformers.Trainer`, with the arguments of `ResilientTrainerMixin`."""
