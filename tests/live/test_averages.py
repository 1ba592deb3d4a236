"""Averages of the weights follow their weights; other copies of a model stay as they were saved."""

import copy
import runpy
import warnings
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from diffusers.training_utils import EMAModel
from ema_pytorch import EMA
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage

import resilient_optim as ro
from tests.support import Net, assert_same, everything, shake

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
Warned = ro.ResilientOptimWarning
# The package itself imports torchvision, which these classes do not need.
TIMM = runpy.run_path(Path(find_spec("timm").origin).parent / "utils/model_ema.py")


class Average:
    """One library's average: the extra itself, its update, and its tensors by the model's names."""

    def __init__(self, kind, model, names=None):
        self.kind, self.model = kind, model
        self.names = names or [name for name, _ in model.named_parameters()]
        self.extra = {
            "diffusers": lambda: EMAModel(self.params(), decay=0.8),
            "torch": lambda: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)),
            "ema-pytorch": lambda: EMA(model, beta=0.8, update_after_step=0, update_every=1),
            "timm 2": lambda: TIMM["ModelEmaV2"](model, 0.8),
            "timm 3": lambda: TIMM["ModelEmaV3"](model, 0.8),
            "deepcopy": lambda: copy.deepcopy(model),
            "dict": lambda: {n: model.get_parameter(n).detach().clone() for n in self.names},
            "list": lambda: [param.detach().clone() for param in self.params()],
        }[kind]()

    def params(self):
        return [self.model.get_parameter(name) for name in self.names]

    def tensors(self):
        if self.kind in ("diffusers", "list"):
            listed = getattr(self.extra, "shadow_params", self.extra)
            return dict(zip(self.names, listed, strict=True))
        if self.kind == "dict":
            return dict(self.extra)
        module = getattr(self.extra, "ema_model", getattr(self.extra, "module", self.extra))
        return {name: param.data for name, param in module.named_parameters()}

    def update(self):
        if self.kind == "diffusers":
            self.extra.step(self.params())
        elif self.kind == "torch":
            self.extra.update_parameters(self.model)
        elif hasattr(self.extra, "update") and self.kind != "dict":
            self.extra.update(*[self.model] * self.kind.startswith("timm"))
        else:
            for name, tensor in self.tensors().items():
                tensor.lerp_(self.model.get_parameter(name).data, 0.2)

    def count(self):
        names = ("optimization_step", "n_averaged", "step")
        return next((int(getattr(self.extra, n)) for n in names if hasattr(self.extra, n)), None)


KINDS = ["diffusers", "torch", "ema-pytorch", "timm 2", "timm 3", "deepcopy", "dict", "list"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def stack(names="abc"):
    return nn.Sequential(OrderedDict((name, nn.Linear(32, 32)) for name in names))


def trained(folder, average, model=None, **options):
    """Train and save. Returns a copy of the averages."""
    model = model or average.model
    optimizer = ro.AdamW(model, lr=3e-3)
    for _ in range(5):
        shake(model, optimizer, 1)
        average.update()
    ro.save(folder, optimizer, model, extras={"ema": average.extra}, **options)
    return copy.deepcopy(average.tensors())


def load(folder, model, extra, **options):
    options = {"migrate": True} | options
    return ro.load(folder, ro.AdamW(model), model, extras={"ema": extra}, **options)


def rearranged(model, **sources):
    """A stack of the given layers of `model`; None is a new layer."""
    layers = (
        (name, copy.deepcopy(getattr(model, source)) if source else nn.Linear(32, 32))
        for name, source in sources.items()
    )
    return nn.Sequential(OrderedDict(layers))


def with_rows(model, rows, added=0):
    model = copy.deepcopy(model)
    for leaf, param in list(model.c.named_parameters()):
        values = torch.cat([param.data[rows], torch.randn(added, *param.shape[1:])])
        setattr(model.c, leaf, nn.Parameter(values))
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_an_unedited_resume_is_exact(tmp_path, kind):
    first, second = Average(kind, Net()), Average(kind, Net())
    saved = trained(tmp_path, first)
    report = load(tmp_path, second.model, second.extra, migrate=False)
    assert_same(second.tensors(), saved)
    assert second.count() == first.count() and "extras" not in " ".join(report.notes)
    for each in (first, second):
        each.update()
    assert_same(second.tensors(), first.tensors())
    load(tmp_path, first.model, first.extra)  # a rollback
    assert_same(first.tensors(), saved)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "layers",
    [
        {"c": "c", "a": "a", "b": "b"},
        {"a": "b", "b": "a", "c": "c"},
        {"x": "a", "y": "b", "z": "c"},
        {"a": None, "b": "a", "c": "b", "d": "c"},
    ],
    ids=["reordered", "swapped", "renamed", "inserted"],
)
def test_averages_follow_their_layers(tmp_path, kind, layers):
    first = Average(kind, stack())
    saved = trained(tmp_path, first)
    second = Average(kind, rearranged(first.model, **layers))
    weights = copy.deepcopy(second.model.state_dict())
    load(tmp_path, second.model, second.extra)
    expected = {
        n: saved[layers[n[0]] + n[1:]] if layers[n[0]] else weight for n, weight in weights.items()
    }
    assert_same(second.tensors(), expected)
    assert_same(second.model.state_dict(), weights)
    assert second.count() == first.count()
    second.update()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "added"),
    [(list(range(32)), 8), (list(range(31, -1, -1)), 0), (list(range(1, 32, 2)), 0)],
    ids=["grown", "permuted", "pruned"],
)
def test_averages_follow_their_rows(tmp_path, kind, rows, added):
    first = Average(kind, stack())
    saved = trained(tmp_path, first)
    second = Average(kind, with_rows(first.model, rows, added))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some rows or columns")
        load(tmp_path, second.model, second.extra)
    for name, param in second.model.c.named_parameters("c"):
        saved[name] = torch.cat([saved[name][rows], param.data[len(rows) :]])
    assert_same(second.tensors(), saved)


@pytest.mark.parametrize("kind", ["diffusers", "torch", "ema-pytorch", "dict"])
def test_a_new_model_in_another_order_or_under_rules(tmp_path, kind):
    saved = trained(tmp_path, Average(kind, stack()))
    second = Average(kind, stack("cab"))
    load(tmp_path, second.model, second.extra, migrate=False)
    assert_same(second.tensors(), saved)
    third = Average(kind, stack())
    load(tmp_path, third.model, third.extra, migrate=ro.Rules(rename={"a": "b", "b": "a"}))
    names = {"a": "b", "b": "a", "c": "c"}
    assert_same(third.tensors(), {names[n[0]] + n[1:]: value for n, value in saved.items()})


@pytest.mark.parametrize("kind", ["diffusers", "torch", "ema-pytorch", "dict"])
def test_a_dropped_average_is_named(tmp_path, kind):
    first = Average(kind, stack())
    saved = trained(tmp_path, first)
    second = Average(kind, rearranged(first.model, a="a", c="c"))
    with pytest.warns(Warned) as caught:
        report = load(tmp_path, second.model, second.extra)
    assert sum("averages of b.weight, b.bias are dropped" in str(w.message) for w in caught) == 1
    assert "extras['ema']" in report.lost
    assert_same(second.tensors(), {n: value for n, value in saved.items() if n[0] != "b"})


@pytest.mark.parametrize(
    "names",
    [
        ["b.weight", "b.bias"],
        ["a.weight", "c.weight"],
        ["c.bias", "c.weight", "b.bias", "b.weight", "a.bias", "a.weight"],
    ],
)
def test_a_list_of_some_parameters_or_in_an_order_of_its_own(tmp_path, names):
    saved = trained(tmp_path, Average("diffusers", stack(), names))
    second = Average("diffusers", stack("cba"), sorted(names))
    load(tmp_path, second.model, second.extra)
    assert_same(second.tensors(), saved)


def test_the_weights_that_an_average_put_aside_follow_too(tmp_path):
    model = stack()
    optimizer, ema = ro.AdamW(model, lr=3e-3), ExponentialMovingAverage(model.parameters(), 0.8)
    for _ in range(5):
        shake(model, optimizer, 1)
        ema.update()
    with ema.average_parameters():
        pass
    ro.save(tmp_path, optimizer, model, extras={"ema": ema})
    load(tmp_path, model, unedited := ExponentialMovingAverage(model.parameters(), 0.8))
    torch.testing.assert_close(unedited.state_dict(), ema.state_dict(), rtol=0, atol=0)
    edited = rearranged(model, a=None, b="a", c="b", d="c")
    new = ExponentialMovingAverage(edited.parameters(), 0.8)
    report = load(tmp_path, edited, new)
    torch.testing.assert_close(new.shadow_params[2:], ema.shadow_params, rtol=0, atol=0)
    torch.testing.assert_close(new.collected_params, list(edited.parameters()), rtol=0, atol=0)
    assert len(set(report.notes)) == len(report.notes)


def test_a_list_of_the_trainable_parameters(tmp_path):
    def build(model, frozen):
        model.requires_grad_().get_submodule(frozen).requires_grad_(False)
        return Average(
            "diffusers", model, [n for n, p in model.named_parameters() if p.requires_grad]
        )

    first = build(stack(), "a")
    saved = trained(tmp_path, first)
    second = build(stack(), "c")
    with pytest.warns(Warned) as caught:
        load(tmp_path, second.model, second.extra)
    told = " ".join(str(each.message) for each in caught)
    assert "c.weight, c.bias are dropped" in told and "a.weight, a.bias start from" in told
    loaded = dict(first.model.a.named_parameters("a"))
    assert_same(second.tensors(), loaded | {n: saved[n] for n in ("b.weight", "b.bias")})


@pytest.mark.parametrize("kind", ["diffusers", "torch", "dict"])
def test_an_average_of_one_module_beside_its_frozen_twin(tmp_path, kind):
    student = stack()
    teacher = copy.deepcopy(student).requires_grad_(False)
    saved = trained(tmp_path, Average(kind, student), nn.ModuleDict({"t": teacher, "s": student}))
    second = Average(kind, rearranged(student, a="b", b="a", c="c"))
    models = {"t": teacher, "s": second.model}
    optimizer = ro.AdamW(second.model)
    ro.load(tmp_path, optimizer, models, extras={"ema": second.extra}, migrate=True)
    names = {"a": "b", "b": "a", "c": "c"}
    assert_same(second.tensors(), {names[n[0]] + n[1:]: value for n, value in saved.items()})


@pytest.mark.parametrize("kind", ["dict", "list", "torch"])
def test_the_live_tensors_are_filled_in_place(tmp_path, kind):
    saved = trained(tmp_path, Average(kind, stack()))
    second = Average(kind, stack("cba"))
    held = second.tensors()
    load(tmp_path, second.model, second.extra)
    assert_same(held, saved)
    assert [t.data_ptr() for t in held.values()] == [
        t.data_ptr() for t in second.tensors().values()
    ]


def test_averages_keep_their_dtype_and_a_cast_is_told(tmp_path):
    saved = trained(tmp_path, Average("diffusers", stack()))
    second = Average("diffusers", stack())
    second.extra.to(dtype=torch.float64)
    assert "float32 to float64" in " ".join(load(tmp_path, second.model, second.extra).notes)
    assert_same(second.tensors(), {name: value.double() for name, value in saved.items()})
    second.extra.to(dtype=torch.bfloat16)
    with pytest.warns(Warned, match="float32 to bfloat16"):
        load(tmp_path, second.model, second.extra)
    assert_same(second.tensors(), {name: value.bfloat16() for name, value in saved.items()})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_averages_stay_on_the_gpu(tmp_path, kind):
    first = Average(kind, stack().cuda())
    saved = trained(tmp_path, first)
    second = Average(kind, with_rows(first.model.cpu(), list(range(32)), 8).cuda())
    load(tmp_path, second.model, second.extra)
    for name, param in second.model.c.named_parameters("c"):
        saved[name] = torch.cat([saved[name], param.data[32:]])
    assert_same(second.tensors(), saved)
    second.update()


@pytest.mark.parametrize("kind", ["diffusers", "torch", "ema-pytorch", "dict"])
def test_a_failed_load_changes_nothing(tmp_path, kind):
    first = Average(kind, stack())
    optimizer = ro.AdamW(first.model)
    shake(first.model, optimizer)
    first.update()
    ro.save(tmp_path, optimizer, first.model, extras={"ema": first.extra, "z": nn.Linear(2, 2)})
    second = Average(kind, stack("cab"))
    optimizer = ro.AdamW(second.model)
    averages = copy.deepcopy(second.tensors())
    extras = {"ema": second.extra, "z": nn.Linear(2, 3)}
    rest, count = everything(optimizer, second.model), second.count()
    with pytest.raises(ro.MismatchError, match="'z'"):
        ro.load(tmp_path, optimizer, second.model, extras=extras)
    assert_same(second.tensors(), averages)
    assert_same(everything(optimizer, second.model), rest)
    assert second.count() == count


def test_the_online_model_in_an_average_obeys_the_weights_argument(tmp_path):
    first = Average("ema-pytorch", stack())
    saved = trained(tmp_path, first)
    second = Average("ema-pytorch", stack())
    mine = copy.deepcopy(second.model.state_dict())
    load(tmp_path, second.model, second.extra, weights=False)
    assert_same(second.model.state_dict(), mine)
    assert_same(second.tensors(), saved)

    first.model.c.reset_parameters()
    third = Average("ema-pytorch", first.model)
    head = copy.deepcopy(dict(first.model.c.named_parameters("c")))
    with pytest.warns(Warned):
        load(tmp_path, third.model, third.extra, weights="keep_changed")
    assert_same(dict(third.model.c.named_parameters("c")), head)
    assert_same(third.tensors(), saved | head)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: rearranged(model, a="b", b="a", c="c"),
        lambda model: rearranged(model, a=None, b="a", c="b", d="c"),
        lambda model: with_rows(model, list(range(31, -1, -1))),
        lambda model: with_rows(model, list(range(32)), 8),
    ],
)
@pytest.mark.parametrize("related", [False, True])
def test_a_teacher_or_a_discriminator_is_loaded_as_it_was_saved(tmp_path, edit, related):
    model = stack()
    teacher = copy.deepcopy(model) if related else stack()
    optimizer = ro.AdamW(model)
    shake(model, optimizer)
    ro.save(tmp_path, optimizer, model, extras={"ema": teacher})
    for other in (stack(), copy.deepcopy(teacher)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*right for a teacher")
            report = load(tmp_path, edit(model), other)
        assert len(report.warnings) == related
        assert_same(other.state_dict(), teacher.state_dict())


@pytest.mark.parametrize(
    "keys", [lambda name: name.replace(".", "_"), lambda name: len(name) * ord(name[0])]
)
def test_an_average_under_unknown_keys_warns_only_after_an_edit(tmp_path, keys):
    def build(model):
        return {keys(name): param.detach().clone() for name, param in model.named_parameters()}

    model = stack()
    ro.save(tmp_path, ro.AdamW(model), model, extras={"ema": build(model)})
    load(tmp_path, model, build(model))
    edited = rearranged(model, a="b", b="a", c="c")
    with pytest.warns(Warned, match="does not follow"):
        load(tmp_path, edited, build(edited), migrate=ro.Rules(rename={"a": "b", "b": "a"}))


def test_an_average_from_before_the_edit_or_one_not_passed_warns(tmp_path):
    first = Average("dict", stack())
    trained(tmp_path, first)
    edited = with_rows(first.model, list(range(31, -1, -1)))
    for extras in ({"ema": first.extra}, {"ema": {}}, {}):
        with pytest.warns(Warned, match="does not follow"):
            ro.load(tmp_path, ro.AdamW(edited), edited, extras=extras, migrate=True)


def test_a_list_whose_values_show_nothing(tmp_path):
    first = Average("diffusers", stack())
    first.update = lambda: [t.fill_(i) for i, t in enumerate(first.extra.shadow_params)]
    saved = trained(tmp_path, first)
    second = Average("diffusers", stack("cab"))
    with pytest.warns(Warned, match="order of the saved parameters, unverified"):
        load(tmp_path, second.model, second.extra)
    assert_same(second.tensors(), saved)

    del first.extra.shadow_params[::2]
    ro.save(
        tmp_path, ro.AdamW(first.model), first.model, extras={"ema": first.extra}, overwrite=True
    )
    third = Average("diffusers", stack())
    with pytest.raises(ro.MismatchError, match="cannot be told"):
        load(tmp_path, third.model, third.extra)


@pytest.mark.parametrize("kind", ["diffusers", "torch"])
def test_a_checkpoint_without_weights_and_a_load_without_a_model(tmp_path, kind):
    saved = trained(tmp_path, Average(kind, stack()), weights=False)
    second = Average(kind, stack("cab"))
    ro.load(tmp_path, ro.AdamW(second.model), extras={"ema": second.extra}, weights=False)
    assert_same(second.tensors(), saved)


@pytest.mark.parametrize("kind", ["diffusers", "torch", "dict"])
def test_offline_migration_says_that_it_leaves_an_average(tmp_path, kind):
    first = Average(kind, stack())
    trained(tmp_path / "a", first)
    assert not ro.migrate(tmp_path / "a", tmp_path / "b", model=first.model).warnings
    edited = with_rows(first.model, list(range(32)), 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = ro.migrate(tmp_path / "a", tmp_path / "c", model=edited)
    assert "extras['ema'] seems to hold a copy of the weights" in " ".join(report.warnings)
