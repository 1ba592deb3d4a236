"""Pickles of optimizers from release 0.1.0 name this module. Nothing else may import it."""

from ...live.optimizer import _unpark_hook as _return_state
from ...live.parking import Parked, Parking

__all__ = ["Parked", "Parking", "_return_state"]
