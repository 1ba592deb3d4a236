"""Other tools' checkpoints as snapshots. No code in a file is ever run."""

from .reader import from_state_dict, read
from .repair import repaired
from .weights import read_weights

__all__ = ["from_state_dict", "read", "read_weights", "repaired"]
