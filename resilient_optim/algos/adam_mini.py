"""Adam-mini: Adam with one second moment for each head or neuron, instead of each weight.

Keeps 4 bytes per weight, or 1.03 with `state_format="8bit"`, and takes AdamW's rates. It needs the
parameters' names.

Zhang et al., 2024, arXiv:2406.16793. The default partition is the official package's (1.1.1), with
two additions: GPT-2's fused projection is cut by heads, and a head may have any width.
`partition="gist"` is that of Timothe Laborie's version for Qwen2.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ..kernels.ops import Value
from ..kernels.replay.alike import Each
from ..kernels.update import Operand, Outer, Update, matrix_shape, widened
from ..schema.errors import InvalidArgumentError
from ..schema.slots import FP32, Fill, Shape, Slot
from .adam import ADAM_LIMITS, adam_operands, adam_rule, adam_slots
from .base import CommonOptions, Group, Params
from .cohorts import Cohort, CohortOptimizer
from .core.launch_cache import cacheable
from .core.param_names import unpacked
from .core.state import State
from .helpers.adam_mini_blocks import (
    OFFICIAL,
    Blocks,
    check_overrides,
    choose_blocks,
    geometry_of,
    is_decayed,
)
from .helpers.grad_statistics import square
from .limits import COUNT, Limits, check_limits
from .sharding import WHOLE

_log = logging.getLogger(__name__)


def adam_mini_rule(
    weight: Value,
    grad: Value,
    m: Value,
    *,
    scale: Value,
    correction1: Value,
    lr: float,
    beta1: float,
    weight_decay: float,
) -> tuple[Value, Value]:
    m = beta1 * m + (1 - beta1) * grad
    return weight * (1 - lr * weight_decay) - (lr * correction1) * m * scale, m


def _elementwise_rule(
    weight: Value, grad: Value, m: Value, v: Value, **operands: Any
) -> tuple[Value, ...]:
    return adam_rule(weight, grad, m, v, **operands)


class _Substrings:
    """A mutable set of substrings, as in the official class. It is in the groups, to be saved."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = name

    def __get__(self, optimizer: AdamMini | None, owner: type) -> Any:
        if optimizer is None:
            return self
        self.__set__(optimizer, optimizer.param_groups[0][self.key])
        return optimizer.defaults[self.key]

    def __set__(self, optimizer: AdamMini, substrings: set[str]) -> None:
        shared = substrings if isinstance(substrings, set) else set(substrings)
        for group in (optimizer.defaults, *optimizer.param_groups):
            group[self.key] = shared


class AdamMini(CohortOptimizer):
    """The width and head counts that are not given come from the model's `config`.

    `overrides` maps parts of names to `"element"`, `"row"`, `"column"`, `"head"`, `"qkv"`,
    `"pieces"`, `"tensor"` or a number of consecutive elements, and comes before the `partition`.
    `partition_table()` shows the result, and `verbose` logs it. `model_sharding` is ignored.
    The partitions' rules are in `helpers/adam_mini_blocks.py`. `"gist"` decays biases too.
    """

    moments = (1, 2)
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        "dim": COUNT,
        "n_heads": COUNT,
        "partition": ("official", "gist"),
    }
    steps_shards = applies_clipping = True
    adam_block_names, fused_qkv_names, wqk_names = _Substrings(), _Substrings(), _Substrings()
    embd_names, output_names, wv_names = _Substrings(), _Substrings(), _Substrings()
    attn_proj_names, mlp_names = _Substrings(), _Substrings()

    def __init__(
        self,
        named_parameters: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        dim: int | None = None,
        n_heads: int | None = None,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        partition: str = "official",
        overrides: Mapping[str, str | int] | None = None,
        verbose: bool = True,
        model_sharding: bool | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        params: Any = named_parameters
        params = params if isinstance(params, nn.Module | Tensor) else list(params)
        given = {"dim": dim, "n_heads": n_heads, "n_kv_heads": n_kv_heads, "head_dim": head_dim}
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            **_geometry(params, {key: n for key, n in given.items() if n is not None}),
            "partition": partition,
            "overrides": _as_pairs(overrides or {}),
            **{key: set(substrings) for key, (_, substrings) in OFFICIAL.items()},
        }
        super().__init__(params, defaults, **common)
        if verbose and _log.isEnabledFor(logging.INFO):
            _log.info("Adam-mini's blocks:\n%s", self.partition_table())

    def validate(self, group: Group) -> None:
        super().validate(group)
        optional = {key: COUNT for key in ("n_kv_heads", "head_dim") if group[key] is not None}
        check_limits("AdamMini", group, optional)
        check_overrides(group["overrides"])
        dim, heads, kv_heads = group["dim"], group["n_heads"], group["n_kv_heads"]
        if (not group["head_dim"] and dim * dim % heads) or heads % (kv_heads or 1):
            raise InvalidArgumentError(
                f"AdamMini: n_heads must divide dim squared, and n_kv_heads must divide n_heads, "
                f"but dim={dim}, n_heads={heads} and n_kv_heads={kv_heads}."
            )

    def add_param_group(self, param_group: Group) -> None:
        group = unpacked(param_group)
        if "overrides" in group:
            group["overrides"] = _as_pairs(group["overrides"])
        if self.module is None and group["params"] and not group["param_names"]:
            raise InvalidArgumentError(
                "AdamMini chooses its blocks by name. Pass the model, or model.named_parameters()."
            )
        super().add_param_group(group)

    def _blocks(self, param: Tensor, shape: Shape, group: Group) -> Blocks:
        return choose_blocks(self.name_of(param) or "", tuple(shape), group)

    def _partition(self) -> list[tuple[Tensor, Blocks]]:
        groups = self.param_groups
        return [(p, self._blocks(p, p.shape, group)) for group in groups for p in group["params"]]

    def blocks(self) -> dict[str, str]:
        """What shares a second moment, for each parameter by name."""
        return {self.label(p): blocks.describe(p.shape) for p, blocks in self._partition()}

    def count_block(self) -> dict[str, int]:
        """How many parameters are cut in each way."""
        return dict(Counter(self.blocks().values()))

    def partition_table(self) -> str:
        """`blocks()` as text, one parameter to a line."""
        blocks = self.blocks()
        width = max(map(len, blocks), default=0)
        return "\n".join(f"{name:{width}}  {text}" for name, text in blocks.items())

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        m, v = adam_slots(group).values()
        along, number = self._blocks(param, shape, group)
        if along == "element":
            return {"m": m, "v": v}
        layouts: dict[str, dict[str, Any]] = {
            "rows": {"axes": (0, None), "shape": (number, 1)},
            "columns": {"axes": (None, 1), "shape": (1, number)},
            "flat": {"axes": "opaque", "shape": (number, 1), "fill": Fill.RESET},
            "tensor": {"axes": ()},
        }
        return {"m": m, "vmean": replace(v, storage=FP32, **layouts[along])}

    @cacheable
    def kinship(self, state: State) -> Hashable:
        slot = state.slots.get("vmean")
        # An edited parameter has a bias correction of its own.
        return id(state) if state.has_births else slot and (slot.axes, slot.shape)

    def update_cohort(self, cohort: Cohort) -> Sequence[Update]:
        group, state = cohort.group, cohort.first
        shared = adam_operands(group, state)
        operands: dict[str, Operand | Each] = {name: _of_one(o) for name, o in shared.items()}
        if decay := float(group["weight_decay"]):
            names = map(self.name_of, cohort.params)
            operands["weight_decay"] = Each([decay * is_decayed(n or "", group) for n in names])
        if "vmean" not in state.slots:
            return self.elementwise_cohort(_elementwise_rule, cohort, operands)
        operands = {key: operands[key] for key in ("correction1", "lr", "beta1", "weight_decay")}
        operands["scale"] = _scales(cohort.gradients(), cohort)
        return self.elementwise_cohort(adam_mini_rule, cohort, operands)


def _of_one(operand: Operand) -> Operand:
    """A bias correction by row and column, stacked for the one member of its cohort."""
    if isinstance(operand, Outer):
        return Outer(operand.rows[None], operand.columns[None], operand.combine)
    return operand


def _sums(grads: list[Tensor], cohort: Cohort, number: int) -> Tensor:
    """Each block's sum of squares. Blocks of one row stay on their rank; others are all-reduced."""
    state = cohort.first
    axes, shard = state.slots["vmean"].axes, state.shard
    if axes == "opaque" and shard is WHOLE:
        return cohort.reduce(square, [grad.reshape(number, -1) for grad in grads], rows="sum")[0]
    if axes == "opaque":  # a block may lie across two ranks
        squares = square(widened(state.clipped(torch.stack(grads))))
        return shard.sum_segments(squares.flatten(1), state.size, number)
    if axes == (None, 1):
        _, sums = cohort.reduce(square, grads, columns="sum")
    else:
        sums, _ = cohort.reduce(square, grads, rows="sum")
    if axes == (0, None):
        return (
            sums if number == state.shape[0] else shard.sum_segments(sums, state.shape[0], number)
        )
    return shard.sum(sums.unflatten(1, (number, sums.shape[1] // number)).sum(2))


def _scales(grads: list[Tensor], cohort: Cohort) -> Outer | Each:
    """Update the blocks' second moments, and return the inverses of Adam's denominator."""
    group, state = cohort.group, cohort.first
    slot, shard = state.slots["vmean"], state.shard
    beta2, number = float(group["betas"][1]), max(slot.shape, default=1)
    axis = {(0, None): 0, (None, 1): 1}.get(slot.axes)  # type: ignore[arg-type]
    means = _sums(grads, cohort, number).mul_(number / state.size)
    vmean = cohort.average("vmean", means, beta2).view_as(means)

    correction: Tensor | float = 1 / (1 - beta2**state.step)
    if axis is not None and (births := state.births(axis)) is not None:
        # A block's step count is that of its oldest entry.
        births = births.view(number, -1).amin(1)
        correction = state.correction_since(
            shard.cut(births) if shard.cuts(slot) else births, beta2
        )
    scale = vmean.mul_(correction).sqrt_().add_(group["eps"]).reciprocal_()

    def spread(length: int) -> Tensor:
        return scale[:, :, None].expand(-1, -1, length // number).contiguous().flatten(1)

    if slot.axes == "opaque":
        return Each([shard.cut(whole.view(state.shape)) for whole in spread(state.size)])
    rows, columns = matrix_shape(grads[0].shape)
    if axis == 1:
        return Outer(scale.new_ones(rows).expand(len(grads), -1), spread(columns), "mul")
    per_row = spread(state.shape[0] if axis == 0 else rows)
    per_row = shard.cut(per_row.T).T if axis == 0 and not shard.cuts(slot) else per_row
    return Outer(per_row.contiguous(), scale.new_ones(columns).expand(len(grads), -1), "mul")


def _as_pairs(overrides: Any) -> Any:
    """As a tuple, since some tools flatten a group's dictionaries and lose the empty ones."""
    return tuple(overrides.items()) if isinstance(overrides, Mapping) else overrides


def _geometry(params: Any, given: dict[str, int]) -> dict[str, int | None]:
    """The arguments, or else what the config says, or else the official defaults."""
    members = params if isinstance(params, list) else [params]
    members = [m.get("params") if isinstance(m, dict) else m for m in members]
    known = next((geometry_of(m) for m in members if isinstance(m, nn.Module)), {})
    if any(known.get(key) != given[key] for key in given.keys() & {"dim", "n_heads"}):
        known = {key: known[key] for key in known.keys() & {"dim", "n_heads"}}
    geometry: Group = {"dim": 2048, "n_heads": 32, "n_kv_heads": None} | known | given
    check_limits("AdamMini", geometry, {"dim": COUNT, "n_heads": COUNT})
    dim, heads = geometry["dim"], geometry["n_heads"]
    # The queries tell how wide a head is, which need not be dim / n_heads.
    named = [m for m in members if isinstance(m, tuple)]
    named += [pair for m in members if isinstance(m, nn.Module) for pair in m.named_parameters()]
    queries = (p for name, p in named if name.endswith(("q_proj.weight", "wq.weight")))
    width = next((len(p) for p in queries if p.shape[1:] == (dim,)), dim)
    return {"head_dim": None if width % heads else width // heads} | geometry
