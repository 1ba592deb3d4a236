"""Directories on a disk or behind an fsspec URL, with one set of guarantees."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ...schema.errors import InvalidArgumentError
from .base import DirEntry, ListingUnsupportedError, PendingUpload, Store
from .local import LocalStore

__all__ = [
    "DirEntry",
    "ListingUnsupportedError",
    "Location",
    "PendingUpload",
    "StorageOptions",
    "Store",
    "open_store",
]

Location = str | os.PathLike[str]
StorageOptions = dict[str, Any] | None

# Two characters at least, since C://run is a Windows path.
_URL = re.compile(r"(?:[a-z]\w+::)*[a-z][\w+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"(?:file|local)://(?:localhost(?=/))?", re.IGNORECASE)


def open_store(url: Location, storage_options: StorageOptions = None) -> Store:
    """The directory at a path or URL. Nothing is created, and no server is contacted yet."""
    if not isinstance(url, str | os.PathLike):
        raise InvalidArgumentError(f"Expected a path or a URL, not {type(url).__name__}.")
    location = os.fsdecode(url)
    if prefix := _FILE_URL.match(location):
        location = location[prefix.end() :]
        if location.startswith("/") and os.path.splitdrive(location[1:])[0].endswith(":"):
            location = location[1:]  # file:///C:/runs, on Windows
    elif _URL.match(location):
        from .urls import open_remote, without_cache

        options = storage_options or {}
        if not isinstance(options, Mapping):
            raise InvalidArgumentError(
                f"storage_options is a {type(options).__name__}, not a dict."
            )
        inner = without_cache(location, options)
        return open_store(*inner) if inner else open_remote(location, options)
    elif re.match(r"(s3a?|gs|gcs|az|abfss?|https?|memory):/", location):
        raise InvalidArgumentError(
            f"A location that starts with {location.partition('/')[0]}/ is a URL that has lost a "
            "slash, as happens in pathlib.Path. Pass URLs as strings."
        )
    if not location or "\0" in location:
        raise InvalidArgumentError(f"{location!r} is not a path.")
    return LocalStore(os.path.expanduser(location))
