"""A resumed run is the run: the same bits as if it had never stopped."""

import copy
import io
import uuid

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resilient_optim as ro
from tests.checkpoint.resumable_job import KINDS, job
from tests.others import ADAM_HAS_BOTH_DECAYS, needs_muon
from tests.support import Net, actions, assert_same, everything, python, state_of, train

STOCK = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
}
VARIANTS = {
    "amsgrad": lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "tensor-lr": lambda p: torch.optim.AdamW(p, lr=torch.tensor(1e-3), foreach=False),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "centered": lambda p: torch.optim.RMSprop(p, momentum=0.5, centered=True),
}
if hasattr(torch.optim, "Muon"):
    VARIANTS["Muon"] = lambda p: torch.optim.Muon([q for q in p if q.ndim == 2])


class Undeclared(torch.optim.Optimizer):
    """Keeps state of every kind, in all the places where other people's optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["drift"] = group.get("drift", torch.zeros(2)) + 1
            for param in group["params"]:
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                state["signs"] = state.get("signs", 0) + param.grad.sign().to(torch.int8)
                state["norms"] = [*state.get("norms", ()), param.grad.norm()]
                scale = state["count"] + self.calls + self.state["total"] + group["drift"][0]
                param -= group["lr"] * state["signs"] * sum(state["norms"]) / scale

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        super().load_state_dict(state_dict)


def tensors_in(checkpoint):
    return {k: v for file in checkpoint.glob("*.safetensors") for k, v in load_file(file).items()}


def test_twenty_steps_equal_ten_a_new_process_and_ten_more(tmp_path):
    for name in KINDS:
        job(name, 20, save=tmp_path / name / "straight")
        job(name, 10, save=tmp_path / name / "half")
    python("-m", "tests.checkpoint.resumable_job", tmp_path)
    for name in KINDS:
        straight = tensors_in(tmp_path / name / "straight")
        assert straight["embed_tokens.weight"].dtype == torch.bfloat16
        assert_same(tensors_in(tmp_path / name / "resumed"), straight)


@pytest.mark.parametrize("name", [*STOCK, *VARIANTS, "undeclared"])
def test_other_optimizers_resume_by_name_in_another_order(name):
    kind = {**STOCK, **VARIANTS, "undeclared": Undeclared}[name]
    url = f"memory://{uuid.uuid4().hex}"
    model, other = Net("abc"), Net("cab")
    optimizer, second = kind(list(model.parameters())), kind(list(other.parameters()))
    train(model, optimizer)
    ro.save(url, optimizer, model)
    train(model, optimizer)

    assert actions(ro.load(url, second, other)) == {}
    train(other, second)
    assert_same(other.state_dict(), model.state_dict())
    for (_, old), (_, new) in zip(
        sorted(model.named_parameters()), sorted(other.named_parameters()), strict=True
    ):
        kinds = [
            {key: getattr(value, "dtype", type(value)) for key, value in state.items()}
            for state in (optimizer.state.get(old, {}), second.state.get(new, {}))
        ]
        assert kinds[0] == kinds[1]


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, VARIANTS["momentum"]])
def test_sparse_state_resumes(kind, tmp_path):
    def run(load):
        model = nn.Embedding(9, 4, sparse=True)
        optimizer = kind(list(model.parameters()))
        for step in range(ro.load(tmp_path, optimizer, model).step if load else 0, 4):
            optimizer.zero_grad()
            model(torch.randint(9, (5,))).square().sum().backward()
            optimizer.step()
            if step == 1:
                ro.save(tmp_path, optimizer, model, step=2)
        return model.weight

    assert_same(run(False), run(True))


def test_lbfgs_resumes_but_refuses_another_order(tmp_path):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.arange(8)).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)

    models = [Net("ab"), Net("ab"), Net("ba")]
    first, second, third = (torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=3) for m in models)
    step(models[0], first)
    ro.save(tmp_path, first, models[0])
    ro.load(tmp_path, second, models[1])
    step(models[0], first)
    step(models[1], second)
    assert_same(models[1].state_dict(), models[0].state_dict())
    with pytest.raises(ro.MismatchError, match="flat history"):
        ro.load(tmp_path, third, models[2])


@pytest.mark.parametrize("kind", [ro.Adam8bit, torch.optim.AdamW])
def test_saving_and_inspecting_change_nothing(kind, tmp_path):
    def run(watched):
        torch.manual_seed(0)
        model = Net().bfloat16()
        optimizer = kind(model.parameters())
        for step in range(3):
            if watched:
                ro.save(tmp_path, optimizer, model, overwrite=True, state_format="8bit")
                ro.inspect(tmp_path)
                optimizer.state_dict()
                for slots in ro.named_state(optimizer, model).values():
                    slots["exp_avg"].zero_()
                assert step or not optimizer.state
            train(model, optimizer, 1)
        return everything(optimizer, model)

    assert_same(run(True), run(False))


def test_a_checkpoint_from_before_the_first_step_resumes(tmp_path):
    model, other = Net("abc"), Net("cba")
    optimizer, second = ro.Adam8bit(model), ro.Adam8bit(other)
    train(other, second)
    ro.save(tmp_path, optimizer, model)
    train(model, optimizer)
    assert ro.load(tmp_path, second, other).step == 0
    train(other, second)
    assert_same(state_of(second), state_of(optimizer))


@needs_muon
def test_several_optimizers(tmp_path):
    def build():
        model = Net()
        matrices = [model.a.weight, model.b.weight]
        rest = [p for p in model.parameters() if all(p is not m for m in matrices)]
        return model, {"muon": torch.optim.Muon(matrices), "adam": ro.Adam8bit(rest)}

    model, optimizers = build()
    for optimizer in optimizers.values():
        train(model, optimizer)
    ro.save(tmp_path, optimizers, model)
    other, again = build()
    assert actions(ro.load(tmp_path, again, other)) == {}
    assert_same(state_of(again, other), state_of(optimizers, model))
    with pytest.warns(ro.ResilientOptimWarning, match="'adam' was not asked for"):
        ro.load(tmp_path, again["muon"], other)
    with pytest.raises(ro.MismatchError, match="'sgd' was not saved"):
        ro.load(tmp_path, again | {"sgd": torch.optim.SGD(other.parameters())}, other)


@pytest.mark.parametrize("old", ["fp32", "bf16", "8bit"])
@pytest.mark.parametrize("new", ["fp32", "bf16", "8bit"])
def test_a_change_of_precision_needs_no_migration_and_is_reported(old, new, tmp_path):
    model = Net()
    optimizer, second = ro.AdamW(model, state_format=old), ro.Adam8bit(model, state_format=new)
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    entry = ro.load(tmp_path, second, model).entries["a.weight"]
    assert (entry.action, entry.detail) == (
        ("kept", "") if old == new else ("converted", f"{old} to {new}")
    )
    assert second.param_groups[0]["state_format"] == new
    for slot, values in state_of(optimizer)["a.weight"].items():
        assert (state_of(second)["a.weight"][slot] - values).norm() <= 0.05 * values.norm()


@pytest.mark.parametrize("kinds", [(torch.optim.Adam, ro.AdamW), (ro.AdamW, torch.optim.Adam)])
def test_our_adam_and_torchs_resume_from_each_other(kinds, tmp_path):
    model, other = Net("a"), Net("a")
    model.norm = other.norm = nn.Identity()
    optimizer = kinds[0](model.parameters(), weight_decay=0.3, amsgrad=True)
    second = kinds[1](other.parameters())
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    train(model, optimizer)
    if kinds[1] is torch.optim.Adam and not ADAM_HAS_BOTH_DECAYS:
        with pytest.raises(ro.MismatchError, match="decoupled_weight_decay=True"):
            ro.load(tmp_path, second, other)
        second = torch.optim.AdamW(other.parameters())
    ro.load(tmp_path, second, other)
    train(other, second)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_fp32_state_of_bf16_weights_stays_fp32(tmp_path):
    model = Net().bfloat16()
    optimizer = ro.AdamW(model)
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    for load in (
        lambda o: ro.load(tmp_path, o, model),
        lambda o: o.load_state_dict(optimizer.state_dict()),
    ):
        second = ro.AdamW(model)
        load(second)
        assert_same(second.state[model.a.weight], optimizer.state[model.a.weight])


def test_stock_state_follows_a_change_of_dtype_with_a_report(tmp_path):
    model, other = Net(), Net().bfloat16()
    optimizer, second = (torch.optim.AdamW(m.parameters(), fused=True) for m in (model, other))
    train(model, optimizer)
    ro.save(tmp_path, optimizer, model)
    report = ro.load(tmp_path, second, other)
    assert report.entries["a.weight"].action == report.weights["a.weight"].action == "converted"
    assert second.state[other.a.weight]["exp_avg"].dtype == torch.bfloat16


def test_channels_last_state_keeps_the_layout_that_fused_kernels_assume(tmp_path):
    def run(load):
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(ro.load(tmp_path, optimizer, model).step if load else 0, 2):
            optimizer.zero_grad()
            model(torch.randn(2, 3, 5, 5)).square().sum().backward()
            optimizer.step()
            if step == 0:
                ro.save(tmp_path, optimizer, model)
        return model.weight

    assert_same(run(False), run(True))


class TestStateDict:
    @staticmethod
    def through_a_file(optimizer):
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        return torch.load(file, weights_only=True)

    def test_matches_by_name(self):
        model, other = Net("abc"), Net("cab")
        optimizer, second = ro.Adam8bit(model), ro.Adam8bit(other)
        train(model, optimizer)
        saved = self.through_a_file(optimizer)
        assert set(saved) == {"state", "param_groups"}
        assert all(isinstance(key, int) for key in saved["state"])
        second.load_state_dict(saved)
        assert_same(second.state[other.a.weight], optimizer.state[model.a.weight])
        assert second.optim_steps == 3

    def test_shares_no_memory_with_its_source(self):
        model = Net()
        optimizer, second = ro.Adam8bit(model), ro.Adam8bit(model)
        train(model, optimizer)
        second.load_state_dict(optimizer.state_dict())
        before = state_of(second)
        train(model, optimizer)
        assert_same(state_of(second), before)

    @pytest.mark.parametrize("unnamed", [0, 1])
    def test_falls_back_to_position_only_if_every_shape_agrees(self, unnamed):
        def build(side, **options):
            model = Net(**options)
            return model, ro.Adam8bit(model.parameters() if side == unnamed else model)

        (model, optimizer), (other, second) = build(0), build(1)
        train(model, optimizer)
        assert "by position" in str(second.load_state_dict(self.through_a_file(optimizer)))
        assert_same(state_of(second, other), state_of(optimizer, model))
        with pytest.raises(ro.MismatchError, match=r"position 0  saved \(20, 32\)"):
            build(1, vocabulary=21)[1].load_state_dict(optimizer.state_dict())

    def test_follows_the_migrate_argument(self):
        model, other = Net(), Net(vocabulary=24)
        optimizer = ro.Adam8bit(model)
        train(model, optimizer)
        with pytest.raises(ro.MismatchError, match="embed.weight"):
            ro.Adam8bit(other).load_state_dict(optimizer.state_dict())
        with pytest.warns(ro.ResilientOptimWarning, match="1 resized"):
            ro.Adam8bit(other, migrate=True).load_state_dict(optimizer.state_dict())

    def test_takes_torchs_own(self):
        model = Net()
        optimizer, second = torch.optim.AdamW(model.parameters(), lr=0.02), ro.AdamW(model)
        train(model, optimizer)
        second.load_state_dict(optimizer.state_dict())
        assert_same(state_of(second), state_of(optimizer, model))
        assert second.param_groups[0]["lr"] == 0.02

    def test_trusts_string_ids_over_stale_names(self):
        model, other = Net("abc"), Net("cab")
        optimizer, second = ro.Adam8bit(model), ro.Adam8bit(other)
        train(model, optimizer)
        saved = optimizer.state_dict()
        (group,) = saved["param_groups"]
        saved["state"] = {group["param_names"][i]: state for i, state in saved["state"].items()}
        group["params"] = second.param_groups[0]["param_names"]
        second.load_state_dict(saved)
        assert_same(state_of(second), state_of(optimizer))

    def test_fires_the_hooks(self):
        optimizer, fired = ro.AdamW(Net()), []
        for hook in (
            "state_dict_pre",
            "state_dict_post",
            "load_state_dict_pre",
            "load_state_dict_post",
        ):
            getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: fired.append(hook))
        optimizer.load_state_dict(optimizer.state_dict())
        assert len(fired) == len(set(fired)) == 4

    def test_refuses_damage_and_stays_as_it_was(self):
        model = Net()
        optimizer = ro.Adam8bit(model)
        train(model, optimizer)
        saved, before = copy.deepcopy(optimizer.state_dict()), everything(optimizer, model)
        saved["state"][1]["exp_avg::scales"] = torch.ones(3)
        for bad in (saved, model.state_dict()):
            with pytest.raises(ro.CorruptCheckpointError):
                optimizer.load_state_dict(bad)
        assert_same(everything(optimizer, model), before)
