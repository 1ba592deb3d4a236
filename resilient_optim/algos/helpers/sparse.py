"""Run a dense rule on just the rows that a sparse gradient touches."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.update import Encoded, Operand, Rule, Update, widened


class TouchedRows:
    """The indices of the first axis that a gradient stores, and its dense slices there."""

    def __init__(self, grad: Tensor, height: int = 1) -> None:
        """With a `height`, the other rows of their bands are included, with a gradient of zero."""
        # Duplicates are added up in at least fp32, and in a copy: the gradient stays as it is.
        grad = widened(grad).coalesce()
        first, *others = grad.indices()
        self.bands, places = (first // height).unique_consecutive(return_inverse=True)
        rows = (self.bands[:, None] * height + torch.arange(height, device=grad.device)).flatten()
        self.rows = rows if height == 1 else rows[rows < len(grad)]
        self.grad = grad.values().new_zeros(len(self.rows), *grad.shape[1:])
        self.grad[(places * height + first % height, *others)] = grad.values()

    def _index(self, whole: Encoded) -> Tensor:
        return self.rows if whole.height == 1 else self.bands

    def apply(
        self,
        rule: Rule,
        weight: Encoded,
        states: Mapping[str, Encoded],
        operands: Mapping[str, Operand],
        seed: int,
        backend: str,
    ) -> None:
        """Update these rows at once. The operands are for these rows alone."""
        cut = {name: self._gather(state) for name, state in states.items()}
        update = Update(rule, self._gather(weight), self.grad, cut, operands, seed)
        dispatch.run([update], backend)
        pairs = zip([weight, *states.values()], [update.weight, *cut.values()], strict=True)
        for whole, rows in pairs:
            for name, part in whole.parts.items():
                part[self._index(whole)] = rows.parts[name]

    def _gather(self, whole: Encoded) -> Encoded:
        rows: Any = copy.copy(whole)
        rows.shape = self.grad.shape
        rows.parts = {name: part[self._index(whole)] for name, part in whole.parts.items()}
        return rows


def has_rows(grad: Tensor, weight: Encoded) -> bool:
    """Whether `TouchedRows` can serve: a scalar has no rows, and one scale may span them all."""
    return grad.sparse_dim() > 0 and weight.rows(range(1)) is not None
