"""Real gloo processes on loopback, forked from a server that has imported torch once."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import resilient_optim as ro
from tests.support import state_of

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "s3fs",
        "resilient_optim.checkpoint.manager",
        "tests.checkpoint.ranks.test_resharding",
    ]
)


def on_ranks(size, job, *arguments, dying=(), rendezvous=None):
    """What `job` returns on each rank; None for those in `dying`, which must not get that far."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        place = (size, rendezvous or f"file://{folder}/store", folder)
        ranks = [
            _context.Process(target=_work, args=(rank, *place, job, arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
            process.kill()
        failures = sorted(folder.glob("*.txt"), key=lambda file: file.stat().st_mtime_ns)
        assert not failures, failures[0].read_text()
        assert [rank for rank, process in enumerate(ranks) if process.exitcode] == list(dying)
        return [
            None if rank in dying else torch.load(folder / f"{rank}.pt") for rank in range(size)
        ]


def _work(rank, size, rendezvous, folder, job, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("error", ro.ResilientOptimWarning)
    try:
        dist.init_process_group("gloo", rendezvous, timedelta(seconds=120), size, rank)
        torch.save(job(*arguments), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.txt").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)


class Uneven(nn.Module):
    """On 2, 3 or 4 ranks some of its shards are short, and those of `gate` empty."""

    def __init__(self, vocabulary=13, layers=2, width=40):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.gate = nn.Linear(width, 1)
        self.head = nn.Linear(width, 5)

    def forward(self, tokens):
        x = self.layers(self.embed(tokens)).tanh()
        return (self.head(x) * self.gate(x)).square().mean()


def wrapped(model, how):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how == "alone":
        return model
    size = dist.get_world_size()
    shape, names = ((2, size // 2), ("copy", "shard")) if how == "hsdp" else ((size,), None)
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


def stock(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def job(how, build=stock, seed=0, **sizes):
    """A model and its optimizer. Afterwards each rank draws random numbers of its own."""
    torch.manual_seed(seed)
    model = wrapped(Uneven(**sizes), how)
    torch.manual_seed(1000 * seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))
    return model, build(model)


def train(model, optimizer, steps=2):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randint(13, (8,)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gathered(model, optimizer):
    weights = {n.removeprefix("module."): whole(p) for n, p in model.named_parameters()}
    return {"weights": weights, "state": state_of(optimizer, model)}


class Loader:
    def __init__(self, position=0):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
