"""What a sharded checkpoint costs each rank, and how its manifest fares with 1,024 of them.

python -m tools.benchmarks.ranks bytes       # real FSDP2 and DDP jobs of 1, 2 and 4 gloo ranks
python -m tools.benchmarks.ranks manifest    # a simulated job
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import resilient_optim as ro
from resilient_optim.checkpoint.ranks.write_plan import plan_writes
from resilient_optim.demo.language_model import LanguageModel
from resilient_optim.live.per_rank import RANKS, as_saved_by
from resilient_optim.live.training_state import TrainingState
from resilient_optim.migration.matching.fingerprint import fingerprint
from resilient_optim.migration.plan import Plan, make_plan
from resilient_optim.schema.snapshot import Snapshot
from resilient_optim.serialization.format.document import flatten
from resilient_optim.serialization.format.index import Index
from resilient_optim.serialization.format.manifest import MANIFEST, seal
from resilient_optim.serialization.opening import open_snapshot
from resilient_optim.serialization.store import open_store
from resilient_optim.serialization.writing.rank_index import joined, publish
from resilient_optim.serialization.writing.writer import Draft
from resilient_optim.tensors.refs import MemoryRef
from resilient_optim.tensors.regions import Region
from tools.benchmarks.common import race

MB = 1e6
_TILES = "Rows and columns"
_SAVE = "0" * 26


def _proc(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def _cost(action: Callable[[], object], field: str) -> tuple[float, float]:
    """Megabytes through read or write calls, and the rise of the peak resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    moved, resident = _proc("io", field), _proc("status", "VmRSS")
    action()
    return (_proc("io", field) - moved) / MB, (_proc("status", "VmHWM") - resident) * 1024 / MB


def _rank(rank: int, size: int, how: str, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    torch.manual_seed(0)
    model: Any = LanguageModel(vocabulary=20_000, layers=4, width=512)
    if how == "FSDP2":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif how == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:  # every matrix is cut on both axes, as FSDP2 leaves a row-parallel layer
        mesh = init_device_mesh("cpu", (2, size // 2))
        model = nn.ParameterList(
            distribute_tensor(p.detach(), mesh, [Shard(0), Shard(p.ndim - 1)])
            for p in model.parameters()
        )
    optimizer = torch.optim.AdamW(model.parameters())
    if how == _TILES:
        for param in model:
            param.grad = param.detach().cos()
    else:
        model(torch.zeros(1, 9, dtype=torch.long)).backward()
    optimizer.step()
    with ro.CheckpointManager(f"{folder}/run", optimizer, model) as run:
        saving = _cost(lambda: (run.save(1), run.wait()), "wchar")  # type: ignore[func-returns-value]
    # A manager of its own, since a resume frees the copy that a background save has left.
    with ro.CheckpointManager(f"{folder}/run", optimizer, model) as run:
        loads = []
        for low_memory in (False, True):
            with torch.no_grad():  # a job that resumes has weights of its own
                for param in model.parameters():
                    param.add_(1)
            loads.append(_cost(partial(run.resume, low_memory=low_memory), "rchar"))
    worst = torch.tensor([*saving, *loads[0], loads[1][1]])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"| {how} | {size} | " + " | ".join(f"{x:.0f}" for x in worst) + " |", flush=True)
    dist.destroy_process_group()


def measure_bytes() -> None:
    # Memory that is freed goes back to the system, so that the next peak shows.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "65536"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "resilient_optim.checkpoint.manager"])
    print("MB on the busiest rank")
    print("| Job | Ranks | Written | Memory to save | Read | Memory to load | With `low_memory` |")
    for how in ("FSDP2", "DDP", _TILES):
        for size in (4,) if how == _TILES else (1, 2, 4):
            with tempfile.TemporaryDirectory() as folder:
                arguments = [(rank, size, how, folder) for rank in range(size)]
                ranks = [context.Process(target=_rank, args=each) for each in arguments]
                for process in ranks:
                    process.start()
                for process in ranks:
                    process.join()
                    if process.exitcode:
                        sys.exit("A rank failed.")


def outline(params: int, shape: tuple[int, int]) -> TrainingState:
    """A model and its AdamW, with shapes and no memory."""
    model = nn.ParameterList(torch.empty(shape, device="meta") for _ in range(params))
    return TrainingState(ro.AdamW(model, backend="torch"), model)


def _seen_by(rank: int, ranks: int, params: int, shape: tuple[int, int]) -> Snapshot:
    """What one rank of the job would capture. Its rows all hold its number."""
    chunk = shape[0] // ranks
    model = nn.ParameterList(torch.zeros(1, 1) for _ in range(params))
    optimizer = torch.optim.AdamW(model.parameters())
    model[0].grad = torch.zeros(1, 1)
    optimizer.step()
    snapshot = TrainingState(optimizer, model).capture()
    region = Region(range(rank * chunk, (rank + 1) * chunk), chunk, (tuple(range(ranks)),))
    parts: Any = {"": MemoryRef.part(torch.full((chunk, shape[1]), float(rank)), shape, region)}
    states = snapshot.optimizers["optimizer"].params
    slots = {
        name: replace(held, slot=replace(held.slot, shape=shape), parts=parts)
        if held.slot.shape
        else held
        for name, held in states["0"].slots.items()
    }
    for name, weight in snapshot.weights.items():
        states[name] = replace(states[name], shape=shape, slots=slots)
        mark = fingerprint(torch.tensor([-1.0, int(name)]))
        snapshot.weights[name] = replace(
            weight, shape=shape, parts=parts, fingerprint=mark, live=None
        )
    return as_saved_by(rank, snapshot, {"runtime/rng"})


def simulate(folder: Path, ranks: int, params: int, shape: tuple[int, int]) -> None:
    """The manifest of a whole job, with the files of its ranks 0 and 1 only.

    Those two run the real writer. The reports of the others are rank 1's, renumbered.
    """
    store = open_store(folder)
    reports: list[dict[str, Any]] = []
    for rank in (1, 0):
        peers: Any = SimpleNamespace(rank_info=SimpleNamespace(rank=rank, size=ranks))
        peers.members = range(ranks)
        share = plan_writes(flatten(_seen_by(rank, ranks, params, shape)), peers)
        draft = Draft(store, _SAVE, rank)
        index = draft.write(share.flat.sections, {}, Index())
        report = publish(draft, index, share.wholes, share.splits)
        reports.insert(0, report | {"runtime": share.flat.document["runtime"]})
    own = {key: record for key, record in reports[1]["tensors"].items() if "rank-1/" in key}
    text = json.dumps(reports[1] | {"tensors": own})
    for rank in range(2, ranks):
        renumbered = text.replace(f"{_SAVE}-1", f"{_SAVE}-{rank}")
        reports.append(json.loads(renumbered.replace("rank-1/", f"rank-{rank}/")))
    document: dict[str, Any] = share.flat.document
    document |= {"id": _SAVE, "created": 0.0, "metadata": {RANKS: ranks}}
    document["runtime"] = {k: v for report in reports for k, v in report["runtime"].items()}
    for param in document["optimizers"]["optimizer"]["params"].values():
        param["slots"]["step"]["parts"][""] = "0/step"  # the others' counters were not written
    store.commit(
        MANIFEST, seal(document | joined(reports, share.splits).to_json()), overwrite=False
    )


def plan_load(folder: Path, run: TrainingState) -> Plan:
    return make_plan(open_snapshot(folder), run.target(), migrate=True)


def measure_manifest(ranks: int = 1024, params: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, shape = Path(name), (4096, 1024)
        simulate(folder, ranks, params, shape)
        index = max(file.stat().st_size for file in folder.glob("index-*"))
        print(f"{ranks} ranks, {params} parameters of {shape}, AdamW")
        print(
            f"manifest {(folder / MANIFEST).stat().st_size / MB:.1f} MB, index {index / MB:.2f} MB"
        )
        same, grown = outline(params, shape), outline(params, (shape[0] + 8, shape[1]))

        def read_rows() -> None:
            for state in plan_load(folder, same).snapshot.optimizers["optimizer"].params.values():
                for slot in ("exp_avg", "exp_avg_sq"):
                    state.slots[slot].parts[""].read(range(2, 8))

        jobs: dict[str, Callable[[], object]] = {
            "json.loads of the manifest": lambda: json.loads((folder / MANIFEST).read_bytes()),
            "inspect": lambda: ro.inspect(folder),
            "plan a load": lambda: plan_load(folder, same),
            "plan a load, every parameter grown": lambda: plan_load(folder, grown),
            "plan, and read state from two ranks' files": read_rows,
        }
        for title, seconds in race(jobs, rounds=3).items():
            print(f"{title}: {seconds:.2f} s")


if __name__ == "__main__":
    {"bytes": measure_bytes, "manifest": measure_manifest}[sys.argv[1]]()
