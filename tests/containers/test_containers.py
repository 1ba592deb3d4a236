import math
from functools import partial

import pytest
import torch

from resilient_optim.containers import (
    BITS,
    FACTORED,
    FACTORED_MAXIMA,
    container_type,
    four_bit,
    low_rank,
    lowrank,
    sparse_window,
)
from resilient_optim.containers.coding import encode
from resilient_optim.kernels.matrices.dct import dct_matrix, fast_dct
from resilient_optim.tensors import refs

STORAGES = [BITS, FACTORED, FACTORED_MAXIMA, low_rank(3), four_bit(4), sparse_window(8, 0.25)]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(5, 11), (11, 5), (0, 3), (3, 0), (1, 1)])
@pytest.mark.parametrize("storage", STORAGES, ids=lambda storage: storage.kind)
def test_zeros_stay_zeros(storage, shape):
    zeroed = container_type(storage).zeros(storage, shape, "cpu")
    assert torch.equal(zeroed.decode(), torch.zeros(shape))
    assert torch.equal(encode(storage, torch.zeros(shape)).decode(), torch.zeros(shape))


def test_bits_are_packed_by_row_with_the_least_significant_first():
    values = torch.zeros(2, 3, 3)
    values[0, 0, 0] = values[0, 2, 2] = values[1, 0, 2] = 1
    bits = encode(BITS, values)
    assert bits.parts["bits"].tolist() == [[1, 1], [4, 0]]
    assert torch.equal(bits.decode(), values)


@pytest.mark.parametrize("shape", [(7,), (4, 6), (3, 4, 5)])
def test_factored_means_are_exact_at_rank_one_and_maxima_never_too_small(shape):
    product = torch.tensor(1e-12)
    for length in shape:
        product = product[..., None] * randn(length).abs()
    torch.testing.assert_close(encode(FACTORED, product).decode(), product, atol=0, rtol=1e-5)
    values = randn(*shape).abs()
    assert (encode(FACTORED_MAXIMA, values).decode() >= values).all()


@pytest.mark.parametrize(
    ("storage", "reduce"), [(FACTORED, torch.mean), (FACTORED_MAXIMA, torch.amax)]
)
def test_factors_that_are_gathered_in_chunks_are_those_of_the_whole(storage, reduce, monkeypatch):
    monkeypatch.setattr(refs, "row_chunks", partial(refs.row_chunks, elements=70))
    values = randn(11, 5, 6).abs()
    expected = [reduce(values, others) for others in ((1, 2), (0, 2), (0, 1))]
    torch.testing.assert_close(list(encode(storage, values).parts.values()), expected)
    lazy = container_type(storage).encode_lazily(storage, refs.MemoryRef(values))
    torch.testing.assert_close([ref.read() for ref in lazy.values()], expected)


def test_factors_are_taken_on_the_device_of_the_values():
    assert encode(FACTORED, torch.empty(4, 6, device="meta")).decode().is_meta


@pytest.mark.parametrize("size", [1, 2, 7, 16])
def test_both_routes_give_the_orthonormal_dct(size):
    matrix = dct_matrix(size, torch.float32, torch.device("cpu"))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    for inverse, factor in ((False, matrix.T), (True, matrix)):
        transform = fast_dct(size, inverse, matrix.dtype, matrix.device)
        by_fft = transform.shuffled(randn(5, size))[:, transform.places]
        torch.testing.assert_close(by_fft, randn(5, size) @ factor)


@pytest.mark.parametrize("basis", ["dct2", "dct3"])
@pytest.mark.parametrize("shape", [(500, 384), (385, 500), (389, 389)])
def test_a_long_transform_keeps_what_the_matrix_product_would(shape, basis, monkeypatch):
    monkeypatch.setattr(lowrank, "_BAND_ELEMENTS", 30_000)  # several bands, and a short last one
    by_fft = encode(low_rank(9, basis), randn(*shape))
    monkeypatch.setattr(lowrank, "_FFT_FROM", 1000)
    torch.testing.assert_close(by_fft.parts, encode(low_rank(9, basis), randn(*shape)).parts)


@pytest.mark.parametrize("wide", [False, True])
def test_low_rank_finds_the_cosines_of_a_matrix(wide):
    values = randn(20, 2) @ dct_matrix(8, torch.float32, torch.device("cpu"))[[2, 5]]
    values = values.T if wide else values
    stored = encode(low_rank(2), values)
    assert stored.indices.tolist() == [2, 5]
    torch.testing.assert_close(stored.decode(), values)


def test_low_rank_is_exact_above_full_rank():
    torch.testing.assert_close(encode(low_rank(99), randn(4, 3, 2)).decode(), randn(4, 3, 2))


@pytest.mark.parametrize("storage", [low_rank(3), sparse_window(8, 0.25)])
@pytest.mark.parametrize("index", [-30000, 30000])
def test_hostile_indices_stay_inside_the_tensor(storage, index):
    stored = encode(storage, randn(5, 11))
    stored.parts["indices"].fill_(index)
    assert stored.decode().isfinite().all()


def test_nibbles_put_the_earlier_element_high_and_err_by_half_a_level():
    stored = encode(four_bit(4), torch.tensor([0.0, 15.0, 3.2, 6.8, 2.0]))
    assert stored.parts["codes"].tolist() == [0x0F, 0x37, 0]
    assert stored.decode().tolist() == [0, 15, 3, 7, 2]
    values = randn(700, 501)
    error = encode(four_bit(1000), values).decode() - values
    assert error.abs().max() <= (values.max() - values.min()) / 30


def test_a_window_keeps_a_share_of_each_block():
    values = randn(2, 250).bfloat16().float()
    decoded = encode(sparse_window(100, 0.07), values).decode()
    for block, original in zip(decoded.split(100, 1), values.split(100, 1), strict=True):
        count = math.ceil(7 * block.shape[1] / 100)
        assert (block != 0).sum(1).tolist() == [count, count]
        assert torch.equal(block.abs().topk(count).values, original.abs().topk(count).values)
