"""MicroAdam's step over plain tensors, with one fp32 temporary of the parameter's size."""

from __future__ import annotations

import torch
from torch import Tensor

from . import dispatch
from .compression import FourBit, Selection, spans

QUANTISATION_ERROR = -2
"""The `alpha` that applies what the 4-bit codes lose to the weights, without a learning rate."""


def micro_adam_step(
    grad: Tensor,
    window: Selection,
    error: FourBit,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    alpha: float,
    backend: str = "auto",
) -> Tensor:
    """Advance the window and the error in place, and return what to subtract from the weights."""
    work = grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(-1)
    newest = (step - 1) % len(window.values)
    (beta1, beta2), (gain1, gain2) = betas, ((1 - beta) / (1 - beta**step) for beta in betas)
    ages = range(min(step, len(window.values)))
    gains = [(gain1 * beta1**age, gain2 * beta2**age) for age in ages]
    if work.is_cpu and backend != "triton" and dispatch.choose(backend, work.device):
        from .cpu import micro_adam as fused

        if fused.fits(len(work), window, error):
            fused.run(work, window, error, newest, gains, lr=lr, eps=eps, alpha=alpha)
            return work.view(grad.shape)
    for span in spans(work, error.block):
        span.of(work).add_(error.decode(span))
    for span in spans(work, window.block):
        blocks = span.of(work)
        blocks.scatter_(1, window.select(newest, span, blocks), 0.0)
    _keep_error(work, error, lr, alpha)
    _add_adam_step(work, window, newest, gains, lr, eps)
    return work.view(grad.shape)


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
