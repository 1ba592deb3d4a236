"""Encodings of a slot, as typed views over the plain tensors in `optimizer.state`."""

from .auto8bit import Auto4bit, Auto8bit
from .base import Container, container_type
from .bits import BITS, Bits
from .blockwise import Blockwise
from .dense import Dense
from .factored import FACTORED, FACTORED_MAXIMA, Factored
from .lowrank import LowRank, low_rank
from .nibbles import Nibbles, four_bit
from .tiled8bit import Tiled8bit
from .window import SparseWindow, sparse_window

__all__ = [
    "BITS",
    "FACTORED",
    "FACTORED_MAXIMA",
    "Auto4bit",
    "Auto8bit",
    "Bits",
    "Blockwise",
    "Container",
    "Dense",
    "Factored",
    "LowRank",
    "Nibbles",
    "SparseWindow",
    "Tiled8bit",
    "container_type",
    "four_bit",
    "low_rank",
    "sparse_window",
]
