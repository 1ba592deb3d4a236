"""Other tools' checkpoints as snapshots. No code in a file is ever run."""

from .models.weights import read_weights
from .optimizers.repair import repaired
from .reader import read

__all__ = ["read", "read_weights", "repaired"]
