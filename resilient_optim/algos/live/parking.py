"""Pickles of optimizers from release 0.1.0 name this module. Nothing else may import it."""

from ...live.parking import Parked, Parking, _return_state

__all__ = ["Parked", "Parking", "_return_state"]
