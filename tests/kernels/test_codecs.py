"""Rounding is unbiased and saturates, and the codes keep their promises, on every backend."""

import pytest
import torch

from resilient_optim.kernels import codecs, dispatch, transcoding
from resilient_optim.kernels.noise import noise, step_seed
from resilient_optim.kernels.probe import SampleContainer
from resilient_optim.kernels.update import Update
from tests.kernels.targets import (
    CPU,
    NOT_FINITE,
    SPECIAL,
    assert_identical,
    copy_rule,
    on_every_target,
    run_fused,
)

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
EVERY_NOISE = torch.arange(1 << 16, dtype=torch.int32)
every_code = pytest.mark.parametrize("code", codecs.CODES)


def hard_blocks():
    """Rows of every magnitude and spread, and rows with zeros, denormals and special values."""
    spread = torch.tensor([0, 1e-6, 1e-3, 1, 10, 30]).repeat(4)[:, None]
    size = torch.tensor([1e-42, 1e-36, 1.0, 1e30]).repeat_interleave(6)[:, None]
    values = (size * (torch.randn(24, 300) * spread).exp()).clamp(max=3e38)
    odd = torch.rand(5, 300)
    odd[0], odd[1, ::2], odd[2, :4], odd[3, -13:], odd[4] = 0, 0, NOT_FINITE, SPECIAL, torch.nan
    return torch.cat([values, odd, values * torch.randn(24, 300).sign()])


@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_picks_the_two_neighbours_in_proportion(dtype):
    info = torch.finfo(dtype)
    tiny = info.smallest_normal * info.eps
    for low, gap in (1.0, info.eps), (-3.0, -2 * info.eps), (0.0, tiny), (3 * tiny, tiny):
        for share in 0, 1 / 16, 0.5, 0.875:
            values = torch.full(EVERY_NOISE.shape, low + share * gap)
            rounded = codecs.round_to(values, dtype, EVERY_NOISE).double()
            assert set(rounded.unique().tolist()) <= {low, low + gap}
            assert (rounded != low).double().mean() == share


@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_saturates_and_keeps_nan(dtype):
    largest = torch.finfo(dtype).max
    for value, expected in (3.4e38, largest), (-largest * 1.001, -largest), (torch.nan, torch.nan):
        rounded = codecs.round_to(torch.full(EVERY_NOISE.shape, value), dtype, EVERY_NOISE).float()
        assert_identical(rounded, torch.full_like(rounded, expected))


def test_noise_is_even_and_differs_between_lanes_and_steps():
    seeds = [step_seed(7, step) for step in (1, 2)]
    draws = torch.stack([noise(s, lane, (1 << 16,), CPU) for s in seeds for lane in range(3)])
    assert ((draws.double().mean(1) / 65536 - 0.5).abs() < 0.005).all()
    assert (torch.corrcoef(draws.double()) - torch.eye(6)).abs().max() < 0.05


@every_code
def test_encoding_decoded_values_changes_nothing(code):
    first = SampleContainer(code, hard_blocks())
    values = first.decode()
    for dither in None, 16, 65519:  # float32 loses the last bits of the noise
        again = SampleContainer(code, values)
        again.store(values, None if dither is None else torch.full_like(values, dither).int())
        assert_identical(again.decode(), values)
        if dither is None:
            assert_identical(again.parts, first.parts)


@pytest.mark.parametrize("code", ["positive", "positive4"])
def test_a_nonzero_second_moment_never_becomes_zero(code):
    values = hard_blocks().abs()
    stored = SampleContainer(code, values)
    for dither in 0, 65535:
        stored.store(values, torch.full_like(values, dither).int())
        assert torch.equal(stored.decode() == 0, values == 0)


@every_code
def test_codes_are_unbiased(code):
    row = torch.rand(32) + 0.1
    stored = SampleContainer(code, row.expand(4096, 32))
    stored.store(row.expand(4096, 32), (EVERY_NOISE[8::16, None]).expand(4096, 32))
    # Levels are evenly spaced in the bit pattern, so one that straddles a power of two is bent.
    bend = 0.04 if code == "positive4" else 0.02
    torch.testing.assert_close(stored.decode().mean(0), row, rtol=bend, atol=0)
    assert (stored.decode().mean(0) / row - 1).abs().median() < 1e-4


@every_code
def test_a_nan_spoils_only_itself(code):
    values = torch.rand(1, 256) + 0.5
    values[0, :4] = values[0, 4]
    clean = SampleContainer(code, values).decode()
    values[0, :4] = NOT_FINITE
    decoded = SampleContainer(code, values).decode()
    assert decoded[0, :4].isnan().all()
    assert torch.equal(decoded[0, 4:], clean[0, 4:])


@on_every_target
@pytest.mark.parametrize("codec", [*codecs.CODES, "bfloat16", "float16"])
def test_kernels_store_the_same_bits(target, codec):
    values = hard_blocks()
    ours, theirs = (
        SampleContainer(codec, values.to(target.device) * 0),
        SampleContainer(codec, values * 0),
    )
    run_fused([Update(copy_rule, ours, values.to(target.device), {}, {}, 12345)], target)
    dispatch.run([Update(copy_rule, theirs, values, {}, {}, 12345)], "torch")
    assert_identical(ours.parts, theirs.parts)


@every_code
def test_large_tensors_are_transcoded_by_kernels_to_the_same_bits(code, monkeypatch):
    pytest.importorskip("numba")
    values = hard_blocks()
    small = SampleContainer(code, values)
    coding, parts, expected = codecs.CODES[code], list(small.parts.values()), small.decode()
    monkeypatch.delattr(codecs, "_blocks")  # which only the torch path uses
    parts = [torch.cat([part] * 20) for part in parts]
    assert_identical(transcoding.encode(coding, values.repeat(20, 1), None), parts)
    assert_identical(transcoding.decode(coding, *parts, 300), expected.repeat(20, 1))
