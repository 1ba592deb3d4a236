"""Every fused backend computes what the torch path does, so state moves freely between them."""

import pytest
import torch

from resilient_optim.kernels import dispatch
from resilient_optim.kernels.probe import SampleContainer, sample
from resilient_optim.kernels.program import MASTER_CODECS
from resilient_optim.kernels.reduction import Reduction
from resilient_optim.kernels.update import Outer, Update
from tests.kernels.targets import (
    CPU,
    NOT_FINITE,
    SPECIAL,
    assert_identical,
    cbrt_rule,
    copy_rule,
    mixed,
    on_every_target,
    parts,
    reducing,
    run_fused,
    scaled,
    sprinkle,
)

pytestmark = on_every_target
SHAPES = [(1, 1), (3, 7), (2, 31), (5, 33), (2, 256), (3, 257), (2, 3, 100), (11, 520), (1, 1027)]


def work(dtype, shape, device, values=None, bits="", banded=False):
    update = sample(mixed(dtype, bits)._replace(banded=banded), [0.25], shape, device)
    if values is not None:
        torch.manual_seed(1)
        sprinkle(update.grad, values)
    return update._replace(offset=(1 << 32) + 5)


def assert_agree(ours, theirs):
    """To the bit, but for the weights: torch's square root is not always correctly rounded."""
    first = len(ours.weight.parts)
    assert_identical(parts(ours)[first:], parts(theirs)[first:])
    actual, expected = ours.weight.decode().cpu(), theirs.weight.decode()
    close = torch.isclose(actual, expected, rtol=1e-6, atol=1e-10, equal_nan=True)
    assert (~close).sum() <= (close.numel() // 1000 if ours.weight.rounds else 0)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("float32", ""), ("bfloat16", ""), ("float16", ""), ("bfloat16", "4"), ("float16+16", "4")],
)
def test_odd_sizes_and_special_gradients_in_one_batch(target, dtype, bits):
    cases = [(shape, None) for shape in SHAPES]
    cases += [((3, 300), SPECIAL), ((3, 300), NOT_FINITE), ((2, 35), torch.zeros(70))]
    ours = [work(dtype, shape, target.device, values, bits) for shape, values in cases]
    theirs = [work(dtype, shape, CPU, values, bits) for shape, values in cases]
    assert len(run_fused(ours, target)) <= 2
    dispatch.run(theirs, "torch")
    for pair in zip(ours, theirs, strict=True):
        assert_agree(*pair)


@pytest.mark.parametrize("bits", ["", "4"])
def test_bands_of_any_width(target, bits):
    shapes = [(300, 1), (130, 2), (90, 3), (70, 4), (33, 8), (43, 13), (32, 16), (9, 3, 3, 3)]
    cases = [(shape, None) for shape in [*shapes, (7, 40), (5, 127), (3, 128), (2, 12)]]
    cases += [((20, 16), SPECIAL), ((21, 13), NOT_FINITE)]
    ours = [work("float32", shape, target.device, values, bits, True) for shape, values in cases]
    theirs = [work("float32", shape, CPU, values, bits, True) for shape, values in cases]
    assert len(run_fused(ours, target)) == 1
    dispatch.run(theirs, "torch")
    for pair in zip(ours, theirs, strict=True):
        assert_agree(*pair)


@pytest.mark.parametrize("codec", MASTER_CODECS)
def test_master_weights_over_the_whole_range(target, codec):
    sweep = torch.linspace(0, 0x7F7FFFFF, 1501, dtype=torch.float64).int().view(torch.float32)
    values = torch.cat([sweep, -sweep, SPECIAL, NOT_FINITE]).to(target.device)
    for rule in copy_rule, keep_rule:
        ours, theirs = (SampleContainer(codec, values.flip(0)) for _ in range(2))
        run_fused([Update(rule, ours, values, {}, {}, 7)], target)
        dispatch.run([Update(rule, theirs, values, {}, {}, 7)], "torch")
        assert_identical(list(ours.parts.values()), list(theirs.parts.values()))


def keep_rule(weight, grad):
    return weight * 0.75


@pytest.mark.parametrize("shift", [64, 1])
@pytest.mark.parametrize("variant", [("", False), ("4", True)])
def test_nothing_is_written_outside_a_tensor_at_any_alignment(target, shift, variant):
    for shape in [(3, 7), (19, 16)] if variant[1] else [(3, 7), (2, 260)]:
        update, fences = work("float32", shape, target.device, None, *variant), []
        for stored in (update.weight, *update.states.values()):
            for name, part in stored.parts.items():
                room = part.new_full((shift + part.numel() + 300,), 77)
                stored.parts[name] = room[shift:-300].view(part.shape).copy_(part)
                fences += room[:shift], room[-300:]
        run_fused([update], target)
        assert all((fence == 77).all() for fence in fences)
        dispatch.run([expected := work("float32", shape, CPU, None, *variant)], "torch")
        assert_agree(update, expected)


def test_tensors_that_are_not_contiguous(target):
    ours, expected = (work("float32", (6, 40), target.device) for _ in range(2))
    ours.weight.parts["0"] = ours.weight.parts["0"].T.contiguous().T
    ours = ours._replace(grad=ours.grad.repeat_interleave(2, 1)[:, ::2])
    dispatch.run([ours], target.backend)
    run_fused([expected], target)
    assert_identical(parts(ours), parts(expected))


def test_an_operand_of_the_wrong_length_is_an_error_not_a_wild_read(target):
    update = work("float32", (6, 40), target.device)
    before = [part.clone() for part in parts(update)]
    update.operands["rate"] = Outer(torch.ones(6), torch.ones(39), "mul")
    with pytest.raises(RuntimeError, match="39"):
        dispatch.run([update], target.backend)
    assert_identical(parts(update), before)


def test_a_gradient_is_clipped_as_it_is_read(target):
    def cases(device):
        signatures = mixed("bfloat16"), reducing("sum", "max")
        return [sample(s._replace(clips=True), [0.25], (3, 301), device) for s in signatures]

    (update, reduction), expected = cases(target.device), cases(CPU)
    expected = [case._replace(grad=case.grad.float() * case.clip, clip=None) for case in expected]
    run_fused([update], target)
    dispatch.run(expected[:1], "torch")
    assert_agree(update, expected[0])
    sides = dispatch.reduce(reduction, target.backend), dispatch.reduce(expected[1], "torch")
    torch.testing.assert_close(*sides, check_device=False, rtol=1e-4, atol=1e-8)


def test_cube_root_over_the_whole_range(target):
    sweep = torch.linspace(1, 0x7F7FFFFF, 4000, dtype=torch.float64).int().view(torch.float32)
    x = torch.cat([sweep, SPECIAL, NOT_FINITE[:3]]).to(target.device)
    root = SampleContainer("float32", x)
    run_fused([Update(cbrt_rule, root, x, {}, {}, 0)], target)
    expected = (x.double() ** (1 / 3)).float()
    torch.testing.assert_close(root.decode(), expected, rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("hows", [("sum", "max"), ("max", "sum"), (None, "sum")])
def test_reductions(target, hows, monkeypatch):
    reference = dispatch.torch_backend.reduce
    monkeypatch.delattr(dispatch.torch_backend, "reduce")
    for shape in (1,), (37,), (3, 2, 50), (131, 260), (2, 4100), (131, 16), (140, 3), (9, 1):
        reduction = sample(reducing(*hows, "bfloat16"), [], shape, target.device)
        reduction.grad.abs_().neg_()  # so that padding with zeros would show in a maximum
        if shape == (131, 260):
            sprinkle(reduction.grad, NOT_FINITE)
        exact = reference(reduction._replace(grad=reduction.grad.double()))
        expected = tuple(None if side is None else side.float() for side in exact)
        actual = dispatch.reduce(reduction, target.backend)
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 3_000_000), (300_000, 8)])
def test_long_sums_stay_accurate(target, shape):
    if target.interpreted:  # it is slow, and a plain fp32 sum of this length is still far off
        shape = tuple(length // 100 if length > 100 else length for length in shape)
    grad = torch.full(shape, 0.1, dtype=torch.bfloat16, device=target.device)
    scale = Outer(torch.full(shape[:1], 1.1), torch.zeros(shape[1]), "max")
    rows, columns = dispatch.reduce(
        Reduction(scaled, grad, {"scale": scale}, "sum", "sum"), target.backend
    )
    term = grad[0, 0].item() * 1.1
    assert rows[0].item() == pytest.approx(term * shape[1], rel=5e-6)
    assert columns[0].item() == pytest.approx(term * shape[0], rel=5e-6)


def test_work_that_no_kernel_covers_takes_the_torch_path(target):
    update = work("float32", (3, 7), target.device)
    wide = update._replace(grad=update.grad.double())
    empty = work("float32", (0, 7), target.device)
    assert dispatch.run([wide, empty], target.backend) == []
    dispatch.run([expected := work("float32", (3, 7), CPU)], "torch")
    assert_agree(wide, expected)
