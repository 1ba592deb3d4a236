"""MicroAdam's fused CPU kernel against its torch path."""

import pytest
import torch

from resilient_optim.kernels.compression import FourBit, Selection, kept
from resilient_optim.kernels.micro_adam import micro_adam_step
from tests.kernels.targets import NOT_FINITE, SPECIAL, assert_identical, sprinkle, using_threads

pytest.importorskip("numba")


def run(backend, grads, block=1000, error_block=64, density=0.05, alpha=0.0, damage=None):
    size = len(grads[0])
    entries = 3, kept(size, block, density)
    values, extremes = torch.zeros(entries).bfloat16(), torch.zeros(2, -(-size // error_block))
    window = Selection(values.short(), values, block, density)
    error = FourBit(torch.zeros((size + 1) // 2).byte(), *extremes.bfloat16(), error_block)
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "alpha": alpha, "backend": backend}
    changes = []
    for step, grad in enumerate(grads, 1):
        changes.append(micro_adam_step(grad, window, error, step=step, **options))
        if damage is not None:
            window.indices[:, 0] = damage
    return changes, [*window[:2], *error[:3]]


def assert_agree(grads, **options):
    ours, theirs = (run(backend, grads, **options) for backend in ("numba", "torch"))
    assert_identical(ours[1], theirs[1])
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("alpha", [0.0, 0.3, -2])
@pytest.mark.parametrize(
    ("size", "block", "error_block", "density"),
    [(1, 8, 2, 0.1), (1001, 333, 64, 0.05), (77, 10, 1000, 1.0), (70_001, 32768, 50_000, 0.01)],
)
def test_the_same_state_and_steps(size, block, error_block, density, alpha):
    assert_agree(
        torch.randn(5, size), block=block, error_block=error_block, density=density, alpha=alpha
    )


def test_special_values():
    grads = torch.randn(4, 1500)
    sprinkle(grads[0], SPECIAL)
    sprinkle(grads[1], NOT_FINITE)
    assert_agree(grads)


def test_ties_go_to_the_earliest_entries():
    _, (indices, *_) = run("numba", torch.ones(1, 100))
    assert indices[0].tolist() == [0, 1, 2, 3, 4]
    assert not any(change.any() for change in run("numba", torch.zeros(2, 100))[0])
    assert run("numba", torch.full((2, 100), torch.nan))[0][1].isnan().sum() == 5


@pytest.mark.parametrize("damage", [-5, 32767])
def test_positions_outside_their_block_write_nowhere_else(damage):
    assert_agree(torch.randn(3, 100), damage=damage)


def test_the_same_bits_on_any_number_of_threads():
    grads = torch.randn(2, 200_001)
    with using_threads(3):
        many = run("numba", grads)
    with using_threads(1):
        assert_identical(run("numba", grads), many)
