"""Read other tools' checkpoints as snapshots, without running any code in their files."""

from .models.weights import read_weights
from .optimizers.repair import repaired
from .reader import read

__all__ = ["read", "read_weights", "repaired"]
