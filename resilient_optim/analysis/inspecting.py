"""`inspect`."""

from __future__ import annotations

from typing import Any

from ..serialization.opening import Location, StorageOptions, open_snapshot
from .summary import summarise


def inspect(
    url: Location, *, param: str | None = None, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """What a checkpoint holds, as JSON data. `param` is a glob that selects parameters."""
    return summarise(open_snapshot(url, storage_options), param)
