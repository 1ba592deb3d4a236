"""Other tools' checkpoints as snapshots. No code in a file is ever run."""

from .weights import read_weights

__all__ = ["read_weights"]
