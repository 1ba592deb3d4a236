"""Trion: Muon on the few cosine directions that hold most of the momentum.

Keeps one momentum per hidden weight, and Adam's moments for embeddings, heads and vectors. Rates
are Muon's: with the default scaling, `lr` is about the spectral norm of a step.

Modoranu et al., 2025, arXiv:2505.17967; it builds on Muon (Jordan et al., 2024) and Dion (Ahn et
al., 2025). Beyond the original, a kernel is a matrix of its first axis against the others, and a
rank above the shorter side is cut to it.
"""

from __future__ import annotations

from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from ..containers.lowrank import LowRankStack, low_rank
from ..kernels.matrices.newton_schulz import newton_schulz
from ..kernels.update import Encoded
from ..schema.errors import warn
from ..schema.slots import Role, Shape, Slot
from .base import CommonOptions, Group, Params
from .helpers.orthogonal import CYCLED, QUINTIC, SCALINGS, OrthogonalOptimizer, ns_dtype
from .helpers.owners import MatrixTask
from .limits import BOOLEAN, COUNT, Limits
from .sharding import WHOLE

COEFFICIENTS = {
    "torch": (QUINTIC,) * 5,
    "triton": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
"""By `ns_type`, under the original's names. Both run on any device."""
_NEVER_BY_FFT = 64
"""Up to this shorter side, `use_makhoul` only chooses the basis: FFTs are not batched."""


class _TrionStep:
    """Advance the momentum, orthogonalise its strongest part, and step along that."""

    def __init__(self, task: MatrixTask) -> None:
        self.task, (group, states, params) = task, task.batch
        rows, columns = task.shape[-2:]
        # The original's two routes disagree on the basis unless the matrix is wide. Both are kept.
        basis = "dct2" if group["use_makhoul"] or rows < columns else "dct3"
        storage = low_rank(group["rank"], basis, stack=True)
        self.chosen = LowRankStack.zeros(storage, task.shape, params[0].device)
        if "momentum_buffer" in states[0]:  # among replicas, on the owner alone
            self.momentum = task.batch.accumulated("momentum_buffer")
            self.whole = task.gathered(self.momentum)
        if not task.mine:
            self.direction = torch.empty_like(self.chosen.coefficients)

    def orthogonalise(self) -> None:
        group, chosen = self.task.batch.group, self.chosen
        by_fft = group["use_makhoul"] and min(chosen.sides) > _NEVER_BY_FFT
        chosen.fit(self.whole.view(chosen.shape), backend=group["backend"], by_fft=by_fft)
        kind = group["ns_type"]
        arguments = COEFFICIENTS[kind], ns_dtype(group, self.whole), group["backend"]
        direction = newton_schulz(chosen.coefficients, *arguments, prefer_triton=kind == "triton")
        self.direction = direction.float()

    def apply(self, weights: list[Encoded]) -> None:
        (batch, ranks, worker, _), chosen = self.task, self.chosen
        group, state = batch.group, batch.states[0]
        if ranks is not None:
            # The ranks that hold rows of the momentum must also know what to take out of it.
            spent = [] if state.shard is WHOLE else [chosen.coefficients]
            ranks.broadcast([chosen.parts["indices"], self.direction, *spent], worker)
        if "momentum_buffer" in state:
            loss = float(group["momentum"]) - 1
            batch.add_in_subspace(self.momentum, chosen, chosen.coefficients, alpha=loss)
            batch.write_back("momentum_buffer", self.momentum)
        scale = SCALINGS[group["scaling_type"]](*chosen.sides)
        batch.descend_in_subspace(weights, chosen, self.direction, float(group["lr"]) * scale)


class Trion(OrthogonalOptimizer):
    """A group with `use_muon=True` takes Trion's steps, one with False takes Adam's at `aux_lr`.

    A group that does not say is split in two: hidden matrices, and then all the rest.
    `ns_dtype=None` means `"fp32"` on the CPU and `"bf16"` elsewhere, at each step.

    `scaling_type` is the factor for an R x C matrix: `"kj"` sqrt(max(1, R/C)), `"kimi"`
    0.2 sqrt(max(R, C)), `"dion"` sqrt(R/C) or `"none"`. `ns_type="triton"` takes the original's
    second set of coefficients, and on CUDA our products for large matrices too. `use_makhoul`
    transforms by FFT; as in the original, tall and square matrices then have another basis.

    Ranks share out the matrices under FSDP2, when it is built from a `DistributedDataParallel`
    module, or when `process_group` names the ranks whose gradients are averaged.
    """

    matrix_step = _TrionStep
    limits: ClassVar[Limits] = {
        **OrthogonalOptimizer.limits,
        "rank": COUNT,
        "use_makhoul": BOOLEAN,
        "ns_type": tuple(COEFFICIENTS),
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
        stacked: bool | None = None,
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
            "stacked": stacked,
        }
        self.find_replicas(params, process_group)
        super().__init__(params, defaults, **common)

    def _check_options(self) -> None:
        matrices = (group for group in self.param_groups if group["use_muon"])
        if not self._options and any(CYCLED in group for group in matrices):
            warn(
                "The scheduler cycles beta1 in Trion's Adam groups, but not the momentum of its "
                "matrices. Set their groups' momentum yourself, or pass cycle_momentum=False."
            )
        super()._check_options()

    def slots(self, shape: Shape, group: Group) -> dict[str, Slot]:
        # It is kept in the weights' own coordinates, so an edit that changes the basis is harmless.
        return {"momentum_buffer": Slot(Role.SUM, 1, group["momentum"])}
