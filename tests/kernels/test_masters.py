"""The codec of master weights, against arithmetic in fp64."""

import pytest
import torch

from resilient_optim.kernels.masters import join, split

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
REMAINDERS = pytest.mark.parametrize("narrow", [torch.int8, torch.int16])


def spacing(values, dtype):
    info = torch.finfo(dtype)
    return 2 ** values.double().abs().clamp(min=info.smallest_normal).log2().floor() * info.eps


@HALVES
@REMAINDERS
def test_a_master_keeps_its_bits_and_its_weight_is_the_nearest(dtype, narrow):
    torch.manual_seed(0)
    values = torch.randn(50_000) * 2.0 ** torch.randint(-30, 13, (50_000,))
    weight, remainder = split(values, dtype, narrow)
    master, unit = join(weight, remainder), spacing(values, dtype)
    assert ((master.double() - values).abs() <= unit / 256**narrow.itemsize).all()
    assert ((master.double() - weight).abs() <= unit / 2).all()
    if narrow == torch.int16:
        normal = values.abs() >= torch.finfo(dtype).smallest_normal
        assert torch.equal(master[normal], values[normal])


@HALVES
@REMAINDERS
def test_no_remainder_moves_any_weight(dtype, narrow):
    weight = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    for rest in (torch.iinfo(narrow).min, -1, 0, 1, 127 if narrow == torch.int8 else 32760):
        master = join(weight, torch.full(weight.shape, rest, dtype=narrow))
        again, remainder = split(master, dtype, narrow, torch.full(weight.shape, 65535).int())
        torch.testing.assert_close(again, weight, rtol=0, atol=0, equal_nan=True)
        assert not remainder[~weight.isfinite()].any()


@HALVES
def test_24_bits_round_without_bias_and_finite_values_saturate(dtype):
    for value in (0.123456789, -3.3333e-6):
        values = torch.full((1 << 16,), value)
        master = join(*split(values, dtype, torch.int8, torch.arange(1 << 16).int()))
        assert len(master.unique()) == 2
        assert (master.double().mean() - values[0]).abs() <= spacing(values[0], dtype) / 65536
    largest = torch.tensor([torch.finfo(torch.float32).max])
    assert join(*split(-largest, dtype, torch.int8)) == torch.finfo(dtype).min
