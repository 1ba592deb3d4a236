"""16-bit floats and master weights for the fused CPU kernels, bit for bit as in torch.

Floats are compared as bit patterns.
"""

from __future__ import annotations

from typing import Any

from ..codecs import INFINITY, MAGNITUDE, NAN
from .lanes import I8, I16, I32, Lanes

SIGN = -(1 << 31)


def load_bfloat16(codes: Lanes) -> Lanes:
    return (codes.convert("zext", I32) << 16).as_float()


def store_bfloat16(values: Lanes, noise: Lanes) -> Lanes:
    # Cutting the low half off saturates the largest values. The sum only moves a NaN to the top.
    usual = (values.bits() & MAGNITUDE) < 0x7F7F0000
    return (usual.select(values.bits() + noise, (values + 1.0).bits()) >> 16).convert("trunc", I16)


def load_float16(codes: Lanes) -> Lanes:
    # By arithmetic: LLVM's own conversion calls a library that some machines lack.
    wide = codes.convert("sext", I32)
    size = wide & 0x7FFF
    normal = (size << 13) + (112 << 23)
    normal = (size >= 0x7C00).select(normal | INFINITY, normal)
    small = (size.to_float() * 2.0**-24).bits()
    return ((size < 0x400).select(small, normal) | (wide & SIGN)).as_float()


def store_float16(values: Lanes, noise: Lanes) -> Lanes:
    size = values.bits() & MAGNITUDE
    normal = ((size.call("smin", 0x477FE000) + (noise >> 3)) >> 13) - (112 << 10)
    fixed = (size.call("smin", 113 << 23).as_float() * 2.0**40).to_int()
    code = (size < (113 << 23)).select((fixed + noise) >> 16, normal)
    code = (size > INFINITY).select(0x7E00, (size == INFINITY).select(0x7C00, code))
    return (code | ((values.bits() >> 16) & 0x8000)).convert("trunc", I16)


def load_master(dtype: str, weight: Lanes, remainder: Lanes) -> Lanes:
    """As `kernels.masters.join`."""
    signed = weight.convert("sext", I32)
    code = signed & 0x7FFF
    finite = code < (0x7F80 if dtype == "bfloat16" else 0x7C00)
    fraction = remainder.convert("sext", I32) << (8 if remainder.element == I8 else 0)
    size = ((code << 16) + finite.select(fraction, 0)).call("smax", 0)
    if dtype == "float16":
        normal = (size >> 3) + (112 << 23)
        normal = finite.select(normal, normal | INFINITY)
        size = (size < 0x400 << 16).select((size.to_float() * 2.0**-40).bits(), normal)
    return (size | (signed & SIGN)).as_float()


def store_master(dtype: str, narrow: Any, values: Lanes, noise: Lanes) -> tuple[Lanes, Lanes]:
    """As `kernels.masters.split`."""
    size = values.bits() & MAGNITUDE
    if dtype == "bfloat16":
        wide, unusual = size.call("smin", 0x7F7F0000), (size.call("smin", NAN) + 0xFFFF) >> 16
    else:
        normal = (size.call("smin", 0x477FE000) - (112 << 23)) << 3
        small = (size.call("smin", 113 << 23).as_float() * 2.0**40).to_int()
        wide = (size < (113 << 23)).select(small, normal)
        unusual = (size > INFINITY).select(0x7E00, size * 0 + 0x7C00)
    if narrow == I8:
        wide = wide + (noise >> 8)
    code = (size < INFINITY).select((wide + 0x8000) >> 16, unusual)
    weight = (code | ((values.bits() >> 16) & 0x8000)).convert("trunc", I16)
    # The low bits of `wide`, read with a sign, are what it exceeds the nearest code by.
    return weight, (wide >> 8 if narrow == I8 else wide).convert("trunc", narrow)
