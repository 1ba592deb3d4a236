"""MicroAdam's step over plain tensors, with one fp32 temporary of the parameter's size."""

from __future__ import annotations

import torch
from torch import Tensor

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
) -> Tensor:
    """Advance the window and the error in place, and return what to subtract from the weights."""
    work = grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(-1)
    newest = (step - 1) % len(window.values)
    for span in spans(work, error.block):
        span.of(work).add_(error.decode(span))
    for span in spans(work, window.block):
        blocks = span.of(work)
        blocks.scatter_(1, window.select(newest, span, blocks), 0.0)
    _keep_error(work, error, lr, alpha)
    _add_adam_step(work, window, step, lr, betas, eps)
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
    work: Tensor, window: Selection, step: int, lr: float, betas: tuple[float, float], eps: float
) -> None:
    """Rebuild both moments from the window. They are zero except at the positions in it."""
    (beta1, beta2), length = betas, len(window.values)
    gain1, gain2 = ((1 - beta) / (1 - beta**step) for beta in betas)
    for span in spans(work, window.block):
        blocks = span.of(work)
        first, second = torch.zeros_like(blocks), torch.zeros_like(blocks)
        touched = []
        for age in range(min(step, length)):
            positions, values = window.read((step - 1 - age) % length, span)
            first.scatter_add_(1, positions, values * (gain1 * beta1**age))
            second.scatter_add_(1, positions, values.square_().mul_(gain2 * beta2**age))
            touched.append(positions)
        positions = torch.cat(touched, 1)
        mean = first.gather(1, positions)
        ratio = (mean / second.gather(1, positions).sqrt_().add_(eps)).masked_fill_(mean == 0, 0)
        # A position that occurs twice is written twice, with the same value.
        blocks.scatter_(1, positions, blocks.gather(1, positions).add_(ratio, alpha=lr))
