"""Muon: each hidden matrix steps along its momentum, with the singular values pushed to 1.

Keeps one momentum per hidden weight, and Adam's moments for embeddings, heads and vectors. With
the default scaling, `lr` is about the spectral norm of a step; with Moonshot's, it is AdamW's rate.

Jordan et al., 2024; Moonshot's scaling: Liu et al., 2025, arXiv:2502.16982; 8-bit momentum:
arXiv:2509.23106. The arguments, the defaults and the order of operations are `torch.optim.Muon`'s.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import Unpack

from ..kernels.matrices.newton_schulz import iterated, norms
from ..kernels.update import Encoded
from ..migration.groups import DECOUPLED
from ..migration.remap import initial_state
from ..schema.errors import InvalidArgumentError
from ..schema.slots import STEP, STEP_SLOT, Role, Shape, Slot
from ..schema.snapshot import OptimizerState
from .base import CommonOptions, Group, Params
from .helpers.hidden_matrices import is_named_as_table, scales
from .helpers.orthogonal import CYCLED, QUINTIC, SCALINGS, OrthogonalOptimizer, ns_dtype
from .helpers.owners import MatrixTask
from .limits import BETAS, BOOLEAN, NOT_NEGATIVE, Limits

_SCALINGS = {None: SCALINGS["kj"], "original": SCALINGS["kj"], "match_rms_adamw": SCALINGS["kimi"]}


class _MuonStep:
    def __init__(self, task: MatrixTask) -> None:
        self.task, batch = task, task.batch
        group, param = batch.group, batch.params[0]
        empty = partial(torch.empty, dtype=ns_dtype(group, param), device=param.device)
        if "momentum_buffer" in batch.states[0]:  # among replicas, on the owner alone
            grads, decay = batch.gradients(), float(group["momentum"])
            momenta = batch.opened("momentum_buffer")
            updates = momenta.unbind()
            torch._foreach_lerp_(updates, grads, 1 - decay)
            batch.write_back("momentum_buffer", momenta, decayed=decay < 1)
            if group["nesterov"]:
                updates = torch._foreach_lerp(grads, updates, decay)
            own = empty(momenta.shape)
            torch._foreach_copy_(own.unbind(), updates)
            self.direction = task.gathered(own)
        if not task.mine:
            self.direction = empty(len(batch.params), *param.shape)

    def orthogonalise(self) -> None:
        group, matrices = self.task.batch.group, self.direction.view(self.task.shape)
        a, b, c = map(float, group["ns_coefficients"])
        matrices.div_(norms(matrices).clamp(min=group["eps"]))
        iterated(matrices, [(a, b, c)] * group["ns_steps"], group["backend"])

    def apply(self, weights: list[Encoded]) -> None:
        task, (batch, ranks, worker, _) = self.task, self.task
        if ranks is not None:
            ranks.broadcast([self.direction], worker)
        scale = _SCALINGS[batch.group["adjust_lr_fn"]](*task.shape[-2:])
        batch.descend(
            weights, map(task.shard.cut, self.direction), float(batch.group["lr"]) * scale
        )


class Muon(OrthogonalOptimizer):
    """A group with `use_muon=True` takes Muon's steps, one with False takes Adam's.

    A group that does not say is split in two: hidden matrices, and then all the rest, whose `lr`
    and `eps` are `aux_lr` and `aux_eps`. Ranks share out the matrices as under `Trion`.

    `adjust_lr_fn` is the factor for an R x C matrix: None or `"original"` sqrt(max(1, R/C)), or
    `"match_rms_adamw"` 0.2 sqrt(max(R, C)). `eps` is the least norm that a matrix is divided by.
    `ns_dtype=None` means `"fp32"` on the CPU and `"bf16"` elsewhere. Both halves are decayed.
    """

    family = "muon"
    matrix_step = _MuonStep
    limits: ClassVar[Limits] = {
        **OrthogonalOptimizer.limits,
        "nesterov": BOOLEAN,
        "ns_steps": "int [0, 100)",
        "adjust_lr_fn": tuple(_SCALINGS),
        "aux_betas": BETAS,
        "aux_eps": NOT_NEGATIVE,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: str | None = "bf16",
        stacked: bool | None = None,
        aux_lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        aux_eps: float = 1e-10,
        process_group: dist.ProcessGroup | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        defaults_of_matrices = {
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "ns_dtype": ns_dtype,
            "stacked": stacked,
            "use_muon": True,
        }
        # With "betas" among the defaults, OneCycleLR would cycle those and not the momentum.
        adam = {"aux_lr": aux_lr, "aux_betas": betas, "aux_eps": aux_eps}
        self.find_replicas(params, process_group)
        super().__init__(params, {**defaults, **defaults_of_matrices, **adam}, **common)

    def validate(self, group: Group) -> None:
        super().validate(group)
        given = group["ns_coefficients"]
        numbers = given if isinstance(given, Sequence) else ()
        if len(numbers) != 3 or not all(isinstance(n, Real) and math.isfinite(n) for n in numbers):
            raise InvalidArgumentError(
                f"{type(self).__name__}: ns_coefficients must be three numbers, not {given!r}."
            )

    def adam_options(self, group: Group) -> Group:
        known = self.defaults | group
        own = {"betas": known.get("betas", known["aux_betas"]), "eps": known["aux_eps"]}
        return super().adam_options(group) | own

    def _check_options(self) -> None:
        for group in self.param_groups:  # a scheduler cycles one key, in the groups of both kinds
            if not group["use_muon"]:
                group.setdefault("betas", group["aux_betas"])  # if it was turned off by hand
                if CYCLED in group:
                    group["betas"] = group["momentum"], *group["betas"][1:]
        super()._check_options()

    def outer_parameters(self, model: nn.Module) -> set[Tensor]:
        return super().outer_parameters(model) | scales(model)

    def is_hidden(self, param: Tensor, name: str, outer: set[Tensor]) -> bool:
        return super().is_hidden(param, name, outer) and not is_named_as_table(name)

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        return {"momentum_buffer": Slot(Role.AVERAGE, 1, group["momentum"])}

    @classmethod
    def adopted(cls, saved: OptimizerState) -> OptimizerState:
        """Also `torch.optim.Muon`'s state, which counts no steps, and an Adam's from beside it."""
        groups = []
        for group in saved.groups:
            own: Group = {"use_muon": "betas" not in group.options} | group.options
            if CYCLED in own and not own["use_muon"]:
                own.setdefault("momentum", own["betas"][0])
            if DECOUPLED in own:
                own["decouple"] = own.pop(DECOUPLED)
            groups.append(replace(group, options=own))
        count = {STEP: initial_state(STEP_SLOT.resolve(()), None)}
        params = {
            name: replace(state, slots=count | state.slots) if state.slots else state
            for name, state in saved.params.items()
        }
        return replace(saved, groups=groups, params=params)
