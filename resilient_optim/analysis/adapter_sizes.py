"""How much each adapter changes the weight that it is on."""

from __future__ import annotations

import math
from typing import Any

from ..adapters.finding import adapters_of, group
from ..adapters.merging import delta, values_of, why_unknown
from ..adapters.names import plain_name
from ..migration.moments import floats
from ..schema.adapters import AdaptedWeight
from ..schema.errors import UnsupportedFormatError
from ..schema.snapshot import Snapshot, TensorRef
from ..tensors.refs import row_chunks
from .summary import selects


class AdapterSizes:
    """`base_sizes` has the RMS of frozen weights by fingerprint, so that a run's are read once."""

    def __init__(self, snapshot: Snapshot, base_sizes: dict[str, float]) -> None:
        self._weights, self._base_sizes = snapshot.weights, base_sizes
        self._values, self._refusal = values_of(snapshot.weights), ""
        try:
            self._adapters = adapters_of(snapshot)
        except UnsupportedFormatError as error:
            self._adapters, self._refusal = list(group(snapshot.weights)), str(error)
        self._targets = {
            name: each.target or plain_name(each.module)
            for each in self._adapters
            for name in each.tensors.values()
        }

    def module_of(self, name: str) -> str:
        """The module of the plain model that a tensor belongs to, or that its adapter is on."""
        plain = self._targets.get(name) or plain_name(name)
        return plain.removesuffix(".weight").removesuffix(".bias")

    def to_json(self, glob: str | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in self._adapters:
            if any(selects(glob, name) for name in each.tensors.values()):
                first, name = next(iter(each.tensors.values())), each.target or each.module
                name = f"{name} ({each.name or each.module})" if name in found else name
                about = {"kind": each.kind, "rank": each.rank, "scale": each.scale}
                found[name] = about | {"module": self.module_of(first)} | self._measured(each)
        return found

    def _measured(self, each: AdaptedWeight) -> dict[str, Any]:
        base, count = self._values.get(each.base or ""), 0
        change = weight = None
        reason = self._refusal or why_unknown(each, self._values)
        if not reason:
            try:
                added = delta(each, self._values, base)
            except UnsupportedFormatError as error:
                reason = str(error).rpartition(": ")[2]
            else:
                count, change = math.prod(added.shape), self._change(each, added)
        if each.base and base and not reason:
            held = self._weights[each.base]
            sizes = self._base_sizes if held.frozen and held.fingerprint else {}
            weight = sizes[held.fingerprint] = sizes.get(held.fingerprint) or _rms(base)
        broken = not math.isfinite((change or 0.0) + (weight or 0.0))
        if broken:
            reason, change, weight = "its values are not finite", None, None
        if reason:
            unknown = dict.fromkeys(("change_rms", "change_to_weight"), reason.rstrip("."))
        else:
            absent = "its base weight is not saved, or is quantised"
            unknown = {} if base else {"change_to_weight": absent}
        return {
            "count": count,
            "weight": {"rms": weight, "nonfinite": int(broken)},
            "change_rms": change,
            "change_to_weight": change / weight if change is not None and weight else None,
            "unknown": unknown,
        }

    def _change(self, each: AdaptedWeight, added: TensorRef) -> float:
        """A plain product's norm follows from its factors, without forming a weight-sized one."""
        plain = each.kind == "lora" and each.tensors.keys() <= {"up", "down", "alpha"}
        if not plain or each.experts:
            return _rms(added)
        up, down = (
            self._values[each.tensors[role]].read().double().flatten(1) for role in ("up", "down")
        )
        squares = float(((up.T @ up) * (down @ down.T)).sum().clamp(min=0))
        return abs(each.scale or 0.0) * math.sqrt(squares / max(1, math.prod(added.shape)))


def _rms(ref: TensorRef) -> float:
    squares = sum(
        float(floats(ref, rows).double().square().sum()) for rows in row_chunks(ref.shape)
    )
    return math.sqrt(squares / max(1, math.prod(ref.shape)))
