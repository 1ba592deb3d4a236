"""Save and load other libraries' optimizers, and compare each with its uninterrupted run.

The judge knows only `ro.save`, `ro.load`, their warnings and the live objects. A load that warns is
*warned* even if it is right. One that raises is *refused* only if it has changed nothing.

python -m tools.campaigns.optimizers
python -m tools.campaigns.optimizers --only Lookahead --only prodigyopt
"""

from __future__ import annotations

import argparse
import io
import random
import re
import sys
import tempfile
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import resilient_optim as ro

from . import optimizer_zoo as zoo

BEFORE, AFTER = 8, 6
WIDTH, MORE_ROWS = 64, 4
ROUNDING = 1e-4
"""Weights that differ by less have only had their sums taken in another order."""
REORDERED = ("head", "first", "second")
RESUMES = ("saved", "current", "reordered, saved", "reordered, current")
SCENARIOS = (*RESUMES, "grown", "new lr", "new weight_decay")
FAILURES = ("SILENTLY WRONG", "HALF LOADED", "crashed")
VERDICTS = ("exact", "warned", "refused", *FAILURES, "n/a")

Leaves = dict[tuple[Any, ...], Any]
"""Copies of the tensors and plain values within an object, by the path to each."""


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


class Fault(NamedTuple):
    """What is wrong after a load, if anything, and whether a warning owns up to it."""

    text: str = ""
    excused_by: Callable[[str], bool] = bool


class Run:
    """A model of same-shaped layers with its optimizer. Another seed gives other weights."""

    def __init__(
        self,
        recipe: zoo.Recipe,
        seed: int,
        *,
        reordered: bool = False,
        grown: bool = False,
        **options: Any,
    ) -> None:
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        layers = ("first", *["inserted"] * grown, "second")
        self.model = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in layers})
        self.model["head"] = nn.Linear(WIDTH, WIDTH + MORE_ROWS * grown)
        shown = nn.ModuleDict({n: self.model[n] for n in (REORDERED if reordered else self.model)})
        self.recipe, self.optimizer = recipe, recipe.build(shown, **options)
        self.names = {id(param): name for name, param in self.model.named_parameters()}
        for param in (p for group in self.groups() for p in group["params"]):
            # An optimizer with master weights steps copies of the parameters.
            twins = (name for name, p in self.model.named_parameters() if torch.equal(p, param))
            self.names.setdefault(id(param), next(twins, "?"))

    def parts(self) -> list[Any]:
        """The optimizer, and those that it wraps."""
        found = [self.optimizer]
        for part in found:
            found += [x for x in vars(part).values() if is_optimizer(x) and x not in found]
        return found

    def groups(self) -> list[dict[str, Any]]:
        held = (getattr(part, "param_groups", ()) for part in self.parts())
        return list({id(group): group for groups in held for group in groups}.values())

    def loss(self, step: int) -> Tensor:
        values = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step))
        wanted = values.roll(1, 1).repeat(1, 2)
        for layer in self.model.values():
            values = layer(values).tanh()
        return (values - wanted[:, : values.shape[1]]).square().mean()

    def train(self, steps: range) -> Run:
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        for step in steps:
            self.recipe.step(self.optimizer, partial(self.loss, step))
            self.optimizer.zero_grad()
            self.model.zero_grad()
        return self

    def weights(self) -> Tensor:
        return torch.cat([param.detach().flatten() for param in self.model.parameters()])

    def finish(self) -> Tensor:
        return self.train(range(BEFORE, BEFORE + AFTER)).weights()

    def leaves(self) -> Leaves:
        weights = {
            ("weights", name): p.detach().clone() for name, p in self.model.named_parameters()
        }
        return weights | dict(self._walk(self.optimizer, (), ()))

    def _walk(self, value: Any, path: tuple[Any, ...], above: tuple[int, ...]) -> Iterator[Any]:
        members: Any = ()
        if id(value) in self.names or id(value) in above or isinstance(value, nn.Module):
            return
        if isinstance(value, Tensor):
            dense = value.dequantize() if hasattr(value, "codes") else value.detach().to_dense()
            yield path, dense.clone()
        elif isinstance(value, np.ndarray | np.generic):
            yield path, torch.tensor(value)
        elif isinstance(value, int | float | str | None):
            yield path, value
        elif isinstance(value, dict):
            keys = (self.names.get(key if type(key) is int else id(key), key) for key in value)
            members = zip(keys, value.values(), strict=True)
        elif isinstance(value, list) and path[-1] == "param_groups":
            first = (
                min((self.names.get(id(p), "?") for p in g["params"]), default="") for g in value
            )
            members = zip((f"group of {name}" for name in first), value, strict=True)
        elif isinstance(value, list | tuple | deque):
            members = enumerate(value)
        elif hasattr(value, "__dict__") and not callable(value):
            members = vars(value).items()
        for key, member in members:
            yield from self._walk(member, (*path, key), (*above, id(value)))


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "zero_grad")


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        tensor, other = (a, b) if isinstance(a, Tensor) else (b, a)
        return tensor.numel() == 1 and tensor.item() == other
    return bool(a == b) or (a != a and b != b)


def survives(old: Any, new: Any) -> bool:
    """Whether `new` starts with `old`, along every axis."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.ndim == new.ndim:
        new = new[tuple(map(slice, old.shape))]
    return same(old, new)


def gap(a: Tensor, b: Tensor) -> float:
    return (a - b).abs().nan_to_num(torch.inf).max().item()


def off(weights: Tensor, references: list[Tensor], tolerance: float = 0.0) -> Fault:
    least = min(gap(weights, reference) for reference in references)
    return Fault(f"weights are off by {least:.1e}" if least > tolerance else "")


def differs(run: Run, references: list[Tensor]) -> Fault:
    return off(run.finish(), references)


def listed(paths: list[tuple[Any, ...]]) -> str:
    shown = ", ".join("/".join(map(str, path)) for path in paths[:2])
    return shown + f" and {len(paths) - 2} more" * (len(paths) > 2)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def about_the_edit(warning: str) -> bool:
    layers = set(re.findall(r"\b(first|second|inserted|head)\.(?:weight|bias)", warning))
    return bool(layers) and layers <= {"inserted", "head"}


def attempt(action: Callable[[], Any]) -> tuple[list[str], Exception | None]:
    """What a save or a load warned of, and what it raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ro.ResilientOptimWarning)
        try:
            told = list(getattr(action(), "warnings", ()))
        except Exception as error:
            return [], error
    ours = (each for each in caught if issubclass(each.category, ro.ResilientOptimWarning))
    return told + [str(each.message) for each in ours], None


def raised(error: Exception, before: Leaves, run: Run) -> Outcome:
    after = run.leaves()
    if changed := [p for p in before | after if not same(before.get(p), after.get(p))]:
        return Outcome("HALF LOADED", f"changed {listed(changed)}, then {described(error)}")
    refused = isinstance(error, ro.ResilientOptimError)
    return Outcome("refused" if refused else "crashed", described(error))


class Trial:
    def __init__(self, recipe: zoo.Recipe, path: str) -> None:
        self.new, self.path = partial(Run, recipe), path
        run = self.halfway()
        halfway, self.reference = run.weights(), run.finish()
        if not self.reference.isfinite().all() or same(halfway, self.reference):
            raise ArithmeticError("its weights stand still or are not finite")
        self.told: list[str] = []
        self.saved: Leaves = {}
        self.carried: Leaves = {}
        """What the optimizer holds right after a plain load."""

    def halfway(self, **arguments: Any) -> Run:
        return self.new(0, **arguments).train(range(BEFORE))

    def run(self) -> dict[str, Outcome]:
        run = self.halfway()
        self.saved = run.leaves()
        self.told, error = attempt(lambda: ro.save(self.path, run.optimizer, run.model))
        if error:
            outcome = raised(error, self.saved, run)
            return dict.fromkeys(SCENARIOS, outcome._replace(reason=f"save: {outcome.reason}"))
        if not same(run.finish(), self.reference):
            return dict.fromkeys(SCENARIOS, Outcome("SILENTLY WRONG", "the save changed the run"))
        outcomes = (
            self.resume(self.differs_plainly, "saved"),
            self.resume(partial(differs, references=[self.reference]), "current"),
            self.resume(self.differs_reordered, "saved", reordered=True),
            self.resume(self.differs_reordered, "current", reordered=True),
            self.resume(self.lost_in_growth, "saved", grown=True),
            self.with_option("lr", lambda lr: lr / 2),
            self.with_option("weight_decay", lambda decay: decay + 0.05),
        )
        return dict(zip(SCENARIOS, outcomes, strict=True))

    def resume(
        self,
        fault_of: Callable[[Run], Fault],
        policy: Literal["saved", "current"],
        **arguments: Any,
    ) -> Outcome:
        run = self.new(1, **arguments)
        before = run.leaves()
        load = partial(ro.load, hyperparameters=policy, migrate="grown" in arguments)
        told, error = attempt(lambda: load(self.path, run.optimizer, run.model))
        if error:
            return raised(error, before, run)
        try:
            fault, excused_by = fault_of(run)
        except Exception as crash:
            return Outcome("HALF LOADED", f"loaded, then {described(crash)}")
        if told := list(filter(excused_by, self.told + told)):
            return Outcome("warned", f"[{fault or 'right'}] {told[0]}")
        return Outcome("SILENTLY WRONG" if fault else "exact", fault)

    def differs_plainly(self, run: Run) -> Fault:
        self.carried = run.leaves()
        return differs(run, [self.reference])

    def differs_reordered(self, run: Run) -> Fault:
        weights = run.finish()  # First, as building the references reseeds the generators.
        return Fault() if same(weights, self.reference) else off(weights, *self.in_another_order)

    @cached_property
    def in_another_order(self) -> tuple[list[Tensor], float]:
        """The references, if the order matters even without a checkpoint, and their tolerance."""
        drift = gap(self.halfway(reordered=True).finish(), self.reference)
        if not drift:
            return [self.reference], 0.0
        run = self.halfway()
        for group in run.groups():
            group["params"].sort(key=lambda p: REORDERED.index(run.names[id(p)].split(".")[0]))
        in_place = run.finish()
        if drift < ROUNDING < gap(in_place, self.reference):
            # It keeps something by position, so reordering it in place has spoilt it.
            return [self.reference], ROUNDING
        return [self.reference, in_place], 0.0

    def with_option(self, name: str, change: Callable[[Any], Any]) -> Outcome:
        usual = self.new(0)
        values = [group[name] for group in usual.groups() if group.get(name) is not None]
        if not values:
            return Outcome("n/a", f"it has no {name}")
        option = {name: change(float(values[0]))}
        wanted = self.new(0, **option)
        references = [self.set_by_hand(usual, wanted, attributes) for attributes in (False, True)]
        references = [weights for weights in references if not same(weights, self.reference)]
        if not references:
            return Outcome("n/a", f"a change of {name} has no effect")
        return self.resume(partial(differs, references=references), "current", **option)

    def set_by_hand(self, usual: Run, wanted: Run, attributes: bool) -> Tensor:
        """Go on with what the constructor sets differently in `wanted`.

        An attribute that is derived from an option, such as AdaBound's base rates, may be taken
        for an argument or for state: both are right.
        """
        runs = usual, wanted, self.halfway()
        places = [run.groups() + [vars(part) for part in run.parts() if attributes] for run in runs]
        for old, new, live in zip(*places, strict=True):
            for key, value in new.items():
                members = value if isinstance(value, list | tuple) else [value]
                if key != "params" and all(isinstance(x, int | float | Tensor) for x in members):
                    before = old.get(key) if members is value else [old.get(key)]
                    if not all(map(same, members, before or ())):
                        live[key] = value
        return runs[-1].finish()

    def lost_in_growth(self, run: Run) -> Fault:
        loaded = run.leaves()
        finite = run.finish().isfinite().all()
        fresh, fresh_grown = self.new(0).leaves(), self.new(0, grown=True).leaves()
        names = set(run.names.values())
        lost: dict[bool, list[tuple[Any, ...]]] = {True: [], False: []}
        for path, value in self.saved.items():
            owner = next((key for key in path if key in names), None)
            # An attribute that a plain load leaves out is a cache, or else that resume is wrong.
            declared = "state" in path or "param_groups" in path
            if not declared and not same(value, self.carried.get(path)):
                continue
            # Of no parameter: progress, unless it is listed by position or set by the sizes.
            if owner is None and (
                any(isinstance(key, int | Tensor) for key in path)
                or same(value, fresh.get(path))
                or not same(fresh.get(path), fresh_grown.get(path))
            ):
                continue
            grew = owner is not None and owner.startswith("head")
            if not (survives if grew or owner is None else same)(value, loaded.get(path)):
                lost[grew].append(path)
        if lost[False]:  # A warning about the edited layers alone says nothing of these.
            return Fault(f"lost {listed(lost[False])}", lambda text: not about_the_edit(text))
        if not finite:
            return Fault("weights are not finite", lambda text: False)
        return Fault(f"lost {listed(lost[True])}" if lost[True] else "")


def judge(subject: str | zoo.Recipe) -> dict[str, Outcome]:
    """The outcome of each scenario, for a recipe or a full name such as `optimi.Lion`."""
    if isinstance(subject, str) and subject in zoo.CANNOT_TRAIN:
        return dict.fromkeys(SCENARIOS, Outcome("n/a", zoo.CANNOT_TRAIN[subject]))
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()), ExitStack() as stack:
        warnings.simplefilter("ignore")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="roptim-campaign-"))
        recipe = zoo.recipe(subject) if isinstance(subject, str) else subject
        if recipe.distributed:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        try:
            trial = Trial(recipe, f"{folder}/saved")
        except Exception as error:
            reason = f"does not train even without a checkpoint: {described(error)}"
            return dict.fromkeys(SCENARIOS, Outcome("crashed", reason))
        return trial.run()


def selected(only: list[str]) -> list[str]:
    """Each of `only` is a full name, a class's name or a library's."""
    names = [name for library in zoo.LIBRARIES for name in zoo.recipes(library)]
    return [name for name in names if not only or {name, *name.split(".")} & set(only)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", default=[], metavar="NAME")
    only = parser.parse_args().only
    if not (names := selected(only)):
        parser.error(f"no class or library is called {' or '.join(only)}")
    torch.set_num_threads(1)
    tally: Counter[tuple[str, str]] = Counter()
    for name in names:
        alike: dict[Outcome, list[str]] = {}
        for scenario, outcome in judge(name).items():
            tally[scenario, outcome.verdict] += 1
            alike.setdefault(outcome, []).append(scenario)
        for (verdict, reason), scenarios in alike.items():
            if verdict != "exact":
                where = "all" if len(alike) == 1 else "; ".join(scenarios)
                text = " ".join(reason.split())[: None if only else 200]
                print(f"{name} ({where}): {verdict}: {text}", flush=True)
    print(f"\n{f'{len(names)} classes':20}", *(f"{verdict:>7}" for verdict in VERDICTS), sep="  ")
    for scenario in SCENARIOS:
        cells = (f"{tally[scenario, verdict]:{max(7, len(verdict))}}" for verdict in VERDICTS)
        print(f"{scenario:20}", *cells, sep="  ")
    judged = sum(len(names) - tally[scenario, "n/a"] for scenario in RESUMES)
    share = sum(tally[scenario, "exact"] for scenario in RESUMES) / judged if judged else 1.0
    print(f"Exact with unchanged arguments, in either order: {share:.1%}")
    return int(share < 0.95 or any(verdict in FAILURES for _, verdict in tally))


if __name__ == "__main__":
    sys.exit(main())
