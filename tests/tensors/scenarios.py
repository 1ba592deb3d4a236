"""What must hold on a GPU, on the stand-in device. `test_stand_in.py` names this file to pytest."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import resilient_optim as ro
from resilient_optim.containers import lowrank
from resilient_optim.kernels import micro_adam
from tests.support import OURS, actions, assert_same, everything, shake, state_of
from tests.tensors.stand_in import CUDA, counts, host, room_for

pytestmark = pytest.mark.filterwarnings("ignore::resilient_optim.ResilientOptimWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mlp = nn.Embedding(70, 64), nn.Linear(64, 80)
        self.o_proj, self.conv = nn.Linear(80, 64), nn.Conv2d(8, 16, 3)

    def edit(self):
        """Add tokens, and keep some neurons in another order."""
        old, kept = self.embed.weight.detach(), torch.randperm(80, device="cpu")[:72]
        self.embed.weight = nn.Parameter(torch.cat([old, torch.randn(8, 64).to(old)]))
        self.mlp.weight = nn.Parameter(self.mlp.weight.detach()[kept])


def build(name, model):
    if name == "stock":
        return torch.optim.AdamW(model.parameters())
    return ro.AdamMini(model, dim=64, n_heads=4) if name == "AdamMini" else getattr(ro, name)(model)


def trained(name, steps=2, make=Model):
    model = make().to(CUDA, torch.bfloat16)
    optimizer = build(name, model)
    shake(model, optimizer, steps)
    optimizer.zero_grad()
    return optimizer, model


def stack():
    return nn.Sequential(nn.Embedding(64, 260), *(nn.Linear(260, 260) for _ in range(16)))


def size_of(optimizer):
    return sum(t.nbytes for s in optimizer.state.values() for t in s.values() if t.is_cuda)


def on_host(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), value)


def host_copy(optimizer, model):
    return on_host(everything(optimizer, model))


def devices(optimizer):
    return {t.device for s in optimizer.state.values() for t in s.values() if t.ndim}


@pytest.fixture(params=["explicit", "default_device"])
def mode(request):
    with torch.device(CUDA) if request.param == "default_device" else nullcontext():
        yield


@pytest.mark.parametrize("name", [*OURS, "stock"])
@pytest.mark.usefixtures("mode")
def test_a_run_resumes_exactly_and_follows_an_edit(name, tmp_path):
    optimizer, model = trained(name)
    with ro.CheckpointManager(tmp_path, optimizer, model) as run:
        run.save(1)
    saved = host_copy(optimizer, model)
    for low_memory in False, True:
        second, other = trained(name, 0)
        assert actions(ro.load(tmp_path, second, other, low_memory=low_memory)) == {}
        assert_same(host_copy(second, other) | {"groups": ""}, saved | {"groups": ""})
        assert devices(second) == {CUDA}
    second.load_state_dict(optimizer.state_dict())
    assert_same(on_host(state_of(second, other)), saved["state"])

    model.edit()
    loaded = build(name, model)
    reports = ro.load(tmp_path, loaded, model, migrate=True), ro.rebind(optimizer, model)
    assert [report.entries["embed.weight"].action for report in reports] == ["resized"] * 2
    assert_same(on_host(state_of(loaded, model)), on_host(state_of(optimizer, model)))
    for each in loaded, optimizer:
        shake(model, each, 1)
        assert devices(each) == {CUDA}


@pytest.mark.usefixtures("mode")
def test_state_is_converted_merged_and_read(tmp_path):
    optimizer, model = trained("AdamW")
    ro.save(tmp_path / "a", optimizer, model)
    ro.save(tmp_path / "narrow", optimizer, model, state_format="8bit")
    ro.convert(tmp_path / "a", tmp_path / "converted", state="8bit")
    ro.convert(tmp_path / "a", tmp_path / "factored", state="factored")
    ro.merge([tmp_path / "a"] * 2, tmp_path / "merged", mode="average")
    read = {n: ro.read_state(tmp_path / n) for n in ("a", "narrow", "converted", "merged")}
    assert_same(read["converted"], read["narrow"])
    assert_same(read["merged"]["mlp.weight"]["exp_avg"], read["a"]["mlp.weight"]["exp_avg"])
    assert ro.inspect(tmp_path / "factored", stats=True)["step"] == 2
    other = ro.Automagic(model)
    assert set(actions(ro.load(tmp_path / "a", other, model, migrate=True)).values()) == {
        "converted"
    }
    shake(model, other, 1)


@pytest.mark.parametrize("name", OURS)
def test_a_step_never_waits(name):
    optimizer, model = trained(name)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    before = counts["waits"]
    optimizer.step()
    assert counts["waits"] == before


def test_state_dict_waits_once():
    optimizer, _ = trained("Adam8bit", make=stack)
    expected = optimizer.state_dict()["param_groups"]
    before = counts["waits"]
    assert optimizer.state_dict()["param_groups"] == expected
    assert counts["waits"] == before + 1


@pytest.mark.parametrize("name", ["AdamW", "stock"])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_load_that_runs_out_of_memory_changes_nothing(name, has_state, tmp_path):
    optimizer, model = trained(name, make=stack)
    ro.save(tmp_path, optimizer, model, extras={"seen": {"steps": 2}})
    needed = size_of(optimizer)
    optimizer, model = trained(name, 0, stack)
    if has_state:  # of one layer
        model[1].weight.grad = torch.ones_like(model[1].weight)
        optimizer.step()
    before, extras = host_copy(optimizer, model), {"seen": {"steps": 0}}
    with room_for(needed // 2), pytest.raises(torch.OutOfMemoryError):
        ro.load(tmp_path, optimizer, model, extras=extras)
    assert_same(host_copy(optimizer, model), before)
    assert devices(optimizer) <= {CUDA} and extras == {"seen": {"steps": 0}}
    shake(model, optimizer, 1)


@pytest.mark.parametrize("name", ["Adam8bit", "stock"])
@pytest.mark.parametrize("low_memory", [False, True])
def test_a_rollback_needs_no_room_for_a_second_state(name, low_memory, tmp_path):
    optimizer, model = trained(name, make=stack)
    ro.save(tmp_path, optimizer, model)
    saved = host_copy(optimizer, model)
    shake(model, optimizer, 1)
    with room_for(size_of(optimizer) // 8):
        ro.load(tmp_path, optimizer, model, low_memory=low_memory)
    assert_same(host_copy(optimizer, model), saved)


@pytest.mark.parametrize("name", ["Adam8bit", "stock"])
def test_rebind_copies_only_what_it_changes(name):
    optimizer, model = trained(name, make=stack)
    before, old = on_host(state_of(optimizer, model)), model[0].weight.detach()
    model[0].weight = nn.Parameter(torch.cat([old, torch.randn(8, 260).to(old)]))
    with room_for(100), pytest.raises(torch.OutOfMemoryError):
        ro.rebind(optimizer, model)
    with room_for(size_of(optimizer) // 4):
        assert actions(ro.rebind(optimizer, model)) == {"0.weight": "resized"}
    after = on_host(state_of(optimizer, model))
    assert_same(after | {"0.weight": 0}, before | {"0.weight": 0})


class Assigning:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


@pytest.mark.parametrize("passed", ["filled", "empty"])
def test_extras_come_back_on_their_devices(passed, tmp_path):
    optimizer, model = trained("AdamW")

    def values(fill):
        return [torch.full((3,), fill, device=CUDA), (torch.full((2,), fill),)]

    ema = {name: param.detach().clone() for name, param in model.named_parameters()}
    saved = {"plain": {"k": values(1.0)}, "object": Assigning(values(1.0)), "ema": ema}
    ro.save(tmp_path, optimizer, model, extras=saved | {"unasked": values(1.0)})
    extras = {"plain": {}, "object": Assigning(None), "ema": {}}
    if passed == "filled":
        extras = {"plain": {"k": values(0.0)}, "object": Assigning(values(0.0)), "ema": dict(ema)}
    report = ro.load(tmp_path, optimizer, model, extras=extras)
    for there, (here,) in extras["plain"]["k"], extras["object"].values, report.extras["unasked"]:
        assert (there.device, there.tolist()) == (CUDA, [1, 1, 1])
        assert (here.device.type, here.tolist()) == ("cpu", [1, 1])
    assert {tensor.device for tensor in extras["ema"].values()} == {CUDA}

    model = Model().bfloat16()
    report = ro.load(tmp_path, ro.AdamW(model), model)
    assert report.extras["unasked"][0].is_cpu


@pytest.mark.parametrize("width", [130, 183, 257, 366])
def test_pinned_memory_is_close_to_what_is_copied_and_is_given_back(width, tmp_path):
    optimizer, model = trained("Adam8bit", make=lambda: nn.Linear(width, width))
    copied = size_of(optimizer) + sum(param.nbytes for param in model.parameters())
    with ro.CheckpointManager(tmp_path, optimizer, model) as run:
        for step in 1, 2:
            shake(model, optimizer, 1)
            run.save(step)
            saved = host_copy(optimizer, model)
            shake(model, optimizer, 1)
            assert copied <= counts["pinned"] <= 1.1 * copied
    assert counts["pinned"] == 0
    ro.load(tmp_path, optimizer, model)
    assert_same(host_copy(optimizer, model), saved)


def test_a_save_goes_on_if_memory_cannot_be_pinned(tmp_path, monkeypatch):
    def refusing(*size, pin_memory=False, empty=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*size, **options)

    optimizer, model = trained("Adam8bit")
    monkeypatch.setattr(torch, "empty", refusing)
    with ro.CheckpointManager(tmp_path, optimizer, model) as run, pytest.warns(match="pinned"):
        run.save(1)
    assert_same(ro.read_weights(tmp_path), on_host(model.state_dict()))


def test_a_frozen_base_is_copied_once_and_again_when_it_changes(tmp_path):
    optimizer, model = trained(
        "Adam8bit", make=lambda: stack()[:-1].requires_grad_(False).append(nn.Linear(260, 8))
    )
    layer, copied = model[3].weight.nbytes, []
    with ro.CheckpointManager(tmp_path, optimizer, model) as run:
        for step in range(1, 5):
            if step == 3:
                model[3].weight.data[100, 7] += 1  # which no version counter sees
            before = counts["to_host"]
            run.save(step)
            run.wait()
            copied.append(round((counts["to_host"] - before) / layer))
            assert counts["pinned"] < layer / 4
            assert_same(ro.read_weights(tmp_path), on_host(model.state_dict()))
    assert copied == [15, 0, 1, 0]


def test_capture_in_a_graph_is_refused(monkeypatch):
    optimizer, model = trained("Adam8bit")
    model.mlp.weight.grad = torch.ones_like(model.mlp.weight)
    before = host_copy(optimizer, model)
    monkeypatch.setattr(host, "capturing", True)
    with pytest.raises(ro.InvalidArgumentError, match="CUDA graph"):
        optimizer.step()
    assert_same(host_copy(optimizer, model), before)


def test_the_generator_is_saved_when_the_model_is_offloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    model = Model()
    host.generator.fill_(1)
    ro.save(tmp_path, optimizer := ro.AdamW(model), model)
    host.generator.fill_(2)
    ro.load(tmp_path, optimizer, model)
    assert host.generator.unique().tolist() == [1]


def test_trion_takes_bf16_wherever_it_was_built(tmp_path, monkeypatch):
    from resilient_optim.algos import trion

    seen = []
    monkeypatch.setattr(trion, "newton_schulz", lambda x, _, to, *a, **k: seen.append(to) or x)
    model = Model()
    shake(model, optimizer := ro.Trion(model), 1)
    ro.save(tmp_path, optimizer, model)
    assert set(seen) == {torch.float32}
    seen.clear()
    ro.load(tmp_path, optimizer := ro.Trion(model.to(CUDA)), model)
    shake(model, optimizer, 1)
    assert set(seen) == {torch.bfloat16}


@pytest.mark.parametrize("basis", lowrank.BASES)
def test_a_long_cosine_transform_is_no_dense_product(basis, monkeypatch):
    values = torch.randn(400, 384)
    results = []
    monkeypatch.delattr(lowrank, "_basis")
    for device in "cpu", CUDA:
        held = ro.LowRank.zeros(lowrank.low_rank(4, basis), values.shape, torch.device(device))
        held.fit(values.to(device), backend="torch")
        results.append(on_host(held.parts))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("alpha", [0.0, 0.3, -2.0])
def test_micro_adams_check_trusts_a_right_kernel(alpha, monkeypatch):
    """The CPU's kernel has the bits of Triton's, and stands for it."""
    step = micro_adam.micro_adam_step

    def on_cpu(grads, states, *, backend, **options):
        if backend == "torch":
            return step(grads, states, backend=backend, **options)
        grads, states = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.held, (grads, states)
        )
        return [change.to(CUDA) for change in step(grads, states, backend="numba", **options)]

    monkeypatch.setattr(micro_adam, "micro_adam_step", on_cpu)
    assert micro_adam._agrees(32768, alpha, CUDA)
