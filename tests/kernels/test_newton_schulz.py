import pytest
import torch

from resilient_optim.kernels.newton_schulz import newton_schulz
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
