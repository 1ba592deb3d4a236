"""The three integrations on two gloo ranks. As a script, one of those ranks."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed

import resilient_optim as ro
from resilient_optim.integrations.lightning import ResilientDDPStrategy
from tests.integrations import test_accelerate, test_lightning
from tests.integrations.jobs import arguments, assert_same_run, llama, lora, trained
from tests.s3_servers import HOST, free_port
from tests.support import assert_same, python


def assert_replicated(model):
    for param in model.parameters():
        first = param.detach().clone()
        distributed.broadcast(first, 0)
        assert_same(param, first)


def with_the_trainer(folder):
    """Each rank has its own dropout, so each needs its own generators back."""
    for name, build, optimizer in (
        ("full", llama, partial(ro.Trion, rank=8, backend="torch")),
        ("lora", lambda: lora(llama()), partial(ro.Adam8bit, backend="torch")),
    ):
        args = partial(arguments, ddp_backend="gloo", seed=int(os.environ["RANK"]), data_seed=0)
        whole = trained(build(), args(folder / name, save_total_limit=2), optimizer)
        assert whole.args.world_size == 2
        whole.accelerator.wait_for_everyone()
        resume = folder / name / "checkpoint-4"
        resumed = trained(build(), args(folder / f"{name}-2"), optimizer, resume=resume)
        assert_same_run(resumed, whole)
        assert_replicated(resumed.model)


def with_accelerate(folder):
    whole = test_accelerate.Job()
    torch.manual_seed(distributed.get_rank())
    whole.train(3).accelerator.save_state(folder)
    expected = whole.train(3).outcome()
    resumed = test_accelerate.Job()
    resumed.accelerator.load_state(folder)
    assert_same(resumed.train(3).outcome(), expected)
    assert_replicated(resumed.model)


def with_lightning(folder):
    def run(name, resume=None):
        options = {"strategy": ResilientDDPStrategy(), "devices": 2}
        made = test_lightning.fit(test_lightning.Pair(), folder / name, 3, resume, **options)
        assert made.world_size == 2
        # Running statistics differ among ranks, and a checkpoint has the first one's.
        params = dict(made.lightning_module.named_parameters())
        return test_lightning.outcome(made) | ({} if made.is_global_zero else {"weights": params})

    whole = run("a")
    assert_same(run("b", folder / "a/epoch=0.ckpt"), whole)


def test_two_ranks_resume_bit_for_bit(tmp_path):
    launch = ["--nproc-per-node=2", f"--master-addr={HOST}", f"--master-port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = ["-m", "torch.distributed.run", *launch, "-m", "tests.integrations.test_ranks"]
    python(*command, tmp_path, env=os.environ | loopback, timeout=600)
    # One process takes over what two have saved.
    alone = trained(
        llama(),
        tmp_path / "alone",
        partial(ro.Trion, rank=8),
        resume=tmp_path / "full/checkpoint-4",
    )
    assert alone.resume_report.counts() == {"kept": 12}


if __name__ == "__main__":
    with_the_trainer(Path(sys.argv[1]))
    with_accelerate(Path(sys.argv[1]) / "accelerate")
    with_lightning(Path(sys.argv[1]) / "lightning")
