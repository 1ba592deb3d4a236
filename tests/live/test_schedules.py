"""After a load the rates are those of a run that had the same schedule from its start."""

import importlib.util
import sys
import warnings
from functools import partial
from unittest import mock

import pytest
import pytorch_warmup
import torch
import transformers
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import lr_scheduler as L
from torch.optim.swa_utils import SWALR
from transformers.optimization import GreedyLR

import resilient_optim as ro
from tests.support import assert_same, everything

pytestmark = pytest.mark.filterwarnings("error::resilient_optim.ResilientOptimWarning")
uncertain = partial(pytest.warns, ro.ResilientOptimWarning)


def import_timms_schedulers():
    """Without the rest of timm, which needs torchvision."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    with mock.patch.dict(sys.modules, timm=package):
        return importlib.import_module("timm.scheduler")


timm = import_timms_schedulers()


class Decay(L.LRScheduler):
    def __init__(self, optimizer, total):
        self.horizon = total
        super().__init__(optimizer)

    def get_lr(self):
        return [base * max(0, 1 - self.last_epoch / self.horizon) for base in self.base_lrs]


class Shaped(L.LRScheduler):
    """Its state_dict holds a function."""

    def __init__(self, optimizer, shape):
        self.shape = shape
        super().__init__(optimizer)

    def get_lr(self):
        return [base * self.shape(self.last_epoch) for base in self.base_lrs]


class Handover(L.LRScheduler):
    """A warm-up that stops counting. Its state_dict holds another scheduler."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (self.last_epoch + 1) / 3 for base in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.after.step()


class Plain:
    """No subclass of torch's."""

    def __init__(self, optimizer, total):
        self.optimizer, self.total, self.n = optimizer, total, 0
        self.bases = [group["lr"] for group in optimizer.param_groups]

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self):
        self.n += 1
        self.set()

    def set(self):
        for group, base in zip(self.optimizer.param_groups, self.bases, strict=True):
            group["lr"] = base * self.total / (self.total + self.n)


class Terse:
    """Has the optimizer under another name, and in its state_dict."""

    def __init__(self, optimizer, total):
        self.opt, self.total, self.n = optimizer, total, 0
        self.bases = [group["lr"] for group in optimizer.param_groups]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self):
        self.n += 1
        for group, base in zip(self.opt.param_groups, self.bases, strict=True):
            group["lr"] = base * max(0, 1 - self.n / self.total)


class Told(Plain):
    def step(self, iteration):
        self.n = iteration
        self.set()


class Driving(Plain):
    def step(self):
        super().step()
        self.optimizer.step()


class Cycles(Plain):
    """It has no count of all its steps."""

    cycle = 1

    def step(self):
        self.n = (self.n + 1) % self.total
        self.cycle += self.n == 0
        self.set()


class Watching(Plain):
    def __init__(self, optimizer, total):
        super().__init__(optimizer, total)
        self.best = float("inf")

    def step(self, loss=None):
        self.best = self.best if loss is None else min(self.best, loss)
        super().step()


class Power:
    def __init__(self, total):
        self.total = total

    def __call__(self, step):
        return 0.5 ** (step / self.total)


def warm_cosine(o, n):
    return L.SequentialLR(o, [L.LinearLR(o, 0.1, total_iters=2), L.CosineAnnealingLR(o, n)], [2])


def rates_of(o, factor):
    return [factor * group["lr"] for group in o.param_groups]


def from_transformers(name, **options):
    return lambda o, n: transformers.get_scheduler(name, o, 2, n, options)


COUNTED = {
    "lambda": lambda o, n: L.LambdaLR(o, lambda step: max(0, 1 - step / n)),
    "lambda object": lambda o, n: L.LambdaLR(o, Power(n)),
    "multiplicative": lambda o, n: L.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "step": lambda o, n: L.StepLR(o, n // 4),
    "multistep": lambda o, n: L.MultiStepLR(o, [n // 4, n // 2]),
    "constant": lambda o, n: L.ConstantLR(o, total_iters=n // 2),
    "linear": lambda o, n: L.LinearLR(o, 1, 0, n),
    "exponential": lambda o, n: L.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: L.PolynomialLR(o, n, 2),
    "cosine": L.CosineAnnealingLR,
    "restarts": lambda o, n: L.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "cyclic": lambda o, n: L.CyclicLR(o, rates_of(o, 1), rates_of(o, 3), n // 2),
    "one cycle": lambda o, n: L.OneCycleLR(o, rates_of(o, 1), n + 8),
    "swa": lambda o, n: SWALR(o, 1e-4, n),
    "sequential": warm_cosine,
    "later milestone": lambda o, n: L.SequentialLR(
        o, [L.LinearLR(o, total_iters=n // 2), L.ExponentialLR(o, 0.9)], [n // 2]
    ),
    "chained": lambda o, n: L.ChainedScheduler([L.ConstantLR(o), L.PolynomialLR(o, n)]),
    "nested": lambda o, n: L.ChainedScheduler([warm_cosine(o, n), L.ExponentialLR(o, 0.9)]),
    "accelerated": lambda o, n: AcceleratedScheduler(warm_cosine(o, n), o, False),
    "transformers linear": from_transformers("linear"),
    "transformers cosine": from_transformers("cosine"),
    "transformers wsd": from_transformers("warmup_stable_decay", num_decay_steps=4),
    "own": Decay,
    "own function": lambda o, n: Shaped(o, lambda step: n / (n + step)),
    "own partial": lambda o, n: Shaped(o, partial(pow, 1 - 1 / n)),
    "own class": Plain,
    "own attribute": Terse,
}
TIMM = {
    "cosine": lambda o, n, **k: timm.CosineLRScheduler(o, n + 1, warmup_t=2, **k),
    "poly": lambda o, n, **k: timm.PolyLRScheduler(o, n + 1, noise_range_t=3, **k),
    "tanh": lambda o, n, **k: timm.TanhLRScheduler(o, n + 1, **k),
    "step": lambda o, n, **k: timm.StepLRScheduler(o, n // 8, 0.5, **k),
}


def tell(scheduler, step):
    scheduler.step(step)
    getattr(scheduler, "step_update", int)(step)


class Run:
    """`rates` has a group for each layer that it names."""

    def __init__(self, make, length, rates=None, advance=lambda s, step: s.step()):
        rates = rates or {"a": 0.01, "b": 0.003}
        self.model = nn.ModuleDict({name: nn.Linear(2, 2) for name in sorted(rates)})
        groups = [{"params": self.model[n].parameters(), "lr": lr} for n, lr in rates.items()]
        self.optimizer = torch.optim.AdamW(groups)
        self.names, self.advance, self.step = list(rates), advance, 0
        made = make(self.optimizer, length)
        self.extras = made if isinstance(made, dict) else {"scheduler": made}

    def train(self, steps):
        """The rate and the momentum of each layer, at each step."""
        history = []
        for _ in range(steps):
            groups = sorted(zip(self.names, self.optimizer.param_groups, strict=True))
            history += [float(x) for _, group in groups for x in (group["lr"], group["betas"][0])]
            for param in self.model.parameters():
                param.grad = torch.ones_like(param)
            self.optimizer.step()
            self.step += 1
            for scheduler in self.extras.values():
                self.advance(scheduler, self.step)
        return history

    def at(self, step):
        self.train(step)
        return self

    def save(self, url, **options):
        ro.save(url, self.optimizer, self.model, extras=self.extras, **options)
        return self

    def load(self, url, policy="current", step=8, **options):
        self.step = step
        options |= {"extras": self.extras, "hyperparameters": policy}
        self.report = ro.load(url, self.optimizer, self.model, **options)
        return self


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("stepped", [0, 3, 12])
def test_a_longer_schedule_with_other_rates_and_groups(name, stepped, tmp_path):
    Run(COUNTED[name], 8).at(8).save(tmp_path)
    build = partial(Run, COUNTED[name], 24, {"b": 0.02, "a": 0.005})
    assert build().at(stepped).load(tmp_path).train(8) == build().at(8).train(8)


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("policy", ["saved", "current"])
def test_an_unchanged_schedule_is_exact_and_reports_nothing(name, policy, tmp_path):
    expected = Run(COUNTED[name], 12).at(8).save(tmp_path).train(6)
    run = Run(COUNTED[name], 12, {"b": 0.003, "a": 0.01}).load(tmp_path, policy)
    assert run.train(6) == expected
    assert policy == "saved" or not run.report.hyperparameters


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("policy", ["saved", "current"])
def test_a_new_group_joins_the_schedule(name, policy, tmp_path):
    Run(COUNTED[name], 12).at(8).save(tmp_path)
    build = partial(Run, COUNTED[name], 12, {"c": 0.5, "b": 0.003, "a": 0.01})
    assert build().load(tmp_path, policy, migrate=True).train(6) == build().at(8).train(6)


@pytest.mark.parametrize("name", ["cosine", "sequential", "one cycle", "own"])
def test_saved_arguments_hold_for_a_new_group_too(name, tmp_path):
    Run(COUNTED[name], 12).at(8).save(tmp_path)
    rates = {"c": 0.5, "b": 0.003, "a": 0.01}
    run = Run(COUNTED[name], 40, rates).load(tmp_path, "saved", migrate=True)
    assert run.train(6) == Run(COUNTED[name], 12, rates).at(8).train(6)


@pytest.mark.parametrize("old", ["cosine", "nested", "transformers linear"])
@pytest.mark.parametrize("new", ["sequential", "one cycle", "chained", "own class"])
def test_another_class_goes_on_from_the_saved_step(old, new, tmp_path):
    Run(COUNTED[old], 8).at(8).save(tmp_path, step=1000)
    assert Run(COUNTED[new], 24).load(tmp_path).train(6) == Run(COUNTED[new], 24).at(8).train(6)


def test_saved_state_for_another_nested_class_is_a_warning(tmp_path):
    Run(warm_cosine, 8).at(8).save(tmp_path)
    with uncertain(match="_schedulers.1 was saved with T_max"):
        Run(COUNTED["later milestone"], 8).load(tmp_path, "saved")


def test_the_report_has_the_arguments_and_rates_that_differ(tmp_path):
    Run(warm_cosine, 6, {"a": 0.01}).at(8).save(tmp_path)
    run = Run(warm_cosine, 12, {"a": 0.01}).load(tmp_path)
    assert {c.name: (c.saved, c.current) for c in run.report.hyperparameters} == {
        "lr": (0, pytest.approx(0.005)),
        "_schedulers.1.T_max": (6, 12),
    }
    assert run.extras["scheduler"].get_last_lr() == [pytest.approx(0.005)]
    assert "T_max was 6" in str(Run(warm_cosine, 12, {"a": 0.01}).load(tmp_path, "saved").report)


@pytest.mark.parametrize("name", ["sequential", "one cycle", "lambda"])
def test_a_tensor_rate_stays_one(name, tmp_path):
    Run(COUNTED[name], 8, {"a": torch.tensor(0.01)}).at(8).save(tmp_path)
    run, whole = (Run(COUNTED[name], 24, {"a": torch.tensor(0.02)}) for _ in range(2))
    assert run.load(tmp_path).train(6) == whole.at(8).train(6)
    assert torch.is_tensor(run.optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("stepped", [0, 13])
def test_fractions_of_an_epoch(length, stepped, tmp_path):
    build = partial(Run, L.CosineAnnealingWarmRestarts, advance=lambda s, step: s.step(step / 5))
    build(1).at(8).save(tmp_path)
    assert build(length).at(stepped).load(tmp_path).train(6) == build(length).at(8).train(6)


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.parametrize("in_epochs", [True, False])
@pytest.mark.parametrize("length", [8, 24])
def test_timm(name, in_epochs, length, tmp_path):
    make = partial(TIMM[name], t_in_epochs=in_epochs)
    Run(make, 8, advance=tell).at(8).save(tmp_path, step=1000)
    build = partial(Run, make, length, {"b": 0.02, "a": 0.005}, tell)
    assert build().load(tmp_path).train(6) == build().at(8).train(6)


def test_timm_by_epochs_of_several_updates(tmp_path):
    build = partial(Run, TIMM["cosine"], advance=lambda s, step: step % 2 or s.step(step // 2))
    build(8).at(8).save(tmp_path / "on")
    build(3).at(8).save(tmp_path / "over")
    expected = build(24).at(8).train(6)
    assert build(24).load(tmp_path / "on").train(6) == expected
    with uncertain(match="fit several .* 4 was used"):
        assert build(24).load(tmp_path / "over").train(6) == expected


def test_timm_with_a_new_group_and_as_a_new_class(tmp_path):
    Run(TIMM["cosine"], 12, advance=tell).at(8).save(tmp_path / "timm")
    Run(warm_cosine, 12).at(8).save(tmp_path / "torch")
    build = partial(Run, TIMM["cosine"], 12, {"c": 0.5, "b": 0.003, "a": 0.01}, tell)
    for saved, policy in (("timm", "saved"), ("timm", "current"), ("torch", "current")):
        run = build().load(tmp_path / saved, policy, migrate=True)
        assert run.train(6) == build().at(8).train(6)
    with uncertain(match="kept no step"):
        run = Run(warm_cosine, 24).load(tmp_path / "timm")
    assert run.train(6) == Run(warm_cosine, 24).at(8).train(6)


@pytest.mark.parametrize(
    "build",
    [
        partial(Run, Told, advance=tell),
        partial(Run, lambda o, n: Handover(o, L.PolynomialLR(o, n))),
    ],
)
def test_other_ways_to_keep_the_step(build, tmp_path):
    build(8).at(8).save(tmp_path, step=1000)
    assert build(24).load(tmp_path).train(6) == build(24).at(8).train(6)
    assert build(24).load(tmp_path, "saved").train(6) == build(8).at(8).train(6)


def test_a_scheduler_that_steps_its_optimizer_does_not_train(tmp_path):
    Run(Driving, 8).at(8).save(tmp_path)
    run = Run(Driving, 24).at(1)
    weights = everything(run.optimizer, run.model)["weights"]
    assert_same(run.load(tmp_path, weights=False).model.state_dict(), weights)
    assert run.train(6) == Run(Driving, 24).at(8).train(6)


def dampened(length, period=4):
    def make(optimizer, length):
        cosine = L.CosineAnnealingLR(optimizer, length)
        return {"warmup": pytorch_warmup.LinearWarmup(optimizer, period), "cosine": cosine}

    def advance(scheduler, step):
        if scheduler is run.extras["warmup"]:
            with scheduler.dampening():
                run.extras["cosine"].step()

    return (run := Run(make, length, advance=advance))


@pytest.mark.parametrize("length", [12, 24])
def test_a_schedule_beside_a_warm_up_that_has_ended(length, tmp_path):
    dampened(12).at(8).save(tmp_path)
    assert dampened(length).load(tmp_path).train(4) == pytest.approx(
        dampened(length).at(8).train(4)
    )


def test_a_warm_up_that_has_recorded_no_rates_is_restored(tmp_path):
    dampened(12).at(8).save(tmp_path)
    (run := dampened(24)).extras["warmup"].lrs = None
    with uncertain(match="restored as it was saved"):
        run.load(tmp_path)


@pytest.mark.parametrize(("before", "now"), [(10, 10), (4, 10)])
def test_a_warm_up_that_goes_on_or_has_changed_is_restored(before, now, tmp_path):
    saved = dampened(12, before).at(8).save(tmp_path)
    with uncertain(match="restored as it was saved, with the saved arguments"):
        run = dampened(24, now).load(tmp_path)
    assert run.train(4) == saved.train(4)


def test_one_that_holds_the_model_is_not_stepped(tmp_path):
    class Pruning(Plain):
        def state_dict(self):
            return {"n": self.n}

    Run(Pruning, 8).at(8).save(tmp_path)
    run = Run(Pruning, 24)
    run.extras["scheduler"].model, run.extras["scheduler"].set = run.model, mock.Mock()
    with uncertain(match="restored as it was saved"):
        run.load(tmp_path)
    assert (run.extras["scheduler"].n, run.extras["scheduler"].set.call_count) == (8, 0)


def flat_loss(scheduler, step):
    scheduler.step(1.0)


PLATEAUS = {
    "torch": lambda o, n: L.ReduceLROnPlateau(o, factor=0.5, patience=n, cooldown=1),
    "greedy": lambda o, n: GreedyLR(o, patience=n, min_lr=0, smooth=True, window_size=3),
}


@pytest.mark.parametrize("name", PLATEAUS)
@pytest.mark.parametrize("stepped", [0, 14])
def test_a_metric_keeps_its_progress_and_reductions(name, stepped, tmp_path):
    build = partial(Run, PLATEAUS[name], advance=flat_loss)
    expected = build(2).at(8).save(tmp_path).train(9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert build(2).at(stepped).load(tmp_path).train(9) == expected
    with uncertain(match="patience has changed"):
        run = build(5).at(stepped).load(tmp_path)
    scheduler = run.extras["scheduler"]
    assert (scheduler.patience, scheduler.best, scheduler.last_epoch) == (5, 1, 8)
    assert run.train(1) == expected[:4]


def test_a_new_rate_replaces_reductions_with_a_warning(tmp_path):
    Run(PLATEAUS["torch"], 2, advance=flat_loss).at(8).save(tmp_path)
    run = Run(PLATEAUS["torch"], 2, {"a": 0.07, "b": 0.03}, flat_loss)
    with uncertain(match="They are now 0.07, 0.03"):
        assert run.load(tmp_path).extras["scheduler"].get_last_lr() == [0.07, 0.03]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_timms_plateau(tmp_path):
    def make(o, n):
        return timm.PlateauLRScheduler(o, patience_t=n, warmup_t=2)

    build = partial(Run, make, 2, advance=lambda s, step: s.step(step, 1.0))
    expected = build().at(8).save(tmp_path).train(1)
    run = build().load(tmp_path)
    assert (run.train(1), run.extras["scheduler"].lr_scheduler.best) == (expected, 1)


@pytest.mark.parametrize(
    "build", [partial(Run, Cycles, 3), partial(Run, Watching, 8, advance=flat_loss)]
)
def test_progress_that_no_replay_reaches_is_kept(build, tmp_path):
    first = build().at(8).save(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = build().load(tmp_path)
    assert run.extras["scheduler"].state_dict() == first.extras["scheduler"].state_dict()
    assert run.train(6) == first.train(6)


def test_two_schedulers_of_one_optimizer(tmp_path):
    def make(o, n):
        return {"warm": L.LinearLR(o, total_iters=10), "decay": L.PolynomialLR(o, n)}

    expected = Run(make, 12).at(8).save(tmp_path).train(6)
    assert Run(make, 12).load(tmp_path).train(6) == expected
    with uncertain(match="step together"):
        assert Run(make, 24).load(tmp_path).train(6) == Run(make, 24).at(8).train(6)


def test_a_schedule_that_ends_before_the_saved_step(tmp_path):
    Run(L.CosineAnnealingLR, 24).at(8).save(tmp_path)
    assert Run(Decay, 5).load(tmp_path).train(1)[0] == 0
    with uncertain(match="fails before the saved step, 8.*Tried to step"):
        run = Run(lambda o, n: L.OneCycleLR(o, 0.1, n), 5).load(tmp_path)
    assert run.extras["scheduler"].last_epoch == 5


def test_a_new_scheduler_on_the_optimizer_of_a_finished_run(tmp_path):
    run = Run(L.CosineAnnealingLR, 8).at(8).save(tmp_path)
    run.extras = {"scheduler": L.CosineAnnealingLR(run.optimizer, 24)}
    assert run.load(tmp_path).train(6) == Run(L.CosineAnnealingLR, 24).at(8).train(6)


def test_a_rollback_says_that_it_overrules_a_rate_set_by_hand(tmp_path):
    run = Run(L.CosineAnnealingLR, 24).at(8).save(tmp_path)
    expected = run.train(4)
    run.optimizer.param_groups[0]["lr"] /= 2
    with uncertain(match="replayed from initial_lr"):
        assert run.load(tmp_path).train(4) == expected


def test_a_replay_longer_than_one_stretch(tmp_path):
    Run(warm_cosine, 8).at(8).save(tmp_path)
    with mock.patch("resilient_optim.live.replay._STRETCH", 3):
        assert Run(warm_cosine, 24).load(tmp_path).train(6) == Run(warm_cosine, 24).at(8).train(6)


def test_an_absurd_step_is_not_replayed(tmp_path):
    run = Run(L.CosineAnnealingLR, 8)
    run.extras["scheduler"].last_epoch = 10**15
    run.save(tmp_path)
    with uncertain(match="cannot be replayed"):
        Run(L.CosineAnnealingLR, 24).load(tmp_path)


@pytest.mark.parametrize("name", ["nested", "one cycle", "own function", "own class"])
def test_a_failed_load_leaves_the_schedule_alone(name, tmp_path):
    first = Run(COUNTED[name], 8).at(8)
    first.extras["unused"] = torch.Generator()
    first.save(tmp_path)
    run, whole = (Run(COUNTED[name], 24, {"a": torch.tensor(0.1), "b": 0.2}) for _ in range(2))
    before, rate = everything(run.at(3).optimizer, run.model), run.optimizer.param_groups[0]["lr"]
    with pytest.raises(ro.ResilientOptimWarning, match="'unused' was not asked for"):
        run.load(tmp_path, step=3)
    assert_same(everything(run.optimizer, run.model), before)
    assert run.optimizer.param_groups[0]["lr"] is rate
    assert run.train(6) == whole.at(3).train(6)


def test_a_scheduler_built_after_the_load_finds_its_state_in_the_report(tmp_path):
    expected = Run(COUNTED["lambda"], 24).at(8).save(tmp_path).train(6)
    run = Run(lambda o, n: {}, 24)
    with uncertain(match=r"'scheduler' was not asked for.*report.extras\['scheduler'\]"):
        run.load(tmp_path, "saved")
    rates = rates_of(run.optimizer, 1)
    run.extras = {"scheduler": COUNTED["lambda"](run.optimizer, 24)}
    run.extras["scheduler"].load_state_dict(run.report.extras["scheduler"])
    for group, rate in zip(run.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    assert run.train(6) == expected
