"""MicroAdam's step over plain tensors of one size, with one fp32 temporary of each."""

from __future__ import annotations

from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from . import dispatch
from .batch import Backend
from .compression import FourBit, MicroAdamScalars, MicroAdamState, Selection, kept, spans

QUANTISATION_ERROR = -2
"""The `alpha` that applies what the 4-bit codes lose to the weights, without a learning rate."""


def micro_adam_step(
    grads: list[Tensor],
    states: list[MicroAdamState],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    alpha: float,
    backend: str = "auto",
) -> Tensor:
    """Advance the windows and the errors in place, and return the weights' decrements, stacked."""
    stack = grads[0].new_empty(len(grads), *grads[0].shape, dtype=torch.float32)
    torch._foreach_copy_(stack.unbind(), grads)
    work, rows = stack.view(len(grads), -1), len(states[0].window.values)
    (beta1, beta2), (gain1, gain2) = betas, ((1 - beta) / (1 - beta**step) for beta in betas)
    gains = [(gain1 * beta1**age, gain2 * beta2**age) for age in range(min(step, rows))]
    scalars = MicroAdamScalars((step - 1) % rows, gains, float(lr), float(eps), float(alpha))
    if fused := _fused(work, states, scalars, backend):
        fused.run_micro_adam(work, states, scalars)
        torch.autograd.graph.increment_version([part for state in states for part in state.parts])
    else:
        for row, state in zip(work, states, strict=True):
            _run(row, state, scalars)
    return stack


def _fused(
    work: Tensor, states: list[MicroAdamState], scalars: MicroAdamScalars, backend: str
) -> Backend | None:
    """The backend whose kernels serve these tensors, or None for the torch path."""
    chosen = dispatch.choose(backend, work.device)
    if chosen is None or not _fit(work, states):
        return None
    if backend != "auto":
        return chosen
    block, alpha, device = states[0].window.block, scalars.alpha, work.device
    key = "MicroAdam", block, alpha > 0, alpha < 0, device  # all that a kernel is specialised for
    agrees = partial(_agrees, block, alpha, device)
    return chosen if chosen.passes_check(key, "MicroAdam", agrees) else None


def _fit(work: Tensor, states: list[MicroAdamState]) -> bool:
    """Whether the tensors have the dtypes, shapes and layout that the kernels assume."""
    size, device, (window, error) = work.shape[1], work.device, states[0]
    entries = len(window.values), kept(size, window.block, window.density)
    extremes = torch.bfloat16, (-(-size // error.block),)
    forms = [(torch.int16, entries), (torch.bfloat16, entries), (torch.uint8, ((size + 1) // 2,))]
    expected = [(*form, device) for form in (*forms, extremes, extremes)] * len(states)
    parts = [part for state in states for part in state.parts]
    found = list(map(attrgetter("dtype", "shape", "device"), parts))
    return error.block % 2 == 0 and found == expected and all(map(Tensor.is_contiguous, parts))


def _agrees(block: int, alpha: float, device: torch.device) -> bool:
    """Compare Triton with the torch path: three steps on two tensors with a short last block."""
    size, generator = 2 * block + 5077, torch.Generator().manual_seed(0)
    grads = torch.randn(3, 2, size, generator=generator, dtype=torch.float32, device="cpu")

    def outcome(backend: str) -> list[Tensor]:
        zeros = partial(torch.zeros, device=device)
        entries, grids = (2, kept(size, block, 0.05)), -(-size // 5000)
        states = [
            MicroAdamState(
                Selection(zeros(entries).short(), zeros(entries).bfloat16(), block, 0.05),
                FourBit(
                    zeros((size + 1) // 2).byte(),
                    zeros(grids).bfloat16(),
                    zeros(grids).bfloat16(),
                    5000,
                ),
            )
            for _ in range(2)
        ]
        step = partial(micro_adam_step, lr=0.1, betas=(0.9, 0.99), eps=1e-8, alpha=alpha)
        for number, pair in enumerate(grads.to(device), 1):
            changes = step(list(pair), states, step=number, backend=backend)
        return [*changes, *(state.error.codes.float() for state in states)]

    # A difference in the last bit can change a code, and with it the later steps of that entry.
    return all(
        torch.isclose(ours, theirs, rtol=1e-3, atol=1e-6).float().mean() >= 0.99
        for ours, theirs in zip(outcome("triton"), outcome("torch"), strict=True)
    )


def _run(work: Tensor, state: MicroAdamState, scalars: MicroAdamScalars) -> None:
    (window, error), (newest, gains, lr, eps, alpha) = state, scalars
    for span in spans(work, error.block):
        span.of(work).add_(error.decode(span))
    for span in spans(work, window.block):
        blocks = span.of(work)
        blocks.scatter_(1, window.select(newest, span, blocks), 0.0)
    _keep_error(work, error, lr, alpha)
    _add_adam_step(work, window, newest, gains, lr, eps)


def _keep_error(work: Tensor, error: FourBit, lr: float, alpha: float) -> None:
    """Encode `work`, and leave in it the share of the error that goes to the weights at once."""
    for span in spans(work, error.block):
        blocks = span.of(work)
        error.encode(span, blocks)
        if alpha == QUANTISATION_ERROR:
            blocks.sub_(error.decode(span))
        elif alpha:
            decoded = error.decode(span)
            torch.mul(decoded, lr * alpha, out=blocks)
            error.encode(span, decoded.mul_(1 - alpha))
        else:
            blocks.zero_()


def _add_adam_step(
    work: Tensor,
    window: Selection,
    newest: int,
    gains: list[tuple[float, float]],
    lr: float,
    eps: float,
) -> None:
    """Rebuild both moments from the window. They are zero except at the positions in it."""
    for span in spans(work, window.block):
        blocks = span.of(work)
        first, second = torch.zeros_like(blocks), torch.zeros_like(blocks)
        touched = []
        for age, (gain1, gain2) in enumerate(gains):
            positions, values = window.read((newest - age) % len(window.values), span)
            first.scatter_add_(1, positions, values * gain1)
            second.scatter_add_(1, positions, values.square_().mul_(gain2))
            touched.append(positions)
        positions = torch.cat(touched, 1)
        mean = first.gather(1, positions)
        ratio = (mean / second.gather(1, positions).sqrt_().add_(eps)).masked_fill_(mean == 0, 0)
        # A position that occurs twice is written twice, with the same value.
        blocks.scatter_(1, positions, blocks.gather(1, positions).add_(ratio, alpha=lr))
