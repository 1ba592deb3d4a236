"""Optimizers and wrappers that nobody declared."""

import enum
import importlib.util
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim import SGD, AdamW, Optimizer

import resilient_optim as ro
from resilient_optim.schema.plain import Tagged
from resilient_optim.tensors.portable import from_portable
from tests.others import assert_go_on_alike, fit, library, loaded, net, saved, strict
from tests.support import assert_same, everything, state_of
from tools.campaigns.optimizers import RESUMES, judge

pytestmark = strict


def timm_lookahead(params):
    """Loaded by itself, since the package's top level needs torchvision."""
    folder = Path(importlib.util.find_spec("timm").origin).parent
    spec = importlib.util.spec_from_file_location("lookahead", folder / "optim" / "lookahead.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Lookahead(AdamW(params), k=3)


def lookahead(params, inner=AdamW):
    return library("pytorch_optimizer.Lookahead", k=3)(inner(params))


def galore(params):
    params = list(params)
    low_rank = {"rank": 8, "update_proj_gap": 7, "scale": 1, "proj_type": "std"}
    groups = [{"params": [p for p in params if p.ndim == 2]} | low_rank]
    groups += [{"params": [p for p in params if p.ndim == 1]}]
    return library("galore_torch.GaLoreAdamW", no_deprecation_warning=True)(groups)


class Phase(enum.Enum):
    EARLY, LATE = range(2)


class Marked(torch.Tensor):
    pass


class Memory:
    def __init__(self, param):
        self.total, self.phase = torch.zeros_like(param).as_subclass(Marked), Phase.EARLY


class Scattered(Optimizer):
    """It keeps something in every place that people do."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "gain": 1.0})
        self.calls, self.by_id, self.random = 0, {}, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        noise = torch.rand((), generator=self.random)
        for group in self.param_groups:
            group["gain"] *= 0.9
            for param in group["params"]:
                memory = self.state[param].setdefault((0, "a/*"), Memory(param))
                assert type(memory.total) is Marked and isinstance(memory.phase, Phase)
                memory.total += param.grad
                last = self.by_id.get(id(param), 0)
                self.by_id[id(param)] = param.grad.clone()
                update = memory.total.as_subclass(torch.Tensor) + last * noise
                param -= group["lr"] * group["gain"] / self.calls * update


class Hidden(Optimizer):
    """Only its `state_dict` shows its state."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        held = {"scale": 1.0, "sums": {}}
        self.hidden = lambda: held

    @torch.no_grad()
    def step(self):
        held = self.hidden()
        held["scale"] *= 0.9
        for index, param in enumerate(self.param_groups[0]["params"]):
            held["sums"][index] = held["sums"].get(index, 0) + param.grad
            param -= 0.1 * held["scale"] * held["sums"][index]

    def state_dict(self):
        state = {index: {"sum": total} for index, total in self.hidden()["sums"].items()}
        return super().state_dict() | {"state": state, "scale": self.hidden()["scale"]}

    def load_state_dict(self, saved):
        sums = {index: state["sum"] for index, state in saved["state"].items()}
        self.hidden().update(scale=saved["scale"], sums=sums)


class Both:
    """Two optimizers as one, with no base class."""

    def __init__(self, params):
        params = list(params)
        self.all = [AdamW(p for p in params if p.ndim == 2)]
        self.all += [SGD((p for p in params if p.ndim == 1), 0.1, 0.9)]
        self.param_groups = [group for each in self.all for group in each.param_groups]

    def step(self):
        for each in self.all:
            each.step()

    def zero_grad(self):
        pass


UNDECLARED = {
    "timm": timm_lookahead,
    "Lookahead": lookahead,
    "Lookahead of ours": lambda params: lookahead(params, ro.AdamW),
    "Lookahead of bitsandbytes": lambda p: lookahead(p, library("bitsandbytes.optim.AdamW8bit")),
    "GaLore": galore,
    "SOAP": library("heavyball.SOAP", lr=1e-3),
    "AdEMAMix": library("bitsandbytes.optim.AdEMAMix8bit"),
    "Yogi": library("pytorch_optimizer.Yogi"),
    "Scattered": Scattered,
    "Hidden": Hidden,
    "Both": Both,
}


@pytest.mark.parametrize("name", UNDECLARED)
@pytest.mark.parametrize("policy", ["saved", "current"])
def test_it_resumes_by_name(name, policy, tmp_path):
    first = saved(tmp_path, UNDECLARED[name])
    second = loaded(tmp_path, UNDECLARED[name], backwards=True, hyperparameters=policy)
    assert second[2].counts() == {"kept": 4}
    assert_go_on_alike(first, second)


@pytest.mark.parametrize("name", UNDECLARED)
def test_it_rolls_back(name, tmp_path):
    first = saved(tmp_path / "a", UNDECLARED[name])
    model, optimizer = saved(tmp_path / "b", UNDECLARED[name], steps=8)
    ro.load(tmp_path / "a", optimizer, model, hyperparameters="current")
    assert_go_on_alike(first, (model, optimizer))


@pytest.mark.parametrize("name", ["timm", "GaLore", "SOAP", "AdEMAMix", "Yogi", "Hidden"])
def test_it_loads_its_own_file(name, tmp_path):
    model, optimizer = saved(tmp_path / "ours", UNDECLARED[name])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    assert_go_on_alike((model, optimizer), loaded(tmp_path / "a.pt", UNDECLARED[name]))


@pytest.mark.parametrize(
    "name",
    ["Ranger21", "SPAM", "Magma", "GSAM", "ScheduleFreeWrapper", "DAdaptAdam", "Kron"],
)
def test_the_campaign_finds_nothing_wrong(name):
    verdicts = {k: outcome.verdict for k, outcome in judge(f"pytorch_optimizer.{name}").items()}
    assert [verdicts[scenario] for scenario in RESUMES] == ["exact"] * 4
    assert set(verdicts.values()) <= {"exact", "warned", "refused", "n/a"}


def test_a_table_within_one_entry_of_the_state_resumes_and_cannot_grow():
    verdicts = {k: outcome.verdict for k, outcome in judge("pytorch_optimizer.TRAC").items()}
    assert [verdicts[k] for k in ("saved", "current", "grown")] == ["exact", "exact", "refused"]


def test_the_campaign_sees_a_wrong_load():
    def load(url, optimizer, model, real=ro.load, **options):
        report = real(url, optimizer, model, **options)
        state, one, other = optimizer.state, model["first"].weight, model["second"].weight
        state[one], state[other] = state[other], state[one]
        return report

    with mock.patch.object(ro, "load", load):
        assert {each.verdict for each in judge("torch.optim.AdamW").values()} == {"SILENTLY WRONG"}


def test_options_follow_the_policy_and_progress_does_not(tmp_path):
    saved(tmp_path / "a", Scattered)
    optimizer = loaded(tmp_path / "a", lambda p: Scattered(p, 0.5), hyperparameters="current")[1]
    assert (optimizer.param_groups[0]["lr"], optimizer.calls) == (0.5, 5)
    assert optimizer.param_groups[0]["gain"] == pytest.approx(0.9**5)
    saved(tmp_path / "b", galore)
    for policy, rank in (("saved", 8), ("current", 4)):
        optimizer = galore((model := net()).parameters())
        optimizer.param_groups[0]["rank"] = 4
        ro.load(tmp_path / "b", optimizer, model, hyperparameters=policy)
        assert optimizer.param_groups[0]["rank"] == rank


def test_an_argument_that_a_step_writes_draws_a_warning(tmp_path):
    saved(tmp_path, build := library("pytorch_optimizer.ASGD"))
    with pytest.warns(ro.ResilientOptimWarning, match="lr, theta may be an option or"):
        loaded(tmp_path, build, hyperparameters="current")


def test_a_grown_wrapper_keeps_the_inner_state_and_starts_from_the_loaded_weights(tmp_path):
    before = state_of(*saved(tmp_path, lookahead)[::-1])["1.weight"]["exp_avg"]
    with pytest.warns(ro.ResilientOptimWarning, match="1.weight.*reset"):
        model, optimizer, _ = loaded(tmp_path, lookahead, outputs=68, migrate=True)
    assert_same(optimizer.optimizer.state[model[1].weight]["exp_avg"][:64], before)
    assert_same(optimizer.state[model[1].weight]["slow_params"], model[1].weight)


@pytest.mark.parametrize(("old", "new"), [(lookahead, AdamW), (AdamW, lookahead)])
def test_a_wrapper_that_comes_or_goes_is_a_migration(old, new, tmp_path):
    before = state_of(*saved(tmp_path, old)[::-1])["0.weight"]["exp_avg"]
    with pytest.raises(ro.MismatchError, match="Lookahead"):
        loaded(tmp_path, new)
    with pytest.warns(ro.ResilientOptimWarning):
        model, optimizer, report = loaded(tmp_path, new, migrate=True)
    assert_same(state_of(optimizer, model)["0.weight"]["exp_avg"], before)
    assert ("kept" in report.counts()) == (old is AdamW)


def test_another_librarys_class_of_the_same_name_is_refused(tmp_path):
    saved(tmp_path, library("pytorch_optimizer.SOAP"))
    with pytest.raises(ro.MismatchError, match="cannot use"):
        loaded(tmp_path, UNDECLARED["SOAP"])


def test_state_by_position_resumes_only_in_its_order(tmp_path):
    class Listed(SGD):
        def step(self):
            self.last = [param.grad.clone() for param in self.param_groups[0]["params"]]

    first = saved(tmp_path, Listed)[1]
    assert_same(dict(enumerate(loaded(tmp_path, Listed)[1].last)), dict(enumerate(first.last)))
    with pytest.raises(ro.MismatchError, match="by position"):
        loaded(tmp_path, Listed, backwards=True)


def test_a_refusal_by_its_own_load_changes_nothing(tmp_path):
    class Picky(Hidden):
        def load_state_dict(self, saved):
            if saved["scale"] < 0.7:
                raise ValueError("too far")
            super().load_state_dict(saved)

    saved(tmp_path, Hidden)
    fit(model := net(1), optimizer := Picky(model.parameters(), lr=0.3), range(2))
    before = everything(optimizer, model)
    with pytest.raises(ro.MismatchError, match="too far"):
        ro.load(tmp_path, optimizer, model)
    assert_same(everything(optimizer, model), before)


def test_what_cannot_be_stored_is_refused_or_warned_of(tmp_path):
    class Counting(SGD):
        def step(self):
            self.count = iter(range(3))

    class Holding(Scattered):
        def state_dict(self):
            return super().state_dict() | {"count": iter(range(3))}

    with pytest.raises(ro.UnstorableValueError, match="count"):
        saved(tmp_path, Holding)
    saved(tmp_path, Counting)
    with pytest.warns(ro.ResilientOptimWarning, match="may not resume exactly.*count"):
        loaded(tmp_path, Counting)


def test_saved_bytes_never_reach_the_optimizers_own_unpickling(tmp_path):
    model, optimizer = saved(tmp_path / "a", UNDECLARED["SOAP"])
    optimizer.precond_schedule = 0.25
    ro.save(tmp_path / "b", optimizer, model)
    theirs = optimizer.state_dict()["heavyball"]["precond_schedule"]
    with (
        mock.patch.object(pickle, "loads", wraps=pickle.loads) as loads,
        pytest.warns(ro.ResilientOptimWarning, match="precond_schedule.*might unpickle"),
    ):
        loaded(tmp_path / "b", UNDECLARED["SOAP"])
    assert theirs not in [call.args[0] for call in loads.call_args_list]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"tempfile.{tempfile.TemporaryDirectory.__name__}", "more than plain data"),
        ("torch.nn.modules.linear.Linear", "more than plain data"),
        ("antigravity.Thing", "import it first"),
    ],
)
def test_only_plain_objects_of_optimizers_packages_are_built(name, cause):
    with pytest.raises(ro.UnsupportedFormatError, match=cause):
        from_portable(Tagged("object", [name, {}]))


class Noisy(AdamW):
    """Its generator is made in the first step."""

    def __init__(self, params):
        super().__init__(params)
        self.random = None

    def step(self):
        self.random = self.random or torch.Generator().manual_seed(0)
        super().step()


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("kind", [Noisy, AdamW, ro.AdamW])
def test_the_state_of_an_object_that_is_not_here_is_left_with_a_warning(kind, low_memory, tmp_path):
    before = saved(tmp_path, Noisy)[1]
    with pytest.warns(ro.ResilientOptimWarning, match="state of its random. .* no such object"):
        model, after, _ = loaded(tmp_path, kind, low_memory=low_memory)
    assert set(after.state) == set(model.parameters())
    pair = (each.state[each.param_groups[0]["params"][0]]["exp_avg"] for each in (after, before))
    assert_same(*pair)
