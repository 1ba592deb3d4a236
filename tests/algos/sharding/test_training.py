"""Real forward and backward passes under DDP and FSDP2, started by torchrun."""

import copy
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import resilient_optim as ro
from tests.algos.sharding.launch import run_checks
from tests.algos.sharding.twins import assert_same_on_all_ranks, case, line, tensors_of, whole
from tests.algos.zoo import ZOO, build
from tests.support import assert_same, state_of

PARTIAL = "holds only this rank's"


def test_two_ranks_under_torchrun(tmp_path):
    run_checks(sys.modules[__name__], tmp_path, 2, torchrun=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(13, 32)
        self.q_proj = nn.Linear(32, 32)
        self.up = nn.Linear(32, 41, bias=False)
        self.down = nn.Linear(41, 33, bias=False)
        self.head = nn.Linear(33, 1)  # the second rank has none of it

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in (self.q_proj, self.up, self.down):
            x = layer(x).tanh()
        return (self.head(x).flatten().float() - tokens.sin()).square().mean()


def train(model, optimizer, steps=3, *, alone=False, passes=1):
    """Each rank takes its half of a batch; one process `alone` takes both."""
    for _ in range(steps):
        torch.manual_seed(optimizer.optim_steps)
        optimizer.zero_grad()
        for left, tokens in zip(
            range(passes)[::-1], torch.randint(13, (passes, 2, 24)), strict=True
        ):
            with model.no_sync() if left else nullcontext():
                model(tokens.flatten() if alone else tokens[dist.get_rank()]).backward()
        optimizer.step()


def weights(model):
    return [whole(param) for param in model.parameters()]


def check_fsdp2_agrees_with_one_process(folder):
    for name in ZOO:
        with case(name):
            plain, sharded = Net(), Net()
            fully_shard(sharded.up, mesh=line())
            fully_shard(sharded, mesh=line())
            for model in (plain, sharded):
                optimizer = build(name, model, backend="torch", state_format="fp32")
                train(model, optimizer, alone=model is plain)
            assert not torch.equal(plain.up.weight, Net().up.weight)
            torch.testing.assert_close(weights(sharded), weights(plain), rtol=0, atol=1e-4)


def check_replicas_stay_identical_under_stochastic_rounding(folder):
    options = {"backend": "torch", "state_format": "8bit", "stochastic_accumulation": True}
    for name in ZOO:
        with case(name):
            model = DistributedDataParallel(Net().bfloat16())
            optimizer = build(name, model, **options)
            optimizer.register_step_pre_hook(lambda *_: torch.manual_seed(dist.get_rank()) and None)
            train(model, optimizer, passes=3)
            tensors, owned = tensors_of(model, optimizer), name in ("Muon", "Trion")
            assert_same_on_all_ranks(
                {k: t for k, t in tensors.items() if not (owned and "/momentum" in k)}
            )


def trions():
    """One that shares its matrices, and one whose every rank does all the work."""
    shared, redundant = DistributedDataParallel(Net()), DistributedDataParallel(Net())
    options = {"backend": "torch", "state_format": "8bit"}
    return (
        (shared, build("Trion", shared, **options)),
        (redundant, build("Trion", redundant.module, **options)),
    )


def check_trion_exchanges_only_low_rank_updates(folder):
    (model, optimizer), twin = trions()
    train(*twin)
    train(model, optimizer, 2)
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        train(model, optimizer, 1)
    assert_same(dict(enumerate(weights(model))), dict(enumerate(weights(twin[0]))))
    sent = sorted(call.args[0].nbytes for call in broadcast.call_args_list)
    assert sent == [longer * 8 * 4 + 8 * 8 for longer in (32, 41, 41)]

    matrices = optimizer.param_groups[0]["params"]
    assert sorted(map(optimizer.owner_of, matrices)) == [0, 0, 1]
    assert optimizer.owner_of(model.module.embed.weight) is None
    for param in matrices:
        mine = optimizer.owner_of(param) == dist.get_rank()
        assert ("momentum_buffer::codes" in optimizer.state[param]) == mine
        _, slots = optimizer.describe(param, optimizer.param_groups[0])
        assert bool(slots["momentum_buffer"].parts) == mine


def check_trions_momentum_is_never_lost_silently(folder):
    (model, optimizer), twin = trions()
    train(model, optimizer)
    train(*twin)
    with pytest.warns(ro.ResilientOptimWarning, match=PARTIAL):
        own = copy.deepcopy(optimizer.state_dict())
    everyones = [None, None]
    dist.all_gather_object(everyones, own)
    for other in (optimizer, build("Trion", Net(), state_format="8bit")):
        with pytest.raises(ro.MismatchError, match="another rank kept it"):
            other.load_state_dict(everyones[1 - dist.get_rank()])
    with pytest.raises(ro.InvalidArgumentError, match="a copy would lack"):
        copy.deepcopy(optimizer)
    ro.rebind(optimizer, model)
    model.module.q_proj = nn.Linear(32, 64)  # the largest comes first, and moves every owner
    with pytest.raises(ro.MismatchError, match="to other ranks"):
        ro.rebind(optimizer, model)

    full = copy.deepcopy(optimizer.full_state_dict())
    assert_same(full["state"], twin[1].state_dict()["state"])
    for saved in (own, full):
        (_, resumed), _ = trions()
        resumed.load_state_dict(saved)
        assert_same(resumed.full_state_dict()["state"], full["state"])
        assert list(map(set, resumed.state.values())) == list(map(set, optimizer.state.values()))


def check_every_replica_keeps_the_masters_of_shared_matrices(folder):
    def start(name, wrap):
        model = wrap(Net().bfloat16())
        return model, build(name, model, backend="torch", master_bits=24)

    for name in ("Muon", "Trion"):
        run, resumed = (start(name, DistributedDataParallel) for _ in range(2))
        train(*run, 2)
        ro.save(folder / name, run[1], run[0])
        saved = {key: dict(slots) for key, slots in ro.read_state(folder / name).items()}
        for model, optimizer in (resumed, start(name, lambda net: fully_shard(net, mesh=line()))):
            ro.load(folder / name, optimizer, model)
            assert_same(state_of(optimizer, model), saved)
        for each in (run, resumed):
            train(*each, 1)
        tensors = {k: t for k, t in tensors_of(*resumed).items() if "/momentum" not in k}
        assert tensors["module.up.weight/bfloat16_remainder"].any()
        assert_same_on_all_ranks(tensors)
        assert_same(tensors_of(*resumed), tensors_of(*run))


def check_fsdp1_is_refused(folder):
    for keep in (True, False):
        model = FullyShardedDataParallel(Net(), use_orig_params=keep, device_id=torch.device("cpu"))
        with pytest.raises(ro.InvalidArgumentError, match="fully_shard"):
            ro.AdamW(model)
