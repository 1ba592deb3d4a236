from unittest import mock

import pytest
import torch

from resilient_optim.algos import trion
from resilient_optim.kernels.matrices import newton_schulz as module
from resilient_optim.kernels.matrices.newton_schulz import newton_schulz
from tests.kernels.targets import on_every_target

COEFFICIENTS = [(4.0848, -6.8946, 2.9270), (3.9505, -6.3029, 2.6377), (2.8366, -3.0525, 1.2012)]


def through_singular_values(x):
    u, s, vh = torch.linalg.svd(x.double().cpu(), full_matrices=False)
    s = s / (s.norm() + 1e-7)
    for a, b, c in COEFFICIENTS:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


@on_every_target
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("shape", [(150, 70), (5, 33)])
def test_each_iteration_is_a_polynomial_of_the_singular_values(target, shape, dtype, error):
    x = torch.randn(shape, device=target.device)
    expected = through_singular_values(x)
    result = newton_schulz(x, COEFFICIENTS, dtype, target.backend)
    assert result.dtype == dtype
    assert (result.cpu() - expected).norm() < error * expected.norm()
    assert torch.equal(through_singular_values(x), expected)
    assert not newton_schulz(x * 0, COEFFICIENTS, dtype, target.backend).any()


@pytest.mark.parametrize("shape", [(16, 300), (300, 600)])
@pytest.mark.parametrize("decades", [0, 4, 300])
@pytest.mark.parametrize("coefficients", trion.COEFFICIENTS.values(), ids=list(trion.COEFFICIENTS))
def test_the_short_cut_for_long_matrices_is_as_exact_as_plain_ones(coefficients, decades, shape):
    """Trion's five iterations need a second Gram matrix. From one, four decades err by 2.5e-4."""
    left, right = (torch.linalg.qr(torch.randn(size, shape[0])).Q for size in shape)
    x = left * torch.logspace(0, -decades, shape[0]) @ right.T
    exact = newton_schulz(x, coefficients, torch.float64)
    with mock.patch.object(module, "_iterate_on_gram", wraps=module._iterate_on_gram) as short_cut:
        error = newton_schulz(x, coefficients, torch.float32) - exact
    assert error.norm() < 1e-4 * exact.norm()
    assert short_cut.call_count == 2
