"""Pickles of optimizers from release 0.1.0 name this module. Nothing else may import it."""

from ..tensors.refs import MemoryRef as Held

__all__ = ["Held"]
