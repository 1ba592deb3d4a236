import pytest
import torch

from resilient_optim.kernels.matrices import products
from resilient_optim.kernels.matrices.products import product
from tests.kernels.targets import assert_identical, on_every_target, on_numba, using_threads

TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-6, torch.float64: 1e-14}


def assert_near(result, expected):
    assert (result - expected).norm() <= TOLERANCES[result.dtype] * expected.norm()


@on_every_target
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (131, 9, 35), (7, 261, 130), (3, 16, 40)]
)
def test_a_product_of_any_sides_and_strides(target, dtype, rows, depth, columns):
    shapes = (2, rows, depth), (2, depth, columns), (2, rows, columns)
    left, right, base = (torch.randn(s, device=target.device).to(dtype) for s in shapes)
    exact = left.double() @ right.double()
    transposed = (x.mT.contiguous().mT for x in (left, right))
    assert_near(product(*transposed, backend=target.backend), exact)
    expected, version = 0.3 * exact - 2 * base.double(), base._version
    product(left, right, base, out=base, alpha=0.3, beta=-2, backend=target.backend)
    assert_near(base, expected)
    assert base._version > version


@pytest.mark.parametrize("side", [5, 3 * products._BAND + 7])
def test_a_symmetric_product_is_whole(side):
    x = torch.randn(2, side, 3)
    base = x.flip(0) @ x.flip(0).mT
    result = product(x, x.mT, base, alpha=2, beta=0.5, symmetric=True, backend="torch")
    assert_near(result, (2 * x @ x.mT + 0.5 * base).double())


@on_numba
def test_the_bits_depend_on_neither_the_other_matrices_nor_the_threads(target):
    left, right = torch.randn(5, 150, 301), torch.randn(5, 301, 17)
    with using_threads(1):
        alone = [
            product(a[None], b[None], backend="numba") for a, b in zip(left, right, strict=True)
        ]
    with using_threads(3):
        assert_identical(product(left, right, backend="numba"), torch.cat(alone))


def test_a_product_of_no_terms_is_the_base():
    left, base = torch.ones(2, 3, 0), torch.ones(2, 3, 3)
    assert_identical(product(left, left.mT, base, beta=2, backend="auto"), 2 * base)


@pytest.mark.parametrize(
    "misfit",
    [
        {"right": torch.ones(1, 3, 3)},
        {"right": torch.ones(2, 3, 3).double()},
        {"base": torch.ones(2, 3, 2)},
        {"out": torch.ones(2, 3, 3).mT},
    ],
)
def test_what_a_kernel_would_overrun_is_refused(misfit):
    with pytest.raises(ValueError, match="do not fit"):
        product(torch.ones(2, 3, 3), **{"right": torch.ones(2, 3, 3)} | misfit, backend="auto")
