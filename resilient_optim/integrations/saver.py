"""A trainer's saves, at once or in the background, and what must wait for their commit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..checkpoint.background import Background
from ..checkpoint.ranks.coordinator import TIMEOUT, ProcessGroup, find_peers
from ..checkpoint.saving import capture, start_save
from ..checkpoint.staging import Staging
from ..live.model import Model
from ..live.training_state import Optimizers, TrainingState
from ..schema.errors import warn
from .folders import TrainerFolder


class Saver:
    """Runs one save at a time. A copy or a pickle of it, as a launcher makes, starts idle."""

    def __init__(self) -> None:
        self._staging, self._background = Staging(), Background()
        self._running = ""
        """The title of the save that has not been waited for."""

    def __reduce__(self) -> tuple[type[Saver], tuple[()]]:
        return Saver, ()

    def save(
        self,
        target: TrainerFolder,
        optimizer: Optimizers,
        model: Model,
        *,
        step: int | None,
        extras: Mapping[str, Any],
        weights: bool | Collection[str],
        background: bool,
        overwrite: bool = True,
        begin: Callable[[], None] = lambda: None,
        process_group: ProcessGroup = None,
        timeout: float = TIMEOUT,
    ) -> None:
        """As `resilient_optim.save`. The first rank calls `begin` just before the writing."""
        self.wait()
        job = start_save(
            target.store,
            lambda: capture(TrainingState(optimizer, model, extras), step, weights),
            find_peers(process_group, timeout),
            overwrite=overwrite,
            staging=self._staging if background else None,
            begin=begin,
        )
        if background:
            self._running = f"Saving to {target.store.url}"
            self._background.start(self._running, job)
        else:
            warn(*job())

    def then(self, action: Callable[[], object]) -> None:
        """Do this once the last save is committed, and never if that fails."""
        if not self._running:
            action()
            return
        earlier, self._background = self._background, Background()

        def job() -> list[str]:
            remarks = earlier.collect()
            action()
            return remarks

        self._background.start(self._running, job)

    def wait(self) -> None:
        """Block until the save in progress is committed, or raise its error."""
        try:
            remarks = self._background.collect()
        except Exception:
            self._running = ""
            raise
        self._running = ""
        warn(*remarks)

    def release(self) -> None:
        """Wait, and give back the memory of the copy."""
        try:
            self.wait()
        finally:
            self._staging.release()
