"""`AdapterEdits`: the part of a plan that makes the model compute what the saved one did."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from ...adapters.merging import (
    kronecker_side,
    merged,
    needs_base,
    norms,
    values_of,
    why_unknown,
    without_magnitude,
)
from ...adapters.names import CONFIG
from ...containers.coding import cast
from ...schema.adapters import AdaptedWeight
from ...schema.snapshot import TensorRef, Weight
from ...tensors.refs import MemoryRef, cached
from ..changes import Changes
from ..gather import gather, zeros
from ..losses import listed
from ..matching.indices import NEW
from ..matching.links import Matching
from ..matching.routes import Route
from ..matching.similarity import resolution
from ..names import in_base, without_wrappers
from ..report import Report
from ..report_builder import ReportBuilder, amended
from .bases import is_near
from .merges import equals, find_merges
from .pairs import pairs_of
from .ranks import is_zero, route_ranks, share_lost, shared_groups


class AdapterEdits:
    def __init__(
        self, matching: Matching, routes: Mapping[str, Route], ruled: Collection[str]
    ) -> None:
        """Changes the routes of the adapters' tensors, except those that are `ruled`."""
        self.matching, self.routes = matching, routes
        self.pairs = list(pairs_of(matching))
        self.values: dict[str, TensorRef] = {}
        """By live name, what takes the place of its saved source's values."""
        self.kept: dict[str, str] = {}
        """The tensors that are right as the model has them, and why."""
        self.merged: set[str] = set()
        self._made: dict[str, TensorRef] = {}
        """Values for tensors that have no saved source."""
        self._lower = [(a, b) for a, b in self.pairs if a.rank and b.rank and b.rank < a.rank]
        self.told = {name for _, new in self._lower for name in new.tensors.values()}
        """The tensors whose lost indices have a warning of their own."""
        self._remarks: dict[str, list[str]] = defaultdict(list)
        for pair in self.pairs:
            route_ranks(pair, routes, matching, ruled)

    @property
    def fitted(self) -> set[str]:
        """The tensors whose new values are neither the saved ones nor the model's."""
        changed = (name for name, route in self.routes.items() if route.factor != 1 or route.zeroed)
        return {*changed, *self.values, *self._made}

    def _warn(self, text: str, name: str) -> None:
        """`text` has `{}` for all the names that it is said of."""
        self._remarks[text].append(without_wrappers(name))

    def plan(self, builder: ReportBuilder) -> None:
        """Call this before the optimizers and the weights are planned."""
        changed: dict[str, list[str]] = defaultdict(list)
        for old, new in self.pairs:
            if builder.weights and old.kind == new.kind == "lokr":
                self._unfactor(old, new, builder)
            if difference := self._rescale(old, new, builder.weights):
                changed[difference].append(new.module)
            if builder.weights:
                self._check_base(old, new)
        builder.differences += [f"{listed(names)}  {text}" for text, names in changed.items()]
        if self._lower:
            share = share_lost(self._lower, self.routes, self.matching.saved)
            amount = "an unknown part" if share is None else f"{share:.1%}, by its norm,"
            for _, new in self._lower:
                self._warn(
                    f"The rank of {{}} is lower, and {amount} of what those adapters added to the "
                    "weights is lost. Rules(index_map=...) chooses the components that stay.",
                    new.module,
                )
        if not self.matching.is_live:
            self._merge(builder)
            if builder.weights:
                self._check_copies()

    def without_explained(self, changes: Changes) -> Changes:
        """Nobody changed a weight that is as planned, nor the adapters of a newly built model."""
        live, adapters = self.matching.live, self.matching.live_adapters
        marked = changes.deliberate + changes.doubtful
        inside = {old.base for old in self.matching.saved_adapters if old.merged}
        right = {
            name
            for name in self.values.keys() & marked
            if self.matching.saved[source := self.routes[name].link.source].parts
            and (source in inside or equals(live[name], self.values[name]))
        }
        changes = Changes(
            *([n for n in names if n not in right and n not in self.kept] for names in changes)
        )
        factored = [each for each in adapters if each.scaled and each.kind != "bias"]
        if not factored or not {each.base for each in adapters}.isdisjoint(changes.deliberate):
            return changes
        if not all(any(is_zero(live[n]) for n in each.tensors.values()) for each in factored):
            return changes
        own = {name for each in factored for name in each.tensors.values()}
        deliberate, doubtful = ([n for n in names if n not in own] for names in changes[:2])
        return Changes(deliberate, doubtful, changes.others + [n for n in marked if n in own])

    def _unfactor(self, old: AdaptedWeight, new: AdaptedWeight, builder: ReportBuilder) -> None:
        """From some rank on, a LoKr keeps a matrix whole instead of its factors."""
        values = values_of({name: self.matching.saved[name] for name in old.tensors.values()})
        if why_unknown(old, values) or not (old.scale and new.scale):
            return
        for role in {"w1", "w2"} & new.tensors.keys() - old.tensors.keys():
            side, live = kronecker_side(old, values, role), self.matching.live[new.tensors[role]]
            if side.numel() == math.prod(live.shape):
                side = side * (old.scale / new.scale if role == new.scaled else 1)
                self._made[new.tensors[role]] = MemoryRef(side.view(live.shape))
                factors = (name for r, name in old.tensors.items() if role[1] in r[:2])
                builder.absorbed |= dict.fromkeys(factors, "multiplied out")
                self._warn(
                    "The saved factors of {} are multiplied out. Their optimizer state is dropped.",
                    new.tensors[role],
                )

    def _rescale(self, old: AdaptedWeight, new: AdaptedWeight, loads: bool) -> str | None:
        """Make up for another scale. Returns the difference, if there is one."""
        name = new.tensors.get(new.scaled or "", "")
        route = self.routes.get(name)
        loads = loads and route is not None and bool(self.matching.saved[route.link.source].parts)
        if new.kind in ("tokens", "copy"):
            return None
        unknown = new.kind == "other" or old.variant or new.variant
        if (
            unknown
            and not shared_groups((old, new), self.matching)
            and not all(
                self.routes[n].is_identity for n in new.tensors.values() if n in self.routes
            )
        ):
            self._warn(
                "The adapters in {} were resized, which may change their effect.", new.module
            )
        if old.scale is None or new.scale is None:
            if old.rank != new.rank or (loads and new.scale is not None and new.kind != "other"):
                self._warn(
                    "The earlier scale of the adapters in {} is not known, and is taken to be what "
                    "it is now. If alpha / rank changed, what they have learnt is scaled too."
                    + (f" An {CONFIG} in the checkpoint's folder would tell it." if loads else ""),
                    new.module,
                )
            return None
        if stored := new.tensors.get("alpha"):
            self.kept[stored] = "goes with the model's scale"
        rounded = "alpha" in old.tensors and resolution(
            self.matching.saved[old.tensors["alpha"]].dtype
        )
        if math.isclose(old.scale, new.scale, rel_tol=max(1e-6, rounded / 2)):
            return None
        difference = f"had the scale {old.scale:g}, and has {new.scale:g}"
        linear = old.scale and new.scale and new.kind != "other" and old.scaled == new.scaled
        if route and loads and linear:
            route.factor = old.scale / new.scale
            route.remarks.append(f"times {route.factor:g}, for the new scale")
        elif name not in self._made:
            why = "this kind cannot be rescaled" if loads else "their weights are not loaded"
            self._warn(
                f"The adapters in {{}} had the scale {old.scale:g}, and have {new.scale:g}. "
                f"Nothing makes up for that, as {why}.",
                new.module,
            )
        return difference

    def _check_base(self, old: AdaptedWeight, new: AdaptedWeight) -> None:
        ours, theirs = (
            Weight(e.shape or (), "float32", fingerprint=e.fingerprint) for e in (new, old)
        )
        if is_near(ours, theirs) is False:
            self._warn("The adapters in {} were trained on other base weights.", new.module)
        base = self.matching.saved[old.base].parts.get("") if old.base else None
        if old.merged and base and new.base and not new.merged:
            values = values_of({name: self.matching.saved[name] for name in old.tensors.values()})
            if needs_base(old) or why_unknown(old, values):
                self._warn("The saved {} contain their adapters, which now act twice.", new.base)
            else:
                undone = replace(old, scale=-(old.scale or 0.0))
                self.values[new.base] = merged(undone, values, self.values.get(new.base, base))
        elif new.merged and not (old.merged and base):
            self._warn(
                "The adapters in {} are merged, so what is loaded into them has no effect. Call "
                "unmerge_adapter() before the load.",
                new.module,
            )

    def _merge(self, builder: ReportBuilder) -> None:
        for name, merge in find_merges(self.matching, self.routes).items():
            if merge.values is None or not (builder.weights or merge.contained):
                reason = merge.obstacle or "the weights are not loaded"
                self._warn(f"The saved adapter of each of {{}} is not merged: {reason}.", name)
                continue
            for each in merge.adapters:
                builder.absorbed |= dict.fromkeys(each.tensors.values(), "merged into its weight")
            if merge.contained:
                self.kept[name], done = "contains its adapter already", "are in {} already"
            else:
                self.values[name], done = merge.values, "were merged into {}"
            self.merged.add(name)
            self._warn(f"The saved adapters {done}. Their optimizer state is dropped.", name)
            if merge.contained is None:
                self._warn(
                    "It cannot be told whether {} contained those adapters before the load. If "
                    "you had merged them yourself, build the model again and pass weights=False.",
                    name,
                )

    def _check_copies(self) -> None:
        """PEFT unties a weight when it trains a copy of it."""
        saved = (each for each in self.matching.saved_adapters if each.kind == "copy")
        copies = {in_base(each.target or ""): each.tensors["copy"] for each in saved}
        for name, route in self.routes.items() if copies else ():
            held = {copies.get(in_base(n)) for n in (name, *self.matching.live[name].aliases)}
            if len(held) > 1 and route.link.source in held:
                self._warn(
                    "The model ties {} to a weight that differed from it in training, because of "
                    "modules_to_save. Both now have the same values, which changes the output. To "
                    "keep it, untie them, as with tie_word_embeddings=False.",
                    name,
                )

    def finish(self, loaded: dict[str, Weight], report: Report) -> None:
        """Complete the weights that are to be loaded, and the report."""
        adapters = self.matching.live_adapters
        if adapters and loaded:
            self._mark_tuned(loaded, report)
            olds = {id(new): old for old, new in self.pairs}
            values = values_of({**self.matching.live, **loaded}) | self._made
            for new in (each for each in adapters if each.active and each.base in values):
                self._made |= self._neutral(olds.get(id(new)), new, loaded, values)
            for name, ref in self._made.items():
                live = self.matching.live[name]
                parts = {"": cast(ref, live.dtype)}
                loaded[name] = replace(live, parts=parts, fingerprint="", live=None)
                report.weights[name] = amended(report.weights[name], "set to keep the output")
        report.warnings += [text.format(listed(names)) for text, names in self._remarks.items()]

    def _mark_tuned(self, loaded: Mapping[str, Weight], report: Report) -> None:
        saved, earlier = self.matching.saved, []
        own = {name for each in self.matching.live_adapters for name in each.tensors.values()}
        for name, weight in loaded.items():
            sources = self.routes[name].link.sources
            trained = [source for source in sources if source in self.matching.trained]
            if weight.frozen and name not in own:
                if name in self.merged or not all(saved[source].frozen for source in trained):
                    weight.tuned = True
                    self._warn(
                        "The base is no longer the published model: {} have been trained. The "
                        "adapter alone, as save_pretrained writes it, does not give this model. "
                        "Ship it with roptim export --merge.",
                        name,
                    )
                elif trained or any(saved[source].tuned for source in sources):
                    weight.tuned = True
                    earlier.append(name)
        if earlier:
            report.notes.append(f"The base is not the published model, in {listed(earlier)}.")

    def _neutral(
        self,
        old: AdaptedWeight | None,
        new: AdaptedWeight,
        loaded: Collection[str],
        values: Mapping[str, TensorRef],
    ) -> dict[str, TensorRef]:
        """Values for an adapter's new tensors with which they change nothing of the loaded ones."""
        fresh = {role: name for role, name in new.tensors.items() if name not in self.routes}
        base, reloads = values[new.base or ""], new.base in loaded
        if self.matching.live[new.base or ""].quantised and reloads:
            return {}
        if new.kind == "copy":
            fits = reloads and fresh and values[fresh["copy"]].shape == base.shape
            return {fresh["copy"]: base} if fits else {}
        if new.kind == "tokens":
            rows, indices = values[name := new.tensors["rows"]], torch.tensor(new.indices)
            added = (
                torch.ones(len(indices), dtype=torch.bool) if fresh else self.routes[name].added(0)
            )
            if not reloads or added is None:
                return {}
            source = (base, [indices.masked_fill(~added, NEW), None])
            return {name: gather(rows.shape, rows.dtype, [source], rows)}
        if why_unknown(new, values) or not (reloads or old):
            return {}
        result: dict[str, TensorRef] = {}
        if old is None and new.scaled in fresh:
            factors = without_magnitude(new).tensors.values()
            name = fresh[new.scaled]
            if not any(is_zero(self.matching.live[factor]) for factor in factors):
                result[name] = zeros(values[name].shape, values[name].dtype)
                self._warn("The new {} start at zero, so as not to change the loaded base.", name)
            values = {factor: zeros(values[factor].shape, "float32") for factor in factors} | {
                name: values[name] for name in fresh.values() if name not in factors
            }
        if "magnitude" in fresh:
            shape = values[fresh["magnitude"]].shape
            result[fresh["magnitude"]] = cached(
                shape, "float32", lambda: norms(new, values, base, shape).float()
            )
        return result
