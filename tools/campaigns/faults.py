"""Fail each storage call of a job in turn. Nothing committed may be lost, and the next save works.

python -m tools.campaigns.faults
python -m tools.campaigns.faults --store minio
"""

from __future__ import annotations

import errno
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import resilient_optim as ro
from resilient_optim.serialization.store import local, open_store, syscalls

from .subject import Place, Reference, Subject, arguments, opened, quietly, require, show

STORE_CALLS = (
    *("entries", "size", "read", "read_into", "write", "commit", "remove", "remove_if_empty"),
    *("pending_uploads", "abort_upload"),
)
SYSTEM_CALLS = ("open", "write", "fsync", "link", "replace", "unlink", "mkdir", "rmdir", "scandir")
MODES = {
    "refused": "a store call fails",
    "lost reply": "a store call takes effect, and then fails",
    "outage": "a store call fails, and so do all after it",
    "full disk": "a system call fails with ENOSPC",
}


class Fault:
    def __init__(self, mode: str, at: int) -> None:
        self.mode, self.at, self.calls = mode, at, itertools.count()
        self.struck = False

    def wrap(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def faulty(*args: Any, **kwargs: Any) -> Any:
            if next(self.calls) != self.at and not (self.struck and self.mode == "outage"):
                return call(*args, **kwargs)
            self.struck = True
            if self.mode == "full disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if self.mode == "lost reply":
                call(*args, **kwargs)
            raise ro.StorageError("An injected failure.")

        return faulty

    @contextmanager
    def injected(self, place: Place) -> Iterator[None]:
        with ExitStack() as stack:
            if self.mode == "full disk":
                calls = {name: self.wrap(getattr(os, name)) for name in SYSTEM_CALLS}
                system = type("System", (), vars(os) | calls)
                for module in (local, syscalls):
                    stack.enter_context(mock.patch.object(module, "os", system))
            else:
                kind = type(open_store(*place))
                for name in STORE_CALLS:
                    stack.enter_context(
                        mock.patch.object(kind, name, self.wrap(getattr(kind, name)))
                    )
            yield


def trial(place: Place, fault: Fault, reference: Reference) -> bool:
    """Roll back, replace an abandoned step, and prune. Returns whether an error came out."""
    subject = Subject()
    with subject.manager(place) as run:
        for _ in range(2):
            run.save(subject.train(), blocking=True)
    subject, allowed, failed = Subject(), {2}, False
    run = subject.manager(place, keep_last=2, keep_optimizer_last=1)
    untouched = subject.digest()
    try:
        with fault.injected(place):
            subject.resume(run, 1)
            for blocking in (True, False):
                allowed.add(subject.train())
                run.save(subject.step, blocking=blocking)
                run.wait()
                allowed = {subject.step}
    except ro.StorageError:
        failed = True
    retry = failed and subject.step > 0
    if subject.step == 0:
        require(subject.digest() == untouched, "a failed resume changed the run")
        subject.resume(run)
    _check(place, allowed, reference)
    run.save(subject.step if retry else subject.train())
    run.close()
    _check(place, {subject.step}, reference)
    return failed


def _check(place: Place, allowed: set[int], reference: Reference) -> None:
    subject = Subject()
    step = subject.resume(subject.manager(place)).step
    require(step in allowed, f"resumed step {step}, not one of {allowed}")
    require(subject.digest() == reference[step], "resumed other bits than were saved")
    require(ro.verify(place.url, storage_options=place.options)["ok"], "the run is damaged")


def campaign(place: Place, mode: str, stride: int = 1, first: int = 0) -> Counter[str]:
    reference, tally = Reference(), Counter[str]()
    with quietly(), mock.patch.object(logging.getLogger("resilient_optim"), "disabled", True):
        for at in itertools.count(first, stride):
            fault = Fault(mode, at)
            try:
                failed = trial(place.below(f"{mode}-{at}"), fault, reference)
            except Exception as error:
                raise RuntimeError(f"with the fault {mode!r} at call {at}") from error
            if not fault.struck:
                break
            tally[f"{MODES[mode]}: {'an error' if failed else 'the job went on'}"] += 1
    return tally


if __name__ == "__main__":
    options = arguments(__doc__, None, list(MODES))
    with opened(options.store) as where:
        for name in options.modes:
            if options.store == "disk" or name != "full disk":
                show(campaign(where, name))
