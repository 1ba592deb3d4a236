"""What an adapter adds to its weight, and the weight with that added: lazily, by rows, in fp32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..schema.adapters import FACTORS, AdaptedWeight
from ..schema.errors import UnsupportedFormatError
from ..schema.slots import Shape
from ..schema.snapshot import TensorRef, Weight
from ..tensors.refs import ComputedRef, row_chunks, torch_dtype

Values = Mapping[str, TensorRef]
"""Tensors by their names in the snapshot."""


def values_of(weights: Mapping[str, Weight]) -> dict[str, TensorRef]:
    return {name: ref for name, weight in weights.items() if (ref := weight.dequantised.values)}


def why_unknown(each: AdaptedWeight, values: Values) -> str | None:
    """Why what this adapter does cannot be worked out, as a phrase. None if it can."""
    if each.kind not in ("lora", "loha", "lokr", "bias", "tokens", "copy") or each.variant:
        return f"it is of a kind that cannot be merged ({each.variant or each.kind})"
    if any(name not in values for role, name in each.tensors.items() if role != "alpha"):
        return "it was saved without its values"
    if each.kind == "tokens":
        fits = len(each.indices) == values[each.tensors["rows"]].shape[0]
        return None if fits else "the indices of its tokens are not recorded"
    return "its scale is not recorded" if each.kind != "copy" and each.scale is None else None


def needs_base(each: AdaptedWeight) -> bool:
    """Whether its change depends on the weight's values."""
    return each.kind in ("tokens", "copy") or "magnitude" in each.tensors


def without_magnitude(each: AdaptedWeight) -> AdaptedWeight:
    return replace(each, tensors={r: n for r, n in each.tensors.items() if r != "magnitude"})


def delta(each: AdaptedWeight, values: Values, base: TensorRef | None = None) -> TensorRef:
    """The change to the weight. Only where `needs_base` does that need `base`."""
    _check(each, values)
    if not needs_base(each):
        return _product(each, values, base.shape if base else each.shape)
    if base is None:
        raise _refusal(each, "its base weight is not at hand")
    after = merged(each, values, base, "float32")
    return ComputedRef(base.shape, "float32", lambda rows: after.read(rows) - _read(base, rows))


def merged(
    each: AdaptedWeight, values: Values, base: TensorRef, dtype: str | None = None
) -> TensorRef:
    """`base` with the adapter merged into it, in `dtype` or its own. `each.merged` is not read."""
    _check(each, values)
    compute: Callable[[range | None], Tensor]
    shape = base.shape
    if each.kind == "copy":
        shape, compute = values[each.tensors["copy"]].shape, values[each.tensors["copy"]].read
    elif each.kind == "tokens":
        compute = _with_tokens(each, values[each.tensors["rows"]], base)
    elif "magnitude" in each.tensors:
        compute = _with_magnitude(each, values, base)
    else:
        compute = _sum(each, values, base).read
    kind = dtype or base.dtype
    return ComputedRef(
        shape, kind, lambda rows: compute(rows).to("cpu", torch_dtype(kind), copy=True)
    )


def norms(each: AdaptedWeight, values: Values, base: TensorRef, shape: Shape) -> Tensor:
    """The DoRA magnitude, of this shape, under which the adapter acts as it would without one."""
    whole, axis = _sum(each, values, base), _norm_axis(each, shape)
    squares = [_squares(whole.read(rows), axis).flatten() for rows in row_chunks(base.shape)]
    return (torch.stack(squares).sum(0) if axis else torch.cat(squares)).sqrt().view(shape)


def _refusal(each: AdaptedWeight, reason: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(f"The adapter in {each.module} cannot be applied: {reason}.")


def _check(each: AdaptedWeight, values: Values) -> None:
    if reason := why_unknown(each, values):
        raise _refusal(each, reason)


def _read(ref: TensorRef, rows: range | None = None) -> Tensor:
    return ref.read(rows).to("cpu", torch.float64 if ref.dtype == "float64" else torch.float32)


def _sum(each: AdaptedWeight, values: Values, base: TensorRef) -> TensorRef:
    product = _product(each, values, base.shape)
    return ComputedRef(base.shape, "float32", lambda rows: _read(base, rows) + product.read(rows))


def _with_tokens(
    each: AdaptedWeight, new: TensorRef, base: TensorRef
) -> Callable[[range | None], Tensor]:
    if max(each.indices, default=0) >= base.shape[0] or new.shape[1:] != base.shape[1:]:
        raise _refusal(each, f"its tokens are not all in a weight of shape {base.shape}")

    def compute(rows: range | None) -> Tensor:
        result = _read(base, rows).clone()
        at = torch.tensor(each.indices, device="cpu") - (rows.start if rows else 0)
        here = (at >= 0) & (at < len(result))
        result[at[here]] = _read(new)[here].to(result.dtype)
        return result

    return compute


def _norm_axis(each: AdaptedWeight, magnitude: Shape) -> int:
    """PEFT has a norm for each output. LyCORIS may have one for each input instead."""
    return int(each.transposed or (not each.name and len(magnitude) > 1 and magnitude[0] == 1))


def _squares(values: Tensor, axis: int) -> Tensor:
    return values.square().sum([a for a in range(values.ndim) if a != axis], keepdim=True)


def _with_magnitude(
    each: AdaptedWeight, values: Values, base: TensorRef
) -> Callable[[range | None], Tensor]:
    whole, magnitude = _sum(each, values, base), values[each.tensors["magnitude"]]
    axis = _norm_axis(each, magnitude.shape)
    view = [-1 if a == axis else 1 for a in range(len(base.shape))]
    columns = cache(lambda: norms(each, values, base, magnitude.shape).view(view))

    def compute(rows: range | None) -> Tensor:
        result, wanted = whole.read(rows), _read(magnitude).view(view)
        if axis:
            return result * (wanted / columns())
        wanted = wanted if rows is None else wanted[rows.start : rows.stop]
        return result * (wanted / _squares(result, 0).sqrt().clamp(min=1e-30))

    return compute


def _product(each: AdaptedWeight, values: Values, shape: Shape | None) -> TensorRef:
    """The scaled product of the factors."""
    names = {role: name for role, name in each.tensors.items() if role != "alpha"}

    def rows_of(at: Tensor | None, device: str) -> Tensor:
        held = {
            role: _read(values[name])
            if device == "cpu"
            else torch.empty(values[name].shape, device=device)
            for role, name in names.items()
        }
        return _multiplied(each, held, at) * (held.get("scalar", 1.0) * (each.scale or 0.0))

    try:
        own = tuple(rows_of(None, "meta").shape)
    except (RuntimeError, IndexError):
        raise _refusal(each, "its factors do not fit each other") from None
    if shape is None:
        kernel = values[names.get("mid") or names["down"]].shape[2:] if "down" in names else ()
        shape = (own[0], values[names["down"]].shape[1], *kernel) if kernel else own
    if own != (shape if each.experts or each.kind == "bias" else _as_matrix(shape)):
        raise _refusal(each, f"it does not fit a weight of shape {shape}")

    def compute(rows: range | None) -> Tensor:
        at = None if rows is None else torch.arange(rows.start, rows.stop, device="cpu")
        result = rows_of(at, "cpu")
        return result.reshape(len(result), *shape[1:])

    return ComputedRef(shape, "float32", compute)


def _as_matrix(shape: Shape) -> Shape:
    return (*shape[:1], torch.Size(shape[1:]).numel())


def _multiplied(each: AdaptedWeight, held: Mapping[str, Tensor], at: Tensor | None) -> Tensor:
    def some(tensor: Tensor, at: Tensor | None = at) -> Tensor:
        return tensor if at is None else tensor[at]

    if each.kind == "bias":
        return some(held["up"])
    if each.experts:
        up = some(held["up"].unflatten(1, (-1, each.experts)).permute(2, 0, 1))
        product = up @ some(held["down"].unflatten(0, (each.experts, -1)))
        return product.mT if each.transposed else product
    if each.kind == "lokr":
        w1, w2 = (_side(held, role) for role in ("w1", "w2"))
        at = torch.arange(len(w1) * len(w2), device=w1.device) if at is None else at
        return (w1[at // len(w2), :, None] * w2[at % len(w2), None, :]).flatten(1)
    if each.kind == "loha":
        (a, b), (c, d) = (_factors(held, roles) for roles in FACTORS[1:])
        return (some(a) @ b) * (some(c) @ d)
    up, down = _factors(held, FACTORS[0])
    return some(down.T) @ up.T if each.transposed else some(up) @ down


def _factors(held: Mapping[str, Tensor], roles: tuple[str, str, str]) -> tuple[Tensor, Tensor]:
    """As two matrices."""
    left, right, core = roles
    a, b = held[left].flatten(1), held[right].flatten(1)
    if core not in held:
        return a, b
    return a if core == "mid" else a.T, torch.einsum("ij...,jk->ik...", held[core], b).flatten(1)


def _side(held: Mapping[str, Tensor], role: str) -> Tensor:
    roles = FACTORS[1 if role == "w1" else 2]
    return held[role].flatten(1) if role in held else torch.matmul(*_factors(held, roles))


def kronecker_side(each: AdaptedWeight, values: Values, role: str) -> Tensor:
    """A LoKr's `"w1"` or `"w2"` as one matrix, though it may be kept as factors."""
    return _side({r: _read(values[n]) for r, n in each.tensors.items() if r != "alpha"}, role)
