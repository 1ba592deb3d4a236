"""`ro.declare`, and the facts that our own classes declare."""

import pytest
import torch
from click.testing import CliRunner

import resilient_optim as ro
from examples.custom_optimizer import RMSprop
from resilient_optim.cli import main
from resilient_optim.declarations import registry
from tests.others import assert_go_on_alike, library, loaded, saved, strict
from tests.support import assert_same, state_of

pytestmark = strict
PADAM = library("pytorch_optimizer.PAdam")


@pytest.fixture(autouse=True)
def _undeclared_afterwards(monkeypatch):
    registry.by_marks(())
    # The manual's snippet declares a class too, and may have run in this process.
    others = {k: v for k, v in registry._DECLARED.items() if not k.startswith("pytorch_optimizer")}
    monkeypatch.setattr(registry, "_DECLARED", others)


def adam(shape, group):
    first, second = group["betas"]
    return {
        "exp_avg": ro.Slot(ro.Role.AVERAGE, 1, first, bias_corrected=True),
        "exp_avg_sq": ro.Slot(ro.Role.AVERAGE, 2, second, True, fill=ro.Fill.LARGEST),
    }


@pytest.mark.parametrize("declared_first", [True, False])
def test_a_declaration_gives_growth_and_conversion(declared_first, tmp_path):
    def declare():
        ro.declare("pytorch_optimizer.PAdam", adam, counter="step", moments=(1, 2), scaling="norm")

    declared_first and declare()
    first = saved(tmp_path / "a", PADAM)
    before = state_of(*first[::-1])["1.weight"]["exp_avg_sq"]
    if not declared_first:
        with pytest.warns(ro.ResilientOptimWarning, match="is reset"):
            loaded(tmp_path / "a", PADAM, outputs=68, migrate=True)
        with pytest.raises(ro.MismatchError, match="not known to be a plain average"):
            ro.convert(tmp_path / "a", tmp_path / "b", optimizer="AdamW")
        declare()
    model, optimizer, _ = loaded(tmp_path / "a", PADAM, outputs=68, migrate=True)
    grown = optimizer.state[model[1].weight]["exp_avg_sq"]
    assert_same(grown, torch.cat([before, before.max().expand(4, 64)]))
    ro.convert(tmp_path / "a", tmp_path / "b", optimizer="AdamW")
    converted = ro.read_state(tmp_path / "b")["1.weight"]
    assert converted["step"] == 5
    assert_same(converted["exp_avg_sq"], before)
    assert_go_on_alike(first, loaded(tmp_path / "a", PADAM, hyperparameters="current"))


def test_a_declared_wrapper_grows_too(tmp_path):
    from pytorch_optimizer import Lookahead

    def build(params):
        return Lookahead(torch.optim.AdamW(params), k=3)

    ro.declare(Lookahead, {"slow_params": ro.Slot(ro.Role.WEIGHTS, fill=ro.Fill.WEIGHTS)})
    old, first = saved(tmp_path, build)
    model, optimizer, _ = loaded(tmp_path, build, outputs=68, migrate=True)
    wanted = torch.cat([first.state[old[1].weight]["slow_params"], model[1].weight[64:]])
    assert_same(optimizer.state[model[1].weight]["slow_params"], wanted)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["Prodigy"], {}, "class or its full name"),
        ([ro.Lion], {}, "declares itself"),
        (["a.B", ["exp_avg"]], {}, "slots must be"),
        (["a.B"], {"moments": 2}, "moments must be"),
        (["a.B"], {"scaling": "root"}, "scaling must be"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, options, cause):
    with pytest.raises(ro.InvalidArgumentError, match=cause):
        ro.declare(*arguments, **options)


@pytest.mark.parametrize(
    ("slots", "cause"),
    [({"exp_avg": 1}, "no resilient_optim.Slot"), (lambda s, g: g["beta"], "option 'beta'")],
)
def test_bad_slots_are_named(slots, cause, tmp_path):
    ro.declare("pytorch_optimizer.PAdam", slots)
    with pytest.raises(ro.InvalidArgumentError, match=cause):
        saved(tmp_path, PADAM)


@pytest.mark.parametrize(
    "name", ["resilient_optim.Lion", "prodigyopt.Prodigy", "pytorch_optimizer.Yogi"]
)
def test_a_subclass_resumes_from_its_parent(name, tmp_path):
    class Mine(type(library(name)([torch.ones(1)]))):
        pass

    assert_go_on_alike(saved(tmp_path, library(name)), loaded(tmp_path, Mine))


def test_a_custom_optimizer_converts_both_ways(tmp_path):
    model, optimizer = saved(tmp_path / "a", lambda params: RMSprop(params, alpha=0.999))
    ro.convert(tmp_path / "a", tmp_path / "b", optimizer="AdamW")
    target = ["--optimizer", "examples.custom_optimizer:RMSprop", "--set", "alpha=0.999"]
    result = CliRunner().invoke(main, ["convert", f"{tmp_path}/b", f"{tmp_path}/c", *target])
    assert result.exit_code == 0, result.output
    wanted = state_of(optimizer, model)["0.weight"]["square_avg"]
    assert_same(ro.read_state(tmp_path / "b")["0.weight"]["exp_avg_sq"], wanted)
    assert_same(ro.read_state(tmp_path / "c")["0.weight"]["square_avg"], wanted)


def test_nothing_converts_to_a_class_whose_slots_may_not_be_all(tmp_path):
    ro.declare("pytorch_optimizer.PAdam", adam, moments=(1, 2))
    saved(tmp_path, torch.optim.AdamW)
    with pytest.raises(ro.MismatchError, match="does not follow from averages"):
        loaded(tmp_path, PADAM, migrate=True)
