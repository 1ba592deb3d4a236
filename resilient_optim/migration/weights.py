"""Plan the model's weights, along the same routes as their optimizer state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Literal

from ..containers.coding import cast
from ..schema.errors import MismatchError
from ..schema.snapshot import Snapshot, TensorRef, Weight
from ..schema.text import plural
from .adapting.edits import AdapterEdits
from .changes import Changes
from .gather import gather, times
from .losses import listed
from .matching.comparison import has_moved_slices, is_comparable
from .matching.fingerprint import has_values_of
from .matching.routes import Route
from .matching.similarity import resolution
from .report import Report
from .report_builder import ReportBuilder, amended

WeightPolicy = bool | Literal["keep_changed"]
KEEP_CHANGED: Literal["keep_changed"] = "keep_changed"


def plan_weights(
    saved: Snapshot,
    live: Snapshot,
    builder: ReportBuilder,
    report: Report,
    kept: Collection[str],
    edits: AdapterEdits,
) -> dict[str, Weight]:
    """The weights that get saved values. New entries in them keep the model's own."""
    loaded, unsaved = {}, []
    adapted = saved.adapters or saved.adapter_configs or live.adapter_configs
    for name, weight in live.weights.items():
        entry, route = builder.entry(name), builder.routes.get(name)
        sources = (
            [builder.matching.saved[source_map.source] for source_map in route.source_maps]
            if route
            else []
        )
        if values := edits.values.get(name):
            sources = [Weight(values.shape, weight.dtype, {"": values})]
            entry = amended(entry, "with its adapter merged") if name in edits.merged else entry
        if name in edits.kept:
            entry = amended(entry, edits.kept[name])
        elif route and name in kept:
            entry = replace(amended(entry, "changed, and keeps its own values"), action="fresh")
            builder.losses.add(route.link.sources, None)
        elif route and sources and all(source.parts for source in sources):
            parts = _parts(name, route, sources, weight)
            loaded[name] = replace(weight, parts=parts, fingerprint="", live=None)
            if sources[0].dtype != weight.dtype:
                entry = amended(entry, f"{sources[0].dtype} to {weight.dtype}")
                entry = replace(entry, action="converted") if entry.action == "kept" else entry
        elif route and route.is_identity and _is_same(weight, sources[0]):
            entry = amended(entry, "not saved, but the same by its fingerprint")
        elif route and route.is_identity and adapted and _is_unrecorded(sources[0]):
            entry = amended(entry, "an adapter is saved without its base")
        elif route:
            unsaved.append(name)
            builder.losses.add(
                (s for s in route.link.sources if builder.matching.saved[s].parts), None
            )
            entry = replace(amended(entry, "keeps its own values"), action="fresh")
        report.weights[name] = entry
    if unsaved:
        report.warnings.append(f"No saved values fit {listed(unsaved)}: the model keeps its own.")
    report.weights |= dict(
        builder.gone(name) for name in saved.weights if name not in builder.taken
    )
    return loaded


def find_suspects(
    read: Mapping[str, Weight], live: Mapping[str, Weight], routes: Mapping[str, Route]
) -> set[str]:
    """The saved tensors whose values, now that they are `read`, show moves that a sample missed."""
    suspects = set()
    for name, weight in read.items():
        route, old, new = routes.get(name), weight.parts.get(""), live[name].values
        alike = route and route.sampled and route.likeness and route.likeness.is_found
        if (
            route
            and route.factor == 1
            and alike
            and old
            and new
            and is_comparable(old, new)
            and len(new.shape) > 1
        ):
            eps = resolution(old.dtype, new.dtype)
            if has_moved_slices(old, new, eps):
                suspects.add(route.link.source)
    return suspects


def report_overwritten(changes: Changes, loaded: Collection[str], report: Report) -> None:
    """Say which of the model's own values the saved ones replace."""
    deliberate, doubtful, others = ([n for n in names if n in loaded] for names in changes)
    for name in deliberate + doubtful:
        entry = amended(report.weights[name], "replaces other values")
        report.weights[name] = replace(entry, verified=False)
    way_out = f"To keep your values, load with weights={KEEP_CHANGED!r}"
    if deliberate:
        report.warnings.append(
            f"The load overwrites {listed(deliberate)}, which you seem to have changed on purpose. "
            f"{way_out}, which loads the rest; weights=False keeps your values in every tensor."
        )
    if doubtful:
        report.notes.append(
            f"Unverified: the saved values replace those of {listed(doubtful)}, which differ more "
            "than the rest. A change on purpose cannot be told there from a rollback or from a "
            f"newly built model. {way_out}."
        )
    if others:
        report.notes.append(
            f"The saved values replace other ones in {plural(len(others), 'parameter')}, as after "
            "a rollback or in a newly built model. A change on purpose cannot be told from those; "
            "weights=False would keep it."
        )


def _is_same(live: Weight, saved: Weight) -> bool:
    """Either may have been cast to a narrower type."""
    return has_values_of(live, saved) or (saved.frozen and has_values_of(saved, live))


def _is_unrecorded(base: Weight) -> bool:
    """PEFT's own files have no fingerprints of the base."""
    return base.frozen and not base.fingerprint


def _parts(name: str, route: Route, sources: list[Weight], live: Weight) -> dict[str, TensorRef]:
    if not live.parts and not route.is_identity:
        raise MismatchError(
            f"{name} changed, and the model's files do not hold its values under that name.",
            advice="Nothing was changed. Pass the live model instead of its files.",
        )
    if any(weight.quantised or set(weight.parts) - {""} for weight in (live, *sources)):
        stored, wanted = (
            {part: (ref.shape, ref.dtype) for part, ref in weight.parts.items()}
            for weight in (sources[0], live)
        )
        if route.is_identity and stored == wanted:
            return dict(sources[0].parts)
        raise MismatchError(
            f"{name} is quantised, and its quantisation or its shape is not the saved one.",
            [f"saved {stored}", f"model has {wanted}"],
            "Nothing was changed. Quantise it as it was, or pass weights=False.",
        )
    refs = [source.parts[""] for source in sources]
    if route.factor != 1:
        refs = [times(ref, route.factor, live.dtype) for ref in refs]
    if route.is_identity:
        return {"": cast(refs[0], live.dtype)}
    fill = 0.0 if route.zeroed else live.parts[""]
    return {"": gather(live.shape, live.dtype, route.pieces(refs), fill)}
