"""Trion: Muon on the few cosine directions that hold most of the momentum.

Keeps one momentum per hidden weight, and Adam's moments for embeddings, heads and vectors. Rates
are Muon's: with the default scaling, `lr` is about the spectral norm of a step.

Modoranu et al., 2025, arXiv:2505.17967; it builds on Muon (Jordan et al., 2024) and Dion (Ahn et
al., 2025). Beyond the original, a kernel is a matrix of its first axis against the others, and a
rank above the shorter side is cut to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import Unpack

from ..containers import LowRank, low_rank
from ..kernels.newton_schulz import newton_schulz
from ..kernels.update import Encoded, Update, matrix_shape
from ..schema.errors import InvalidArgumentError
from ..schema.slots import Role, Shape, Slot
from .adam import ADAM_LIMITS, adam_operands, adam_rule, adam_slots
from .base import CommonOptions, Group, Params
from .core.param_names import unpacked
from .core.state import State
from .helpers.hidden_matrices import is_hidden, outer_parameters
from .helpers.owners import MatrixTask, OwnerOptimizer
from .helpers.weight_update import accumulated, add_in_subspace, descend_in_subspace, write_back
from .limits import BOOLEAN, COUNT, NOT_NEGATIVE, Limits
from .sharding import WHOLE, gradient

SCALINGS: dict[str, Callable[[int, int], float]] = {
    "kj": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "none": lambda rows, columns: 1.0,
    "kimi": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "dion": lambda rows, columns: math.sqrt(rows / columns),
}
COEFFICIENTS = {
    "torch": ((3.4445, -4.7750, 2.0315),) * 5,
    "triton": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
"""By `ns_type`, under the original's names. Both run on any device."""
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Trion(OwnerOptimizer):
    """A group with `use_muon=True` takes Trion's steps, one with False takes Adam's at `aux_lr`.

    A group that does not say is split in two: hidden matrices, and then all the rest.
    `ns_dtype=None` means `"fp32"` on the CPU and `"bf16"` elsewhere, at each step.

    Ranks share out the matrices under FSDP2, when it is built from a `DistributedDataParallel`
    module, or when `process_group` names the ranks whose gradients are averaged.
    """

    steps_shards = True
    limits: ClassVar[Limits] = {
        **ADAM_LIMITS,
        "aux_lr": NOT_NEGATIVE,
        "momentum": "[0, 1]",
        "rank": COUNT,
        "use_muon": BOOLEAN,
        "use_makhoul": BOOLEAN,
        "ns_type": tuple(COEFFICIENTS),
        "ns_dtype": (None, *_DTYPES),
        "scaling_type": tuple(SCALINGS),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        rank: int = 128,
        use_makhoul: bool = False,
        ns_type: str = "torch",
        ns_dtype: str | None = None,
        scaling_type: str = "kj",
        aux_lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        process_group: dist.ProcessGroup | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "use_muon": True,
            "rank": rank,
            "use_makhoul": use_makhoul,
            "scaling_type": scaling_type,
            "ns_type": ns_type,
            "ns_dtype": ns_dtype,
            "aux_lr": aux_lr,
            "betas": betas,
            "eps": eps,
        }
        self.find_replicas(params, process_group)
        super().__init__(params, defaults, **common)

    def divides(self, group: Group) -> bool:
        return group["use_muon"]

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        group = unpacked(param_group)
        self.validate(self.defaults | group)
        # A group's own rate, as under layer-wise decay, scales both of its halves alike.
        share = group["lr"] / self.defaults["lr"] if "lr" in group and self.defaults["lr"] else 1
        aux_lr = group.get("aux_lr", self.defaults["aux_lr"] * share)
        if "use_muon" not in group:
            hidden, rest = _split(group, given if isinstance(given, nn.Module) else self.module)
            parts = [hidden | {"use_muon": True}, rest | {"use_muon": False, "lr": aux_lr}]
            for part in [part for part in parts if part["params"]] or parts[:1]:
                super().add_param_group(part)
            return
        for index, param in enumerate(group["params"]):
            if group["use_muon"] and param.ndim < 2:
                names = group["param_names"]
                raise _not_a_matrix(names[index] if names else f"parameter {index}", param.shape)
        super().add_param_group(group if group["use_muon"] else {"lr": aux_lr} | group)

    def slots_of(self, param: Tensor, shape: Shape, group: Group) -> dict[str, Slot]:
        if not group["use_muon"]:
            return adam_slots(group)
        if len(shape) < 2:
            raise _not_a_matrix(self.label(param), shape)
        # It is kept in the weights' own coordinates, so an edit that changes the basis is harmless.
        return {"momentum_buffer": Slot(Role.SUM, 1, group["momentum"])}

    def update(self, group: Group, state: State, param: Tensor) -> Update | None:
        if group["use_muon"]:
            return None  # `_step_round` updates it
        return self.elementwise(adam_rule, state, param, adam_operands(group, state))

    def optimizer_step(self) -> None:
        super().optimizer_step()
        for tasks in self.rounds():
            self._step_round(tasks)

    def _step_round(self, tasks: list[MatrixTask]) -> None:
        """Run each stage for all matrices, so that ranks compute in parallel, then broadcast."""
        steps = [_MatrixStep(task) for task in tasks]
        for step in steps:
            step.orthogonalise()
        for step in steps:
            step.apply(self.weight(step.task.param))


class _MatrixStep:
    """Advance the momentum, orthogonalise its strongest part, and step along that."""

    def __init__(self, task: MatrixTask) -> None:
        self.task, (group, state, param, *_) = task, task
        rows, columns = matrix_shape(param.shape)
        # The original's two routes disagree on the basis unless the matrix is wide. Both are kept.
        basis = "dct2" if group["use_makhoul"] or rows < columns else "dct3"
        self.chosen = LowRank.zeros(low_rank(group["rank"], basis), param.shape, param.device)
        self.direction = torch.empty_like(self.chosen.coefficients)
        if "momentum_buffer" in state:  # among replicas, on the owner alone
            self.momentum = accumulated(state["momentum_buffer"], gradient(param))
            self.whole = state.shard.gather(self.momentum, to=task.worker)

    def orthogonalise(self) -> None:
        if not self.task.mine:
            return
        group, chosen = self.task.group, self.chosen
        chosen.fit(self.whole, backend=group["backend"], by_fft=group["use_makhoul"])
        dtype = _DTYPES[group["ns_dtype"] or ("fp32" if self.whole.is_cpu else "bf16")]
        kind = group["ns_type"]
        arguments = chosen.coefficients, COEFFICIENTS[kind], dtype, group["backend"]
        self.direction.copy_(newton_schulz(*arguments, prefer_triton=kind == "triton"))

    def apply(self, weight: Encoded) -> None:
        (group, state, param, ranks, worker), chosen = self.task, self.chosen
        if ranks is not None:
            # The ranks that hold rows of the momentum must also know what to take out of it.
            spent = [] if state.shard is WHOLE else [chosen.coefficients]
            ranks.broadcast([chosen.parts["indices"], self.direction, *spent], worker)
        if "momentum_buffer" in state:
            loss = float(group["momentum"]) - 1
            add_in_subspace(self.momentum, chosen, chosen.coefficients, state, alpha=loss)
            write_back(state["momentum_buffer"], self.momentum, group, state)
        rate = float(group["lr"]) * SCALINGS[group["scaling_type"]](*matrix_shape(param.shape))
        descend_in_subspace(weight, chosen, self.direction, rate, group, state)


def _split(group: Group, model: nn.Module | None) -> tuple[Group, Group]:
    outer = outer_parameters(model) if model is not None else set()
    params, names = group["params"], group["param_names"]
    hidden = [is_hidden(p, names[i] if names else "", outer) for i, p in enumerate(params)]

    def part(wanted: bool) -> Group:
        chosen = [index for index, verdict in enumerate(hidden) if verdict == wanted]
        own_names = [names[index] for index in chosen] if names else []
        return group | {"params": [params[index] for index in chosen], "param_names": own_names}

    return part(True), part(False)


def _not_a_matrix(label: str, shape: Shape) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Trion: {label} has shape {tuple(shape)}, but a group with use_muon=True takes only "
        "matrices and kernels. Move it to one with use_muon=False, or leave use_muon out."
    )
