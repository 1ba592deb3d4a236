import pytest
import torch

import resilient_optim as ro
from resilient_optim.containers.coding import encode
from resilient_optim.kernels.codecs import SHIFT
from resilient_optim.kernels.matrices.levels import on_shifted_levels
from resilient_optim.kernels.update import Update
from resilient_optim.schema.slots import SIGNED_8BIT
from tests.algos.zoo import holder
from tests.kernels.targets import NOT_FINITE, assert_identical, on_every_target, run_fused
from tests.support import state_of


def rounded(values, shift):
    return on_shifted_levels(None, values, shift=shift)[0]


@on_every_target
@pytest.mark.parametrize("shift", [0.0, 21845 / 65536, 65535 / 65536])
def test_the_encoder_keeps_the_shifted_levels_exactly(target, shift):
    values = (torch.randn(3, 300).sign() * 2 ** (12 * torch.rand(3, 300) - 9)).to(target.device)
    values[0, :4] = torch.tensor([0.0, 1.0, -0.5, 1.9999999])
    slot = encode(SIGNED_8BIT, torch.zeros_like(values))
    run_fused([Update(on_shifted_levels, slot, values, {}, {"shift": shift}, 7)], target)
    assert_identical(slot.decode(), rounded(values, shift))
    distance = slot.decode().view(torch.int32) - values.view(torch.int32)
    assert distance.abs().max() <= 1 + (1 << SHIFT - 1)


def test_what_it_cannot_round_is_left_to_the_encoder():
    values = torch.cat([NOT_FINITE, torch.tensor([0.0, 1e-45, -1e-35, 3.4e38])])
    assert_identical(rounded(values, 0.25), values)


def test_it_has_no_bias_and_the_variance_of_rounding_to_nearest():
    values = torch.linspace(1.1, 1.9, 50)
    errors = torch.stack([rounded(values, i / 256) - values for i in range(256)]) * 8
    assert errors.mean(0).abs().max() < 1 / 256
    torch.testing.assert_close(errors.var(0), torch.full((50,), 1 / 12), atol=1e-3, rtol=0)


def test_muons_8_bit_momentum_stays_near_the_exact_one():
    """Stochastic rounding is off by 11% here."""
    model = holder(w=torch.zeros(32, 256))
    optimizers = [ro.Muon(model, state_format=f, ns_steps=0) for f in ("fp32", "8bit")]
    for _ in range(80):
        model.w.grad = torch.randn_like(model.w)
        for optimizer in optimizers:
            optimizer.step()
    exact, narrow = (state_of(optimizer)["w"]["momentum_buffer"] for optimizer in optimizers)
    assert (narrow - exact).norm() < 0.095 * exact.norm()
