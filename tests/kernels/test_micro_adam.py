"""MicroAdam's fused kernels against its torch path."""

import pytest
import torch

from resilient_optim.kernels import micro_adam
from resilient_optim.kernels.compression import FourBit, MicroAdamState, Selection, kept
from resilient_optim.kernels.micro_adam import micro_adam_step
from tests.kernels.targets import (
    CPU,
    NOT_FINITE,
    SPECIAL,
    Target,
    assert_identical,
    on_every_target,
    on_numba,
    on_triton,
    sprinkle,
    using_threads,
)


def run(target, grads, block=1000, error_block=64, density=0.05, alpha=0.0, damage=None):
    """`grads` is [steps, tensors, size]. Returns the changes in that shape, and all the parts."""
    size, states, changes = grads.shape[2], [], []
    for _ in grads[0]:
        values = torch.zeros(3, kept(size, block, density), device=target.device).bfloat16()
        extremes = values.new_zeros(2, -(-size // error_block))
        error = FourBit(values.new_zeros((size + 1) // 2).byte(), *extremes, error_block)
        states.append(MicroAdamState(Selection(values.short(), values, block, density), error))
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "alpha": alpha}
    with pytest.MonkeyPatch.context() as patch:
        if target.backend != "torch":
            patch.delattr(micro_adam, "_run")
        for step, grad in enumerate(grads.to(target.device), 1):
            change = micro_adam_step(
                list(grad), states, step=step, backend=target.backend, **options
            )
            changes.append(change)
            if damage is not None:
                states[0].window.indices[:, 0] = damage
    return torch.stack(changes).cpu(), [part.cpu() for state in states for part in state.parts]


def assert_agree(target, grads, **options):
    ours, theirs = (run(on, grads, **options) for on in (target, Target("torch", CPU)))
    assert_identical(ours[1], theirs[1])
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("alpha", [0.0, 0.3, -2])
@pytest.mark.parametrize(
    ("size", "block", "error_block", "density"),
    [(1, 8, 2, 0.1), (701, 333, 256, 0.05), (27, 10, 1000, 1.0), (35_001, 32768, 20_000, 0.02)],
)
@on_every_target
def test_the_same_state_and_steps(target, size, block, error_block, density, alpha):
    options = {"block": block, "error_block": error_block, "density": density, "alpha": alpha}
    assert_agree(target, torch.randn(4, 2, size), **options)


@pytest.mark.parametrize("alpha", [0.0, 0.3])
@on_every_target
def test_special_values(target, alpha):
    grads = torch.randn(4, 1, 1500)
    sprinkle(grads[0], SPECIAL)
    sprinkle(grads[1], NOT_FINITE)
    assert_agree(target, grads, error_block=256, alpha=alpha)


@on_every_target
def test_ties_go_to_the_earliest_entries(target):
    _, (indices, *_) = run(target, torch.ones(1, 1, 100))
    assert indices[0].tolist() == [0, 1, 2, 3, 4]
    assert not run(target, torch.zeros(2, 1, 100))[0].any()
    assert run(target, torch.full((2, 1, 100), torch.nan))[0][1].isnan().sum() == 5


@pytest.mark.parametrize("damage", [-5, 32767])
@on_every_target
def test_positions_outside_their_block_write_nowhere_else(target, damage):
    assert_agree(target, torch.randn(3, 2, 100), damage=damage)


@on_numba
def test_the_same_bits_on_any_number_of_threads(target):
    grads = torch.randn(2, 3, 70_001)
    with using_threads(3):
        many = run(target, grads)
    with using_threads(1):
        assert_identical(run(target, grads), many)


@on_triton
def test_a_program_that_serves_several_blocks_starts_each_afresh(target, monkeypatch):
    monkeypatch.setattr("resilient_optim.kernels.gpu.micro_adam._DESCENDING_PROGRAMS", 2)
    assert_agree(target, torch.randn(3, 2, 90), block=20, density=0.3)
