"""Clipping and stepping in backward on four ranks. `test_dcp.py` runs these in its launch."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import resilient_optim as ro
from tests.algos.core.test_in_backward import Tied, freed
from tests.algos.sharding.twins import Run, assert_close, assert_same_on_all_ranks, line, tensors_of
from tests.algos.zoo import build, fit, holder
from tests.support import assert_same


def check_clipping_takes_the_norm_over_all_ranks(folder):
    for name in ("AdamW", "Automagic", "Trion"):
        sharded, plain = (
            Run(name, mesh, max_grad_norm=1.0, state_format="fp32").train(2)
            for mesh in (line(), None)
        )
        assert_same_on_all_ranks(sharded.optimizer.grad_norm)
        assert_close(sharded.optimizer.grad_norm, plain.optimizer.grad_norm)
        assert_close(sharded.tensors(), plain.tensors())

    mesh, values = init_device_mesh("cpu", (2, 2)), torch.arange(3.0).view(1, 3)
    placed = {
        "hybrid": [Replicate(), Shard(0)],
        "columns": [Shard(1), Replicate()],
        "tiles": [Shard(0), Shard(1)],
        "partial": [Replicate(), Replicate()],
    }
    spread = {name: distribute_tensor(values, mesh, places) for name, places in placed.items()}
    model = holder(plain=values.clone(), **spread)
    for param in model.parameters():
        param.grad = param.detach().clone()
    model.partial.grad = DTensor.from_local(values / 2, mesh, [Partial(), Replicate()])
    optimizer = ro.AdamW(model, max_grad_norm=1.0, backend="torch")
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(5)


def check_pipeline_stages_share_the_norm(folder):
    stage = holder(w=torch.zeros(1))
    stage.w.grad = (torch.tensor([3.0]), torch.tensor([4.0]), None, None)[dist.get_rank()]
    optimizer = ro.AdamW(stage, max_grad_norm=1.0, backend="torch")
    optimizer.set_stage_group(dist.group.WORLD)
    optimizer.step()
    assert optimizer.grad_norm == 5
    with pytest.raises(ro.InvalidArgumentError, match="cannot be copied"):
        copy.deepcopy(optimizer)


def check_zero_partitions_share_the_norm(folder):
    """Some ranks get no parameter. A stage group may be ZeRO's own ranks, or lie across them."""
    mesh, world = init_device_mesh("cpu", (2, 2)), dist.group.WORLD
    across = mesh.get_group(0), mesh.get_group(1), 5 * 2**0.5
    for ranks, stages, norm in (None, None, 5), (world, world, 5), across:
        model = holder(a=torch.zeros(1), b=torch.zeros(1))
        model.a.grad, model.b.grad = torch.tensor([3.0]), torch.tensor([4.0])
        options = {"max_grad_norm": 1.0, "lr": 1.0, "eps": 1.0, "backend": "torch"}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), ro.AdamW, ranks, **options)
        if stages:
            optimizer.optim.set_stage_group(stages)
        optimizer.step()
        assert float(optimizer.optim.grad_norm) == pytest.approx(norm)
        moved = [param.item() for param in model.parameters()]
        assert moved == pytest.approx([-3 / (3 + norm), -4 / (4 + norm)], 1e-5)


def sharded_and_tied(name, **options):
    model = Tied()
    for part in (*model.mlp, model):
        fully_shard(part, mesh=line())
    return model, build(name, model, backend="torch", **options)


def check_fsdp2_steps_in_backward(folder):
    for name in ("Adam8bit", "SM3", "Trion", "Muon"):
        outcomes = []
        for early in (False, True):
            model, optimizer = sharded_and_tied(
                name, step_in_backward=early, max_grad_norm=math.inf
            )
            for _ in range(2):
                model(dist.get_rank()).backward()
                assert freed(model) == early
                optimizer.step(), optimizer.zero_grad()
            outcomes.append((tensors_of(model, optimizer), optimizer.grad_norm))
        assert_same(outcomes[0][0], outcomes[1][0])
        assert_close(outcomes[0][1], outcomes[1][1])

    runs = [sharded_and_tied("AdamW", step_in_backward=True, max_grad_norm=0.1) for _ in range(2)]
    fit(*runs[0], 2)
    ro.save(folder, *runs[0][::-1])
    ro.load(folder, *runs[1][::-1])
    assert fit(*runs[0], 2) == fit(*runs[1], 2)


def check_ddp_cannot_step_in_backward(folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(ro.InvalidArgumentError, match="DistributedDataParallel"):
        ro.AdamW(model, step_in_backward=True)
    optimizer = ro.AdamW(model.parameters(), step_in_backward=True)
    with pytest.raises(ro.InvalidArgumentError, match="DistributedDataParallel"):
        model(torch.ones(2)).sum().backward()
    assert not optimizer.state
