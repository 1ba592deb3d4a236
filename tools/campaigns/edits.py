"""Edit a model at random, load it, and check every element against what the edit really did.

Each saved momentum is a tag that the edit moves along with its weight. A wrong load is *silent* if
its report has no warning and no unverified entry. An edit *can be seen* if the model holds the
trained weights, trained on from them, or has other names or shapes than the checkpoint.

python -m tools.campaigns.edits --count 5000
python -m tools.campaigns.edits --seed 123 --count 1    # prints that trial's report
"""

from __future__ import annotations

import argparse
import copy
import random
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import resilient_optim as ro

from .edit_models import ARCHITECTURES, Axes, Sizes, fill_gradients, sharing, with_adapters
from .subject import quietly

SOURCES = ("held", "trained on", "trained on", "base", "seed", "anew", "rebind")
"""What the edit starts from: the saved weights; those after more steps; the pretrained weights that
the run began with; its seed; another seed; or the live model, with no file."""
LAYERS = ("insert", "delete", "duplicate", "swap", "replace")
SLICES = ("prune", "permute", "widen", "tokens", "tokens inside", "vocabulary", "fewer tokens")
EXPERTS = ("drop expert", "swap experts")
CHANGES = ("new head", "other head", "mask", "merge")
CONFIGS = ("more layers", "more neurons", "more tokens")
"""Built anew with other sizes, so that one seed gives its numbers to other places."""
COPIES = (None, None, None, "teacher", "average", "target", "critic")


class Outcome(NamedTuple):
    seed: int
    group: str
    faults: dict[str, list[str]]
    warned: bool
    told: bool
    visible: bool

    @property
    def is_silent(self) -> bool:
        return self.visible and not self.told and bool(self.faults)

    @property
    def breaks_a_promise(self) -> bool:
        unedited = self.group == "unedited" and (self.warned or bool(self.faults))
        return self.is_silent or unedited or "refused" in self.faults


class Trial:
    def __init__(self, seed: int) -> None:
        self.seed, self.rng = seed, (rng := random.Random(seed))
        self.kind = rng.choice(list(ARCHITECTURES))
        self.architecture = ARCHITECTURES[self.kind]
        width = rng.choice([16, 32, 48])
        self.sizes = Sizes(width, 2 * width, rng.choice([40, 100, 200]), rng.randint(2, 4))
        dtypes = [torch.float32, torch.bfloat16, torch.float16]
        self.dtype = rng.choice(dtypes[: 2 if self.architecture.real else 3])
        self.lr, self.source = rng.choice([1e-2, 1e-3, 1e-4, 1e-5]), rng.choice(SOURCES)
        experts = 2 * EXPERTS if self.architecture.experts else ()
        built = 3 * CONFIGS if self.source in ("seed", "anew") else ()
        changes = CHANGES if self.source not in ("base", "seed", "anew") else ()
        self.edit = rng.choice([*LAYERS, *SLICES, *experts, *built, *changes, *["none"] * 5])
        self.adapters = self.edit == "merge" or rng.random() < 0.25
        self.copy, self.listed = rng.choice(COPIES), rng.random() < 0.5
        self.pretrained = self.source == "base" or (self.source != "seed" and rng.random() < 0.5)
        self.truth: dict[Tensor, tuple[Tensor, Tensor]] = {}
        """For each parameter its tags and saved values; 0 and NaN where it is new."""
        self.copied: set[Tensor] = set()
        self.meant: set[Tensor] = set()

    def __str__(self) -> str:
        shown = ("seed", "kind", "dtype", "lr", "source", "edit", "adapters", "copy", "pretrained")
        return ", ".join(f"{name} {getattr(self, name)}" for name in shown)

    def network(self, sizes: Sizes, *, pretrained: bool = False) -> nn.Module:
        network = self.architecture.build(sizes).eval()
        for param in network.parameters() if pretrained else ():
            if param.ndim == 1:
                param.data += 0.05 * torch.randn_like(param)
        if self.adapters:
            network = with_adapters(network, self.architecture)
        return network.to(self.dtype)

    def build(self, seed: int, sizes: Sizes) -> nn.Module:
        torch.manual_seed(seed)
        parts = {"net": self.network(sizes, pretrained=self.pretrained)}
        if self.copy:
            parts[self.copy] = copy.deepcopy(parts["net"])
            if self.copy != "critic":
                parts[self.copy].requires_grad_(False)
        return nn.ModuleList(parts.values()) if self.listed else nn.ModuleDict(parts)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        members = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        return ro.AdamW(members, lr=self.lr, weight_decay=0.01 * (self.seed % 2), backend="torch")

    def train(self, model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
        parts = list(model.children())
        for _ in range(steps):
            if self.copy in ("average", "target"):
                share = 0.3 if self.copy == "average" else self.rng.choice([0.0, 1.0])
                for ours, theirs in zip(*(part.parameters() for part in parts), strict=True):
                    theirs.data.lerp_(ours.data, share)
            for part in parts if self.copy == "critic" else parts[:1]:
                fill_gradients(part, self.architecture, self.sizes.tokens)
            optimizer.step()
            optimizer.zero_grad()

    def select(self, module: nn.Module, axes: Axes, indices: list[int]) -> None:
        """Keep some slices of the parameters that share a dimension; -1 is a new one."""
        index = torch.tensor(indices)
        for owner, leaf, axis in sharing(module, axes):
            old = getattr(owner, leaf)
            values, tags, saved = (
                tensor.index_select(axis, index.clamp(min=0)).movedim(axis, 0)
                for tensor in (old.data, *self.truth[old])
            )
            scale = 0.0 if old.ndim == 1 or self.rng.random() < 0.3 else 0.02
            values[index < 0] = scale * torch.randn_like(values[index < 0])
            tags[index < 0], saved[index < 0] = 0, torch.nan
            new = nn.Parameter(values.movedim(0, axis).contiguous(), old.requires_grad)
            self.truth[new] = tags.movedim(0, axis), saved.movedim(0, axis)
            setattr(owner, leaf, new)

    def rearrange(self, stack: Any, edit: str) -> None:
        rng, at = self.rng, self.rng.randrange(len(stack))
        other = rng.choice([index for index in range(len(stack)) if index != at])
        if edit == "swap":
            stack[at], stack[other] = stack[other], stack[at]
        elif edit == "duplicate":
            stack.insert(at + 1, copy.deepcopy(stack[at]))
            for old, new in zip(stack[at].parameters(), stack[at + 1].parameters(), strict=True):
                self.truth[new] = self.truth[old]
                self.copied |= {old, new}
        if edit in ("delete", "replace"):
            del stack[at]
        if edit in ("insert", "replace"):
            donor: Any = self.network(self.sizes).get_submodule(self.architecture.stack)
            stack.insert(other if edit == "replace" else rng.randint(0, len(stack)), donor[0])

    def reindex(self, network: nn.Module, layer: nn.Module) -> None:
        rng, edit = self.rng, self.edit
        module, axes = layer, self.architecture.neurons
        if edit not in ("prune", "permute", "widen"):
            module, axes = network, self.architecture.tokens
        owner, leaf, axis = sharing(module, axes)[0]
        old = list(range(count := getattr(owner, leaf).shape[axis]))
        if edit in ("prune", "fewer tokens"):
            indices = sorted(rng.sample(old, rng.choice([count - 1, count * 3 // 4, count // 2])))
        elif edit in ("permute", "vocabulary"):
            indices = rng.sample(old, count)
        else:
            at = count if edit == "tokens" else rng.randint(0, count)
            indices = [*old[:at], *[-1] * rng.choice([1, 5, 8]), *old[at:]]
        self.select(module, axes, indices)

    def change(self, network: nn.Module, layer: nn.Module) -> None:
        if self.edit == "merge":
            modules: list[Any] = [m for m in network.modules() if hasattr(m, "lora_A")]
            for module in modules:  # as ReLoRA does
                module.base_layer.weight.data += module.get_delta_weight("default")
                module.reset_lora_parameters("default", True)
                self.meant |= {p for p in module.parameters() if p.ndim == 2}
        elif self.edit == "mask":
            owner, leaf, axis = sharing(layer, self.architecture.neurons)[-1]
            getattr(owner, leaf).data.movedim(axis, 0)[self.rng.randrange(4) :: 4] = 0
            self.meant.add(getattr(owner, leaf))
        else:
            head: Any = network.get_submodule(self.architecture.head)
            rows = self.sizes.tokens + (self.edit == "other head") * self.rng.choice([-20, 7])
            values = 0.02 * torch.randn(rows, self.sizes.width)
            head.weight = nn.Parameter(values.to(self.dtype), head.weight.requires_grad)
            self.meant.add(head.weight)

    def apply(self, network: nn.Module) -> None:
        stack: Any = network.get_submodule(self.architecture.stack)
        layer, experts = self.rng.choice(stack), self.architecture.experts
        if self.edit in LAYERS:
            self.rearrange(stack, self.edit)
        elif self.edit in SLICES:
            self.reindex(network, layer)
        elif self.edit in CHANGES:
            self.change(network, layer)
        elif self.edit in EXPERTS and isinstance(experts, str):
            edit = "delete" if self.edit == "drop expert" else "swap"
            self.rearrange(layer.get_submodule(experts), edit)
        elif self.edit in EXPERTS and isinstance(experts, dict):
            self.select(layer, experts, [0, 2, 3] if self.edit == "drop expert" else [0, 3, 2, 1])

    def rebuilt(self, saved: dict[str, tuple[Tensor, Tensor]]) -> nn.Module:
        """A model that has not trained. Whatever its sizes, it has grown at the ends."""
        size = self.edit.removeprefix("more ") if self.edit in CONFIGS else "layers"
        more = (self.edit in CONFIGS) * (1 if size == "layers" else self.rng.choice([8, 16]))
        sizes = replace(self.sizes, **{size: getattr(self.sizes, size) + more})
        model = self.build(self.seed + (self.source == "anew"), sizes)
        for name, param in model.named_parameters():
            self.truth[param] = _unsaved(param)
            if name in saved and "gate_up" not in name:
                for grown, old in zip(self.truth[param], saved[name], strict=True):
                    grown[tuple(map(slice, old.shape))] = old
            elif name in saved:  # two sections, which each grow at their end
                for grown, old in zip(self.truth[param], saved[name], strict=True):
                    halves = old.unflatten(1, (2, -1))
                    grown.unflatten(1, (2, -1))[:, :, : halves.shape[2]] = halves
        return model

    def run(self, url: str, *, verbose: bool = False) -> Outcome:
        model = self.build(self.seed, self.sizes)
        optimizer = self.optimizer(model)
        self.train(model, optimizer, self.rng.randint(2, 6))
        tags = _tags(optimizer, model)
        saved = {n: (tags[n], p.detach().float().clone()) for n, p in model.named_parameters()}
        if self.source != "rebind":
            ro.save(url, optimizer, model, overwrite=True)
        if self.source == "trained on":
            self.train(model, optimizer, self.rng.randint(1, 3))
        if untrained := self.source in ("base", "seed", "anew"):
            model = self.rebuilt(saved)
        else:
            self.truth = {param: saved[name] for name, param in model.named_parameters()}
        self.apply(next(model.children()))
        before = {name: param.detach().float().clone() for name, param in model.named_parameters()}
        shapes = [{n: t.shape for n, t in side.items()} for side in (before, tags)]
        group = "changed on purpose" if self.edit in CHANGES else f"edited, {self.source}"
        group = "unedited" if self.edit == "none" else group
        outcome = Outcome(self.seed, group, {}, True, True, not untrained or shapes[0] != shapes[1])
        try:
            if self.source == "rebind":
                report = ro.rebind(optimizer, model)
            else:
                migrate = self.edit != "none" or self.rng.random() < 0.5
                report = ro.load(url, optimizer := self.optimizer(model), model, migrate=migrate)
        except ro.ResilientOptimError as error:
            return outcome._replace(faults={"refused": [str(error)]})
        if verbose:
            print(self, report, sep="\n")
        verified = all(e.verified for e in [*report.entries.values(), *report.weights.values()])
        return outcome._replace(
            faults=self.faults(model, _tags(optimizer, model), before),
            warned=bool(report.warnings),
            told=bool(report.warnings) or not verified,
        )

    def faults(
        self, model: nn.Module, state: dict[str, Tensor], before: dict[str, Tensor]
    ) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name, param in model.named_parameters():
            tags, saved = self.truth.get(param) or _unsaved(param)
            values, got = param.detach().float(), state[name]
            changed, loads = values != before[name], self.source != "rebind"
            checks = {
                "wrong state": (got != 0) & (got != tags),
                "wrong weights": changed & (values != saved),
                "state lost": (got == 0) & (tags != 0) & (param not in self.copied),
                "weights lost": (values != saved) & ~saved.isnan() & loads,
            }
            if param in self.copied:
                del checks["weights lost"]
            if param in self.meant:
                checks = {"overwritten": changed}
            for fault, where in checks.items():
                if where.any():
                    found[fault].append(name)
        return dict(found)


def _unsaved(param: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros(param.shape), torch.full(param.shape, torch.nan)


def _tags(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    state = ro.named_state(optimizer, model)
    return {
        name: state[name]["exp_avg"].clone() if name in state else torch.zeros(param.shape)
        for name, param in model.named_parameters()
    }


def campaign(seeds: range) -> list[Outcome]:
    with tempfile.TemporaryDirectory(prefix="roptim-campaign-") as folder, quietly():
        return [Trial(seed).run(f"{folder}/saved", verbose=len(seeds) == 1) for seed in seeds]


def followed(outcomes: list[Outcome]) -> float:
    """The share of the edits to a model that trained on which are right in every element."""
    edits = [outcome for outcome in outcomes if outcome.group == "edited, trained on"]
    return sum(not outcome.faults for outcome in edits) / len(edits) if edits else 1.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = campaign(range(given.seed, given.seed + given.count))
    columns = ("trials", "right", "told", "unseen", "silent", "warned")
    tally: Counter[tuple[str, str]] = Counter()
    for each in outcomes:
        wrong = "told" if each.told else "silent" if each.visible else "unseen"
        kinds = ["trials", wrong if each.faults else "right", *["warned"] * each.warned]
        tally.update((each.group, kind) for kind in kinds)
    print(f"{'':20}", *(f"{column:>7}" for column in columns))
    for group in sorted({each.group for each in outcomes}):
        print(f"{group:20}", *(f"{tally[group, column]:7,}" for column in columns))
    missed = [each for each in outcomes if each.group == "edited, trained on" and each.faults]
    print(f"Followed after training on: {followed(outcomes):.1%}; not {[m.seed for m in missed]}")
    failures = [each for each in outcomes if each.breaks_a_promise]
    for each in outcomes if given.count == 1 else failures:
        print(Trial(each.seed), {fault: names[:3] for fault, names in each.faults.items()})
    return int(bool(failures) or followed(outcomes) < 0.95)


if __name__ == "__main__":
    sys.exit(main())
