"""Steps on DTensor shards must agree with one process, whatever the cut."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import resilient_optim as ro
from examples.custom_optimizer import RMSprop
from resilient_optim.algos.sharding import gradient
from resilient_optim.kernels.batch import Job
from tests.algos.sharding.launch import run_checks
from tests.algos.sharding.twins import (
    BIT_FOR_BIT,
    SHAPES,
    Run,
    assert_close,
    assert_same_on_all_ranks,
    case,
    line,
    spread,
    whole,
)
from tests.algos.zoo import ZOO, build, holder
from tests.support import assert_same

NARROW = {"dtype": torch.bfloat16, "state_format": "8bit"}
LOW_RANK = {"Muon": {}, "Trion": {"rank": 2}, "DCTAdamW": {"rank": 2}}


def test_shards_on_three_ranks(tmp_path):
    run_checks(sys.modules[__name__], tmp_path, 3)


def compare(name, mesh, steps=4, **options):
    if name == "MADGRAD":  # torch's own cube root can differ by a bit between two positions
        options["backend"] = "numba"
    with case(name, options):
        sharded, plain = (Run(name, m, **options).train(steps).tensors() for m in (mesh, None))
        assert_same_on_all_ranks(sharded)
        if name in BIT_FOR_BIT:
            assert_same(sharded, plain)
        elif "dtype" not in options:
            assert_close(sharded, plain)
        else:  # a sum in another order can tip a rounding; other random bits would tip half
            assert sharded.keys() == plain.keys()
            # At full rank, DCTAdamW's error is nothing but rounding noise.
            narrow = [k for k, t in plain.items() if t.itemsize < 4 and "/error" not in k]
            tipped = sum(int((sharded[key] != plain[key]).sum()) for key in narrow)
            assert tipped < 0.002 * sum(plain[key].numel() for key in narrow)


def check_every_optimizer(folder):
    mesh = line()
    for name in ZOO:
        compare(name, mesh, state_format="fp32")
        compare(name, mesh, **NARROW)
    compare("AdamW", mesh, state_format="bf16", amsgrad=True)
    compare("MADGRAD", mesh, momentum=0.0, **NARROW)
    for name in ("Adam8bit", "MicroAdam", "SM3"):
        compare(name, mesh, master_bits=24, **NARROW)
    compare("Trion", mesh, use_makhoul=True)
    compare("Muon", mesh, ns_dtype="bf16", nesterov=False)
    compare("DCTAdamW", mesh, use_ef=False)


def check_stacked_experts(folder):
    shapes = {"experts": (4, 12, 32), "few_experts": (2, 32, 9)}  # the last rank holds none
    for name in ("Muon", "Trion", "DCTAdamW"):
        compare(name, line(), steps=2, shapes=shapes)
        compare(name, line(), steps=2, shapes=shapes, **NARROW)
        run, resumed = Run(name, line(), shapes=shapes).train(1), Run(name, line(), shapes=shapes)
        ro.save(folder / name, run.optimizer, run.model)
        ro.load(folder / name, resumed.optimizer, resumed.model)
        assert_same(resumed.train(1).tensors(), run.train(1).tensors())
    for name in ("Muon", "Trion"):
        run = Run(name, line(), shapes=shapes)
        with mock.patch.multiple(dist, gather=None, broadcast=None):  # each has whole matrices
            run.train(1)
        shared = Run(name, shapes=shapes, process_group=dist.group.WORLD).train(2).model
        assert_same(shared.state_dict(), Run(name, shapes=shapes).train(2).model.state_dict())


def check_fused_kernels(folder):
    for name in ("Adam8bit", "Automagic", "SM3"):
        compare(name, line(), backend="numba", **NARROW)


def check_like_tensors_share_their_collectives(folder):
    mesh = line()
    pairs = {name + copy: shape for name, shape in SHAPES.items() for copy in ("", "_again")}
    for name in ("SM3", "AdamMini", "Automagic", "MicroAdam"):
        compare(name, mesh, shapes=pairs, state_format="fp32")
    many = {f"mlp{i}": ((5, 12), (13, 4), (2, 3, 2))[i % 3] for i in range(14)}
    many |= {f"experts{i}": (2, 6, 9) for i in range(2)}
    for name in ("Muon", "Trion", "DCTAdamW"):
        compare(name, mesh, steps=2, shapes=many, backend="numba", **LOW_RANK[name])
    for name in ("Muon", "Trion"):
        shared, alone = (
            Run(name, shapes=many, backend="numba", process_group=group).train(2).model.state_dict()
            for group in (dist.group.WORLD, None)
        )
        assert_same(shared, alone)
    for name in ("SM3", "AdamMini", "Automagic"):
        counts = []
        for copies in (1, 4):
            run = Run(name, mesh, shapes={f"q_proj{i}": (32, 32) for i in range(copies)}).train(1)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                run.train(1)
            counts.append(all_reduce.call_count)
        assert counts[0] == counts[1] > 0, name


def check_each_rank_keeps_only_its_rows(folder):
    for name in sorted(ZOO.keys() - {"MicroAdam"}):
        run = Run(name, line(), shapes={"mlp": (384, 256), "head": (6, 8)}).train(1)
        param, group = run.model.mlp, run.optimizer.param_groups[0]
        flat = run.optimizer.state[param].values()
        here = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in flat)
        assert here < 0.38 * sum(whole(tensor).nbytes for tensor in flat), name
        shape, slots = run.optimizer.describe(param, group)
        assert shape == (384, 256)
        for key, held in slots.items():
            parts = [t for k, t in run.optimizer.state[param].items() if k.split("::")[0] == key]
            follows = run.optimizer.follows_rows(param, held.slot)
            assert {isinstance(part, DTensor) for part in parts} == {follows}


def grown(name, mesh):
    """A run that resumes after an edit that added rows and columns."""
    shapes = {"embed": (7, 48), "q_proj": (16, 32), "bias": (3,)}
    run = Run(name, mesh, shapes={key: SHAPES[key] for key in shapes})
    with pytest.warns(ro.ResilientOptimWarning, match="resized"):
        saved = Run(name, shapes=shapes).train(3).optimizer.state_dict()
        run.optimizer.load_state_dict(saved, migrate=True)
    assert "birth_0" in run.optimizer.state[run.model.embed]
    return run


def check_entries_that_an_edit_added(folder):
    assert_same(
        grown("Adam8bit", line()).train(2).tensors(), grown("Adam8bit", None).train(2).tensors()
    )
    assert_close(
        grown("AdamMini", line()).train(2).tensors(), grown("AdamMini", None).train(2).tensors()
    )


def check_a_gradient_that_is_still_to_be_summed(folder):
    mesh, share = line(), torch.full((5, 4), dist.get_rank() - 0.5)
    plain = holder(w=torch.ones(5, 4))
    plain.w.grad = torch.full((5, 4), 1.5)
    ro.MADGRAD(plain, backend="torch").step()
    for placement in (Replicate(), Shard(0)):
        model = holder(w=distribute_tensor(torch.ones(5, 4), mesh, [placement]))
        model.w.grad = DTensor.from_local(share, mesh, [Partial()])
        ro.MADGRAD(model, backend="torch").step()
        assert_same(whole(model.w), plain.w.detach())


def check_launches_are_replayed_whatever_one_rank_does(folder):
    def trained(name, disturbed):
        shapes = {"embed": (10, 64), "mlp_one_row": (1, 40), "bias": (7,)}
        run = Run(name, line(), shapes=shapes, backend="numba").train(2)
        with mock.patch.object(Job, "add", side_effect=AssertionError):
            run.train(1)
        if disturbed and dist.get_rank() == 1:
            run.model.embed._local_tensor = run.model.embed._local_tensor.clone()
        return run.train(3).tensors()

    for name in "Adam8bit", "MADGRAD", "SM3", "Automagic", "AdamMini":
        with case(name):
            assert_same(trained(name, disturbed=True), trained(name, disturbed=False))


def check_automagic_reports_the_whole_tensors_rates(folder):
    sharded, plain = (Run("Automagic", mesh).train(3).optimizer for mesh in (line(), None))
    assert sharded.get_learning_rates() == pytest.approx(plain.get_learning_rates())


def check_a_custom_rule_needs_nothing_more(folder):
    sharded, plain = Run("AdamW", line()), Run("AdamW")
    for run in (sharded, plain):
        run.optimizer = RMSprop(run.model, backend="torch", state_format="8bit")
    assert_same(sharded.train(3).tensors(), plain.train(3).tensors())


def check_a_step_of_ones_own_with_a_collective(folder):
    def rule(weight, grad, *, lr, norm):
        return weight - lr * grad / norm

    class Normalised(ro.ResilientOptimizer):
        steps_shards = True

        def update(self, group, state, param):
            norm = state.shard.sum(gradient(param).float().square().sum()).sqrt()
            return self.elementwise(rule, state, param, {"lr": group["lr"], "norm": float(norm)})

    sharded, plain = Run("AdamW", line()), Run("AdamW")
    for run in (sharded, plain):
        run.optimizer = Normalised(run.model, {"lr": 0.1}, backend="torch")
    assert_close(sharded.train(2).tensors(), plain.train(2).tensors())


def check_rebind_takes_in_a_new_shard(folder):
    sharded, plain = Run("Adam8bit", line()), Run("Adam8bit")
    for run in (sharded.train(2), plain.train(2)):
        run.model.late = nn.Parameter(spread(torch.ones(5, 40), run.mesh))
        ro.rebind(run.optimizer, run.model)
    assert_same(sharded.train(2).tensors(), plain.train(2).tensors())


def check_what_is_refused_at_construction(folder):
    mesh, matrix = line(), torch.ones(6, 6)
    uneven = torch.ones((1, 1, 4)[dist.get_rank()], 6)
    refused = [("placed as", DTensor.from_local(matrix, mesh, [Partial()]))]
    cut = DTensor.from_local(uneven, mesh, [Shard(0)], shape=matrix.shape, stride=(6, 1))
    for name in ZOO:
        for problem, tensor in [*refused, ("not cut as torch.chunk", cut)]:
            with pytest.raises(ro.InvalidArgumentError, match=f"odd is {problem}"):
                build(name, holder(odd=tensor))

    optimizer = ro.AdamW(holder(w=spread(matrix, mesh)))
    with pytest.raises(ro.InvalidArgumentError, match="placed as"):
        optimizer.add_param_group({"params": [nn.Parameter(refused[0][1])]})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ro.InvalidArgumentError, match="stochastic_accumulation"):
        ro.AdamW(holder(w=spread(matrix, mesh)), stochastic_accumulation=True)

    class Normalised(ro.AdamW):
        def update(self, group, state, param):
            param.grad /= param.grad.norm()
            return super().update(group, state, param)

    with pytest.raises(ro.InvalidArgumentError, match="Normalised has a step of its own"):
        Normalised(holder(w=spread(matrix, mesh)))


def check_parameters_that_were_swapped_in_later(folder):
    """Accelerate shards the model after the optimizer was built."""
    optimizer = ro.SM3(holder(w=torch.ones(6, 6)))
    odd = nn.Parameter(distribute_tensor(torch.ones(6, 6), line(), [Shard(1)]))
    optimizer.param_groups[0]["params"][0], odd.grad = odd, torch.ones_like(odd)
    with pytest.raises(ro.InvalidArgumentError, match="w is placed as"):
        optimizer.step()
    assert_same(whole(odd), torch.ones(6, 6))
