"""What the campaigns share: a small deterministic run, and the places to keep it."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

import resilient_optim as ro
from resilient_optim.serialization.format.filenames import SHARED
from resilient_optim.serialization.runs.listing import list_run
from resilient_optim.serialization.store import open_store


class Place(NamedTuple):
    url: str
    options: dict[str, Any] | None = None

    def below(self, name: str) -> Place:
        return Place(f"{self.url}/{name}", self.options)


class Subject:
    """Its every bit follows from the step. It has 8-bit state, a frozen layer and a scheduler."""

    def __init__(self, width: int = 32) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(width, width).requires_grad_(False),
            nn.Linear(width, width),
            nn.BatchNorm1d(width),
        )
        self.optimizer = ro.Adam8bit(self.model, lr=1e-2, backend="torch")
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)
        self.extras = {"scheduler": self.scheduler}
        self.width, self.step = width, 0

    def train(self) -> int:
        inputs = torch.randn(8, self.width, generator=torch.Generator().manual_seed(self.step))
        self.optimizer.zero_grad()
        (self.model(inputs) - inputs.roll(1, 1)).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        self.step += 1
        return self.step

    def manager(self, place: Place, **options: Any) -> ro.CheckpointManager:
        return ro.CheckpointManager(
            place.url,
            self.optimizer,
            self.model,
            extras=self.extras,
            storage_options=place.options,
            **options,
        )

    def resume(self, manager: ro.CheckpointManager, step: int | None = None) -> ro.Report:
        report = manager.resume(step)
        self.step = report.step
        return report

    def digest(self) -> str:
        """Of the live objects' raw bits, by way of none of the code under test."""
        tensors = list(self.model.state_dict().values())
        for param in self.model.parameters():
            tensors += [value for _, value in sorted(self.optimizer.state.get(param, {}).items())]
        rate = self.optimizer.param_groups[0]["lr"]
        digest = xxhash.xxh3_128(repr((rate, self.scheduler.last_epoch)).encode())
        for tensor in tensors:
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()


class Reference:
    """The digest at each step of a run that is never saved or interrupted."""

    def __init__(self, width: int = 32) -> None:
        self._subject = Subject(width)
        self._digests = [self._subject.digest()]

    def __getitem__(self, step: int) -> str:
        while len(self._digests) <= step:
            self._subject.train()
            self._digests.append(self._subject.digest())
        return self._digests[step]


class Violation(Exception):
    """A promise was broken."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Violation(message)


def unlisted_files(place: Place) -> list[str]:
    """The files of a run that belong to none of its checkpoints."""
    listed = set()
    for saved in list_run(*place):
        listed |= {f"{saved.store.name}/{name}" for name in [*saved.files, "manifest.json"]}
        listed |= {f"{SHARED}/{name}" for name in saved.shared}
    run = open_store(*place)
    paths = (f"{d.name}/{f.name}" for d in run.entries() for f in run.child(d.name).entries())
    return [path for path in paths if path not in listed]


@contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ro.ResilientOptimWarning)
        yield


@contextmanager
def opened(kind: str) -> Iterator[Place]:
    torch.set_num_threads(1)
    if kind == "disk":
        with tempfile.TemporaryDirectory(prefix="roptim-campaign-") as directory:
            yield Place(directory)
        return
    from tests.s3_servers import run_minio, run_moto

    with {"moto": run_moto, "minio": run_minio}[kind]() as server:
        yield Place(server.new_bucket(), server.storage_options)


def arguments(
    description: str | None, count: int | None, modes: Sequence[str] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--store", choices=("disk", "moto", "minio"), default="disk")
    if count:
        parser.add_argument("--count", type=int, default=count)
        parser.add_argument("--seed", type=int, default=0)
    if modes:
        parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    return parser.parse_args()


def show(tally: Mapping[str, int]) -> None:
    for what, count in Counter(tally).most_common():
        print(f"{count:>8,}  {what}")
