"""Pickles of optimizers from release 0.1.0 name this module. Nothing else may import it."""

from ..tensors.refs import Held

__all__ = ["Held"]
