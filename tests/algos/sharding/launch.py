"""Run every `check_*` function of a module on several gloo ranks, on loopback.

`python -m tests.algos.sharding.launch MODULE FOLDER RANKS` forks the ranks after importing torch.
Under torchrun, which starts the ranks itself, the last argument is left out.
"""

import json
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from resilient_optim import ResilientOptimWarning
from tests.support import python

TIMEOUT = timedelta(seconds=120)


def run_checks(module, folder, ranks, *, torchrun=False):
    """Launch, and fail unless every rank passed every check."""
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["-m", __name__, module.__name__, folder]
    arguments = [*launcher, *arguments] if torchrun else [*arguments, ranks]
    python(*arguments, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=600)
    assert checks_of(module)
    for rank in range(ranks):
        assert json.loads((folder / f"passed-{rank}.json").read_text()) == checks_of(module)


def checks_of(module):
    return [name for name in vars(module) if name.startswith("check_")]


def _work(module, folder, **rendezvous):
    dist.init_process_group("gloo", timeout=TIMEOUT, **rendezvous)
    warnings.simplefilter("error", ResilientOptimWarning)
    passed = []
    for name in checks_of(module):
        try:
            getattr(module, name)(folder / name)
        except BaseException:  # leaving at once breaks the others' collectives, so none hangs
            print(f"Rank {dist.get_rank()}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)
        passed.append(name)
    (folder / f"passed-{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.barrier()
    dist.destroy_process_group()


def _fork(module, folder, size):
    rendezvous = {"init_method": f"file://{folder}/rendezvous", "world_size": size}
    process = multiprocessing.get_context("fork").Process
    ranks = [
        process(target=_work, args=(module, folder), kwargs=rendezvous | {"rank": rank})
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    import_module("torch._dynamo")  # every optimizer imports it, for seconds
    checks, where = import_module(sys.argv[1]), Path(sys.argv[2])
    if sys.argv[3:]:
        _fork(checks, where, int(sys.argv[3]))
    else:
        _work(checks, where)
