"""Typed views over the plain tensors in `optimizer.state`."""

from .auto8bit import Auto8bit
from .base import Container, container_type
from .dense import Dense

__all__ = ["Auto8bit", "Container", "Dense", "container_type"]
