"""`ResilientTrainer`, and the mixin that makes the same of any subclass of `Trainer`.

The Trainer still writes the model's own files. All that a resume needs, its state and the random
generators too, is in one checkpoint of ours, whose manifest is committed before any rotation.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ..algos.base import ResilientOptimizer
from ..checkpoint.loading import load
from ..checkpoint.ranks.coordinator import TIMEOUT
from ..live.extras import Generators
from ..live.training_state import TrainingState
from ..migration.groups import Policy
from ..migration.report import Report
from ..migration.weights import WeightPolicy
from ..schema.errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    StorageError,
    warn,
)
from ..serialization.opening import open_snapshot
from ..serialization.rules_file import Migrate, as_policy
from ..serialization.runs.trainer_folders import TRAINER_STATE
from ..serialization.store import Location, StorageOptions
from . import folders, model_configs, sharded, trainer_resume
from .adapters import weights_to_save
from .choosing import OptimizerChoice, chosen
from .decay import with_decay_groups
from .folders import TrainerFolder
from .gradients import GradientsMixin
from .saver import Saver


class ResilientTrainerMixin(GradientsMixin):
    """Put it first: `class Mine(ResilientTrainerMixin, SFTTrainer)`. It adds these arguments.

    Args:
        optimizer: an optimizer's class, a `functools.partial` of one with options, its name, or a
            dict of its `name` and options. Without it the Trainer chooses as always, and only the
            checkpoints are ours.
        migrate, weights, hyperparameters, low_memory: as in `resilient_optim.load`, for a resume.
        checkpoint_url: keep the checkpoints there. `output_dir` then gets only the model's files.
        storage_options: passed to fsspec.
        background: copy each checkpoint to host memory, and write it while training goes on.
        model_files: False stores the weights once, in our files, without `model.safetensors`.
    """

    optimizer_cls_and_kwargs: Any
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        optimizer: OptimizerChoice | None = None,
        migrate: Migrate = False,
        weights: WeightPolicy = True,
        hyperparameters: Policy = "saved",
        low_memory: bool | None = None,
        checkpoint_url: Location | None = None,
        storage_options: StorageOptions = None,
        background: bool = False,
        model_files: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._saver, self._in_background, self._model_files = Saver(), background, model_files
        self._checkpointing = False
        self.resume_report: Report | None = None
        """What the last resume did with each parameter."""
        self._load_options: dict[str, Any] = {
            "migrate": as_policy(migrate),
            "weights": weights,
            "hyperparameters": hyperparameters,
            "low_memory": low_memory,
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

    def _choose_optimizer(self, optimizer: OptimizerChoice) -> None:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            raise InvalidArgumentError(
                "Pass only one of optimizer, optimizers and optimizer_cls_and_kwargs."
            )
        kind, options = chosen(optimizer, self.args.optim_args)
        rate = {} if issubclass(kind, ResilientOptimizer) else {"lr": self.args.learning_rate}
        self.optimizer_cls_and_kwargs = kind, rate | options

    def _refuse_unsupported(self) -> None:
        use_fsdp2 = "pass fsdp=True and fsdp_config={'version': 2} as training arguments"
        if self.is_fsdp_xla_enabled:
            raise sharded.unsupported("XLA's FSDP", use_fsdp2, "the stock Trainer")
        sharded.refuse_other_modes(self.accelerator, use_fsdp2, "the stock Trainer")
        if self.args.fsdp and not sharded.is_fsdp2(self.accelerator):
            warn(
                f"FSDP was asked for, but Accelerate does not turn it on for {self.args.device}. "
                "Every rank will hold the whole model."
            )
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        if pushes and (self._in_background or not self._model_files):
            raise InvalidArgumentError(
                "With background=True or model_files=False a checkpoint has nothing whole to push "
                "when the Trainer pushes it. Set hub_strategy='end'."
            )
        if self.args.save_only_model and not self._model_files:
            raise InvalidArgumentError(
                "save_only_model=True with model_files=False would save no weights. Drop one."
            )
        if self._remote is None:
            return
        if self.args.save_only_model:
            raise InvalidArgumentError(
                "save_only_model=True makes no checkpoint to keep at checkpoint_url. Drop one."
            )
        if self._remote.store.url == TrainerFolder(self.args.output_dir).store.url:
            self._remote = None

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.fsdp:
            sharded.require_fsdp2()
        super().create_accelerator_and_postprocess()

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

    def _has_model_files(self) -> bool:
        """Whether a checkpoint gets the weights of `save_pretrained`, beside ours."""
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        return self._model_files and (not plugin or "FULL" in str(plugin.state_dict_type))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's. Only a checkpoint may go without the weights of `save_pretrained`."""
        if not self._checkpointing or self._has_model_files():
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save and output_dir:
            model_configs.save(self, output_dir)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._saver.wait()
        limit, self._checkpointing = self.args.save_total_limit, True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self.args.save_total_limit, self._checkpointing = limit, False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        step, local = self.state.global_step, TrainerFolder(output_dir)
        remote = self._remote and self._run_of(output_dir)
        target = remote.checkpoint(step) if remote else local
        background = self._in_background and self._checkpointing
        if background and self.args.should_save:
            Path(output_dir, folders.UNFINISHED).touch()
        self.accelerator.wait_for_everyone()  # the adapter's file tells every rank what to save
        keys = () if self._has_model_files() else model_configs.adapter_keys(self)
        state = {trainer_resume.STATE_EXTRA: self._state_text()}
        self._saver.save(
            target,
            self.optimizer,
            self.model,
            step=step,
            extras=self._extras() | (state if self.is_world_process_zero() else {}),
            weights=weights_to_save(self.optimizer, self.model, output_dir, keys),
            background=background,
            begin=lambda: folders.copy_model_files(local.store, target.store) if remote else None,
            timeout=max(TIMEOUT, self.args.ddp_timeout),
        )
        rotate = partial(_rotate, step, self.args.save_total_limit, self.state.best_global_step)

        def tidy() -> None:
            for name in (*trainer_resume.STOCK_FILES, folders.UNFINISHED):
                local.store.remove(name)  # the first are of an earlier run that had this step
            if background:
                rotate(local.parent(), local=True)
            if remote and self.is_world_process_zero():
                rotate(remote, local=False)

        if self.args.should_save:
            self._saver.then(tidy)
        if background:  # or the Trainer would delete the older checkpoints before this one stands
            self.args.save_total_limit = None

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.control.should_training_stop:
            self._saver.wait()

    def wait_for_save(self) -> None:
        """Block until the save in the background is committed, or raise its error."""
        self._saver.wait()

    def _run_of(self, output_dir: str) -> TrainerFolder:
        """The remote counterpart of a checkpoint's parent. Each trial of a search has its own."""
        assert self._remote is not None
        trial = os.path.relpath(os.path.dirname(output_dir), self.args.output_dir)
        return self._remote if trial == os.curdir else self._remote.child(trial)

    def _save_scaler(self, output_dir: str) -> None:
        """Nothing to do: our checkpoint holds the scaler."""

    def _save_rng_state(self, output_dir: str) -> None:
        """Nothing to do: our checkpoint holds the generators."""

    # Resuming

    def last_checkpoint(self) -> str | None:
        """The newest finished checkpoint, or None on a new run. Pass either to `train`."""
        self._saver.wait()
        found = folders.newest(folders.merged(TrainerFolder(self.args.output_dir), self._remote))
        return found.url if found else None

    def train(
        self, resume_from_checkpoint: Location | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As the Trainer's. What to resume may also be a URL, or a folder of checkpoints."""
        self.resume_report = None
        try:
            if resume_from_checkpoint:
                return self._resume(resume_from_checkpoint, *args, **kwargs)
            return super().train(None, *args, **kwargs)
        finally:
            self._saver.release()

    def _resume(self, given: Location | Literal[True], *args: Any, **kwargs: Any) -> Any:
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
            with open(os.path.join(stand_in, TRAINER_STATE), "w") as file:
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

    def _load_best_model(self) -> None:
        """Shards, and weights that were stored once, come from our files."""
        best = TrainerFolder(self.state.best_model_checkpoint)
        if not sharded.is_sharded(self.model) and model_configs.has_weights(best.url):
            super()._load_best_model()
            return
        is_own = Path(best.url).resolve().is_relative_to(Path(self.args.output_dir).resolve())
        runs = [self._run_of(best.url) if self._remote and is_own else None]
        runs.append(self._resuming and self._resuming.parent())
        places = [best, *(run.child(best.store.name) for run in runs if run)]
        found = next((place for place in places if place.saved), best)
        live = TrainingState(self.optimizer, self.model).target().snapshot
        saved = open_snapshot(found.url, found.options, model=self.model, live=live)
        sharded.load_weights(saved, self.model)
        self.accelerator.wait_for_everyone()  # the Trainer may now delete checkpoints

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        """A resume loads the weights together with their state, so that both follow an edit."""
        if self._resuming is None:
            super()._load_from_checkpoint(checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (source := self._resuming) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        extras = self._extras()
        unsaved = None if trainer_resume.has_scheduler(source) else extras.pop("scheduler")
        report = self.resume_report = load(
            source.url,
            self.optimizer,
            self.model,
            extras=extras,
            storage_options=source.options,
            **self._load_options,
        )
        if unsaved is not None:
            self._catch_up(unsaved, report)
        if source.saved:
            # The Trainer wants them later, once it has skipped the batches that it has seen.
            # Offloaded parameters are on the CPU, while dropout draws on `args.device`.
            generators = Generators(
                [self.args.device, *(p.device for p in self.model.parameters())]
            )
            self._restore_generators = partial(generators.load_state_dict, generators.state_dict())
        else:  # the Trainer loads its own files of the generators
            report.notes = [note for note in report.notes if not note.startswith("Left behind")]
        self._forget_best_if_edited(report)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            moved = folders.set_aside(
                TrainerFolder(self.args.output_dir), after=self.state.global_step
            )
            report.notes += [f"A checkpoint that cannot be resumed is now {at}." for at in moved]
        if self.is_world_process_zero() and set(report.counts()) - {"kept"}:
            print(report)

    def _catch_up(self, scheduler: Any, report: Report) -> None:
        """Bring a new scheduler to the resumed step."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")
            by_metric = "metrics" in inspect.signature(scheduler.step).parameters
            for _ in range(0 if by_metric else self.state.global_step):
                scheduler.step()
        text = (
            "The saved schedule is DeepSpeed's own. That of the training arguments takes over at "
            f"step {self.state.global_step}, with lr={self.optimizer.param_groups[0]['lr']:g}."
        )
        report.warnings.append(text)
        warn(text)

    def _forget_best_if_edited(self, report: Report) -> None:
        entries = (report.weights or report.entries).values()
        edited = any(entry.action not in ("kept", "converted", "parked") for entry in entries)
        if edited and self.state.best_global_step:
            warn(
                f"The model was edited, so the best checkpoint so far, of step "
                f"{self.state.best_global_step}, no longer fits it. The search for the best "
                "starts again, and save_total_limit no longer spares that one."
            )
            self.state.best_metric = self.state.best_global_step = None
            self.state.best_model_checkpoint = None

    def _run_epoch(self, *args: Any, epoch: int, train_dataloader: Any, **kwargs: Any) -> Any:
        """Once batches are skipped, an older Accelerate no longer tells the sampler the epoch."""
        if hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        return super()._run_epoch(*args, epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._restore_generators is None:
            super()._load_rng_state(checkpoint)
        else:
            self._restore_generators()


def _rotate(
    step: int, limit: int | None, best: int | None, run: TrainerFolder, *, local: bool
) -> None:
    try:
        folders.rotate(run, limit, {step, best or step}, local=local)
    except StorageError as error:
        warn(f"Step {step} was saved, but removing older checkpoints failed. {error}")


class ResilientTrainer(ResilientTrainerMixin, Trainer):
    """`transformers.Trainer`, with the arguments of `ResilientTrainerMixin`."""
