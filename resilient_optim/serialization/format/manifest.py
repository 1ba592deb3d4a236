"""The manifest as bytes: its version, its own checksum, and the limits on what is parsed."""

from __future__ import annotations

import json
import re
from typing import Any

import xxhash

from ...schema.errors import CorruptCheckpointError, UnstorableValueError, UnsupportedFormatError
from ..store import Store

MANIFEST = "manifest.json"
FORMAT = "resilient-optim"
FORMAT_VERSION = 2
SPREAD = "spread"
"""The key under which a manifest says where the pieces of sharded tensors are listed."""
MAX_BYTES = 512 << 20
MAX_CONTAINERS = 12_000_000
"""Lists and objects. Empty ones take twenty times more memory than text, once parsed."""

_BLANK = b"0" * 16
_CHECKSUM = re.compile(rb'"checksum": ?"([0-9a-f]{16})"')


class NewerFormatError(UnsupportedFormatError):
    """An intact checkpoint from a later release."""


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def seal(document: dict[str, Any]) -> bytes:
    """Encode a manifest, with its format version and a checksum of itself."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "checksum": _BLANK.decode()}
    whole = head | {key: value for key, value in document.items() if key not in head}
    data = json.dumps(whole, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
    if excess := _excess(data):
        raise UnstorableValueError(
            f"The manifest {excess}, and could not be read back. Save the model in parts."
        )
    return data.replace(_BLANK, checksum(data).encode(), 1)


def _excess(data: bytes) -> str | None:
    if len(data) > MAX_BYTES:
        return f"is larger than the limit of {MAX_BYTES:,} bytes"
    if len(data) > MAX_CONTAINERS and data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        return f"has more than the limit of {MAX_CONTAINERS:,} lists and objects"
    return None


def manifest_bytes(store: Store) -> bytes | None:
    """The manifest's bytes, unverified, or None if there is none."""
    try:
        return store.read(MANIFEST, MAX_BYTES + 1)
    except FileNotFoundError:
        return None


def read_manifest(store: Store) -> dict[str, Any]:
    """Raises `FileNotFoundError` if there is none."""
    return unseal(store.read(MANIFEST, MAX_BYTES + 1), f"{MANIFEST} in {store.url}")


def unseal(data: bytes, where: str) -> dict[str, Any]:
    """Parse and verify a manifest. `data` may be one byte longer than the limit, to show that."""

    def corrupt(problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{where} {problem}. Use another checkpoint or copy.")

    if excess := _excess(data):
        raise corrupt(excess)
    try:
        document = json.loads(data.decode())
    except (ValueError, RecursionError):
        raise corrupt("is truncated or damaged: it is not valid JSON") from None
    found = _CHECKSUM.search(data)
    intact = found and found[1].decode() == checksum(data.replace(found[1], _BLANK, 1))
    if not isinstance(document, dict) or not (
        "format_version" in document or "tensors" in document
    ):
        raise UnsupportedFormatError(f"{where} is not the manifest of an optimizer checkpoint.")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        # One flipped bit can turn a 1 into a 3, so only an intact manifest is surely newer.
        message = (
            f"has format version {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade resilient_optim"
        )
        if intact:
            raise NewerFormatError(f"{where} {message}.")
        raise CorruptCheckpointError(f"{where} fails its checksum: it is damaged, or {message}.")
    if not intact:
        raise corrupt("fails its checksum: it was damaged or edited")
    if document.get("format") != FORMAT or version not in range(1, FORMAT_VERSION + 1):
        raise corrupt("names no known format and version")
    return document
