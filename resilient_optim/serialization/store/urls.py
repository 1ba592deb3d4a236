"""Chooses the store for a URL."""

from __future__ import annotations

from typing import Any

from .base import Store
from .connection import Connection
from .generic import FsspecStore


def open_remote(url: str, options: dict[str, Any]) -> Store:
    scheme, _, path = url.partition("://")
    parts = tuple(filter(None, path.split("/")))
    return FsspecStore(Connection(url, options), f"{scheme}://", parts)
