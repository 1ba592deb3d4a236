"""Read other tools' checkpoints as snapshots, without running any code in their files."""

from ...algos.state_dicts.repair import repaired
from .models.weights import read_weights
from .reader import read

__all__ = ["read", "read_weights", "repaired"]
