"""Make one checkpoint's document from those of ranks that hold different parameters.

Ranks that hold the same ones form a stage. One rank of each describes it, the first rank merges the
descriptions, and every rank then plans its writes from the merged one.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import xxhash

from ...schema.errors import RankError
from ...schema.plain import to_json
from ...schema.slots import Shape
from ...schema.snapshot import Group, OptimizerState, Snapshot, TensorRef
from ...serialization.format.document import FlatSnapshot, flatten, unflatten
from ...serialization.format.shard_writer import Digest
from ...tensors.refs import region_in
from ...tensors.regions import Region
from .coordinator import require_equal
from .schedules import Places, joined_schedulers, put_schedulers

NAMES = (
    "Nothing was saved. Parts of one model, such as pipeline stages, must keep the names that "
    "their parameters have in the whole, and be passed as the model. Ranks that train models of "
    "their own each need a location, and process_group='alone' or the group of their replicas."
)


def digest(*values: Any) -> str:
    """Of portable values, their tensors' contents included."""

    def of_tensor(ref: TensorRef) -> str:
        found = Digest(ref, None)
        for _ in found:
            pass
        return f"{ref.dtype}{ref.shape}{found.checksums}"

    return xxhash.xxh3_128_hexdigest(json.dumps(to_json(values, of_tensor)).encode())


class Described(TensorRef):
    """A tensor of some stage, without its values."""

    def __init__(self, shape: Shape, dtype: str, region: Region | None, record: Any = None) -> None:
        self.shape, self.dtype, self.region, self.record = tuple(shape), dtype, region, record

    def read(self, rows: range | None = None) -> NoReturn:
        raise RankError(f"A tensor of shape {self.shape} is needed, and lies on another rank.")


def describe(snapshot: Snapshot, flat: FlatSnapshot, *, whole: bool) -> dict[str, Any]:
    """What `merged` needs of a rank. The first of each stage gives the `whole` description."""
    holders: dict[Any, int] = {}
    tensors = {}
    for key, ref in (flat.sections["model"] | flat.sections["optimizer"]).items():
        region = region_in(ref)
        cut = region and (region.chunk, holders.setdefault(region.holders, len(holders)))
        tensors[key] = ref.shape, ref.dtype, cut
    layout = {"tensors": tensors, "holders": list(holders)}
    report = {"layout": xxhash.xxh3_64_hexdigest(json.dumps(layout).encode())}
    if not whole:
        return report
    digests = {
        key: [
            digest(state.name, state.family, state.facts.to_json(), state.named, state.shared),
            *(digest(sorted(group.options.items())) for group in state.groups),
        ]
        for key, state in snapshot.optimizers.items()
    }
    return report | layout | {"document": flat.document, "digests": digests}


def merged(reports: list[dict[str, Any]], stages: list[int]) -> dict[str, Any]:
    """One description of all stages. `stages` has, for each rank, the first rank of its stage."""
    for first in dict.fromkeys(stages):
        layouts = {r: reports[r]["layout"] for r, stage in enumerate(stages) if stage == first}
        require_equal(layouts, "hold different state, or shards", NAMES)
    described = {first: reports[first] for first in stages}
    parts = {first: _snapshot(first, report) for first, report in described.items()}
    whole = Snapshot({}, parts[0].step)
    for part in parts.values():
        whole.weights |= {n: w for n, w in part.weights.items() if n not in whole.weights}
        whole.adapters += [each for each in part.adapters if each not in whole.adapters]
        for table in ("metadata", "adapter_configs", "models"):
            setattr(whole, table, _united(getattr(whole, table), getattr(part, table)))
    kinds: dict[tuple[str, str], dict[int, OptimizerState]] = {}
    for first, part in parts.items():
        for key, state in part.optimizers.items():
            kinds.setdefault((key, described[first]["digests"][key][0]), {})[first] = state
    places: dict[str, Places] = {}
    for (key, _), states in kinds.items():
        options = {first: described[first]["digests"][key][1:] for first in states}
        label = f"{key} (rank {min(states)})" if key in whole.optimizers else key
        whole.optimizers[label], places[label] = _optimizer(states, options)
    flat = flatten(whole)
    tensors = {
        section: {key: vars(ref)["record"] for key, ref in flat.sections[section].items()}
        for section in ("model", "optimizer")
    }
    holders: list[Any] = [
        described[rank]["holders"] if rank in described else [] for rank in range(len(stages))
    ]
    joined = joined_schedulers([report["schedulers"] for report in reports], stages, places)
    return {"document": flat.document, "tensors": tensors, "holders": holders, "schedulers": joined}


def _snapshot(first: int, report: dict[str, Any]) -> Snapshot:
    def get(key: str) -> TensorRef:
        shape, dtype, cut = report["tensors"][key]
        return Described(shape, dtype, None, (first, key, shape, dtype, cut))

    document = json.loads(json.dumps(report["document"])) | {"extras": {}, "runtime": {}}
    return unflatten(document, get, f"rank {first}")


def _united(first: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier stage's values count. A later one adds to them, as the last adds its loss."""
    tables = (k for k in first if isinstance(first[k], dict) and isinstance(later.get(k), dict))
    return {**later, **first} | {key: later[key] | first[key] for key in tables}


def _optimizer(
    states: Mapping[int, OptimizerState], options: Mapping[int, list[str]]
) -> tuple[OptimizerState, Places]:
    """The stages' optimizers as one, in which their groups are joined where the options agree."""
    whole = replace(next(iter(states.values())), groups=[], params={})
    known: list[str] = []
    places: dict[int, list[int]] = {}
    for first in sorted(states, key=lambda first: -len(options[first])):
        # A scheduler's lists go by group, so groups as many as these must not change places.
        in_place, places[first] = len(options[first]) >= len(known), []
        for index, (group, text) in enumerate(
            zip(states[first].groups, options[first], strict=True)
        ):
            free = (at for at in range(len(known)) if at not in places[first])
            at = next(
                (at for at in free if known[at] == text and (at == index or not in_place)), None
            )
            places[first].append(len(known) if at is None else at)
            if at is None:
                known.append(text)
                whole.groups.append(Group([], group.options))
    grouped: set[str] = set()
    for first, state in states.items():
        for group, at in zip(state.groups, places[first], strict=True):
            whole.groups[at].params += [name for name in group.params if name not in grouped]
            grouped.update(group.params)
        for name, held in state.params.items():
            if name not in whole.params or (held.slots and not whole.params[name].slots):
                whole.params[name] = held
    return whole, places


def filled(
    whole: Mapping[str, Any], own: FlatSnapshot, stages: list[int], rank: int, member: int
) -> tuple[FlatSnapshot, dict[str, tuple[int, ...]]]:
    """The merged document with this rank's tensors and extras, and who has each unsharded tensor.

    `member` is this rank's global number.
    """
    teams = {first: tuple(r for r, s in enumerate(stages) if s == first) for first in set(stages)}
    meshes = [[tuple(map(tuple, holders)) for holders in each] for each in whole["holders"]]
    put_schedulers(own, whole["schedulers"], rank)
    sections = {"extras": own.sections["extras"]}
    holding: dict[str, tuple[int, ...]] = {}
    for section, tensors in whole["tensors"].items():
        sections[section] = {}
        for key, (first, own_key, shape, dtype, cut) in tensors.items():
            region = cut and Region(range(0), cut[0], meshes[first][cut[1]])
            ref: TensorRef = Described(shape, dtype, region)
            if _among(member, region.holders) if region else stages[rank] == first:
                ref = _checked(key, own.sections[section].get(own_key), ref)
            sections[section][key] = ref
            holding |= {} if region else {key: teams[first]}
    document = whole["document"] | {key: own.document[key] for key in ("extras", "runtime")}
    return FlatSnapshot(document, sections), holding


def _among(member: int, holders: Iterable[tuple[int, ...]]) -> bool:
    return any(member in replica for replica in holders)


def _checked(key: str, own: TensorRef | None, due: TensorRef) -> TensorRef:
    def form(ref: TensorRef) -> Any:
        return ref.shape, ref.dtype, (region := region_in(ref)) and (region.chunk, region.holders)

    if own is None or form(own) != form(due):
        raise RankError(f"The ranks that share {key} hold different state, or shards. {NAMES}")
    return own
