"""Stock `torch.distributed.checkpoint` must round-trip every optimizer, or say what it lost."""

import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh

import resilient_optim as ro
from tests.algos.sharding.gradient_checks import (  # noqa: F401
    check_clipping_takes_the_norm_over_all_ranks,
    check_ddp_cannot_step_in_backward,
    check_fsdp2_steps_in_backward,
    check_pipeline_stages_share_the_norm,
    check_zero_partitions_share_the_norm,
)
from tests.algos.sharding.launch import run_checks
from tests.algos.sharding.test_steps import compare, grown
from tests.algos.sharding.twins import SHAPES, Run, case, line
from tests.algos.zoo import ZOO
from tests.support import assert_same

FEW = {key: SHAPES[key] for key in ("embed", "long_rows", "q_proj", "bias")}
OPTIONS = {"shapes": FEW, "state_format": "8bit"}
pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning"),
]


def state_of(run, **options):
    model, optimizer = get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer}


def put(run, state, **options):
    both = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(run.model, run.optimizer, **both, options=StateDictOptions(**options))
    return run


def load(run, folder, **options):
    state = state_of(run, **options)
    dcp.load(state, checkpoint_id=folder)
    return put(run, state, **options)


def round_trip(run, fresh, folder, **options):
    dcp.save(state_of(run, **options), checkpoint_id=folder)
    assert_same(load(fresh, folder, **options).tensors(), run.tensors())


@pytest.mark.parametrize("name", ZOO)
def test_the_step_that_allocates_state_moves_no_weight(name):
    run = Run(name, dtype=torch.bfloat16, **OPTIONS)
    before = {key: tensor.clone() for key, tensor in run.model.state_dict().items()}
    assert_same(state_of(run)["model"], before)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_one_process_resumes_exactly(name, flatten, tmp_path):
    run, fresh = Run(name, **OPTIONS).train(2), Run(name, seed=1, **OPTIONS)
    round_trip(run, fresh, tmp_path, flatten_optimizer_state_dict=flatten)
    assert_same(fresh.train(2).tensors(), run.train(2).tensors())


@pytest.mark.parametrize("flatten", [False, True])
def test_births_reach_an_optimizer_that_has_none(flatten, tmp_path):
    run = grown("Adam8bit", None).train(1)
    fresh = Run("Adam8bit", shapes={n: p.shape for n, p in run.model.named_parameters()})
    round_trip(run, fresh, tmp_path, flatten_optimizer_state_dict=flatten)
    assert fresh.optimizer.state[fresh.model.embed]["birth_0"].tolist() == [0] * 7 + [3] * 3


def test_births_that_do_not_fit_are_refused():
    run = grown("Adam8bit", None)
    saved = run.optimizer.state_dict()
    del saved["state"][0]["birth_0"]
    group = saved["param_groups"][0]
    group["resilient_optim"] = group["resilient_optim"].replace("[7, 3]", "[7, 4]")
    with pytest.raises(ro.CorruptCheckpointError, match="births"):
        run.optimizer.load_state_dict(saved)


def test_it_says_when_a_frozen_parameter_loses_its_state(tmp_path):
    run, fresh = Run("AdamW", **OPTIONS).train(2), Run("AdamW", **OPTIONS)
    run.model.embed.requires_grad = fresh.model.embed.requires_grad = False
    dcp.save(state_of(run), checkpoint_id=tmp_path)
    with pytest.warns(ro.ResilientOptimWarning, match="starts again: embed"):
        load(fresh, tmp_path)


def test_steps_are_still_counted_after_the_state_moves_to_shared_memory():
    run = Run("AdamW", **OPTIONS).train(1)
    counter = run.optimizer.state[run.model.embed]["step"].share_memory_()
    run.train(2)
    assert counter == 3


def test_four_ranks(tmp_path):
    run_checks(sys.modules[__name__], tmp_path, 4)


def grid():
    """Two replicas of two shards, as under HSDP."""
    return init_device_mesh("cpu", (2, 2))


def check_hybrid_sharding_steps(folder):
    mesh = grid()
    for name in ("Adam8bit", "AdamMini", "Automagic", "SM3", "Trion", "MicroAdam"):
        compare(name, mesh, steps=2)


def check_shards_load_under_another_cut(folder):
    two, four = grid(), line()
    for name in ZOO:
        with case(name):
            run = Run(name, two, **OPTIONS).train(2)
            round_trip(run, Run(name, four, seed=1, **OPTIONS), folder / name)
            resumed = load(Run(name, two, seed=1, **OPTIONS), folder / name)
            assert_same(resumed.train(1).tensors(), run.train(1).tensors())


def check_births_flattening_and_full_state_dicts(folder):
    run = grown("Adam8bit", line()).train(1)
    shapes = {name: param.shape for name, param in run.model.named_parameters()}

    def fresh(mesh):
        return Run("Adam8bit", mesh, shapes=shapes, seed=1)

    round_trip(run, fresh(grid()), folder, flatten_optimizer_state_dict=True)
    full = state_of(run, full_state_dict=True)
    assert_same(put(fresh(grid()), full, full_state_dict=True).tensors(), run.tensors())
    full = state_of(run, full_state_dict=True, cpu_offload=True)  # on the first rank alone
    other, options = (
        fresh(line()),
        StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
    )
    set_model_state_dict(other.model, full["model"], options=options)
    set_optimizer_state_dict(other.model, other.optimizer, full["optimizer"], options=options)
    assert_same(other.tensors(), run.tensors())


def check_a_state_dict_needs_no_other_rank(folder):
    run = Run("Automagic", line(), **OPTIONS).train(2)
    before = run.tensors()
    if dist.get_rank() == 1:
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_same(run.tensors(), before)
    with pytest.raises(ro.ResilientOptimError):
        Run("Automagic", **OPTIONS).optimizer.load_state_dict(run.optimizer.state_dict())


def check_every_ranks_momentum_is_saved(folder):
    plain = Run("Trion", **OPTIONS).train(2)
    shared, fresh = (Run("Trion", process_group=dist.group.WORLD, **OPTIONS) for _ in range(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trion shares its matrices")
        dcp.save(state_of(shared.train(2)), checkpoint_id=folder)
        load(fresh, folder)
    assert_same(load(Run("Trion", line(), **OPTIONS), folder).tensors(), plain.tensors())
    assert_same(fresh.train(1).model.state_dict(), plain.train(1).model.state_dict())
