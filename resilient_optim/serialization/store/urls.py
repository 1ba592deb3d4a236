"""Choose the store for a URL."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import fsspec

from ...schema.errors import InvalidArgumentError, ResilientOptimWarning, StorageError
from ...schema.text import printable
from .base import Store
from .connection import Connection
from .generic import FsspecStore
from .redact import USERINFO, public_url

_AZURE = ("az", "abfs", "abfss")
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(_AZURE, "azure"),
    **dict.fromkeys(("http", "https"), "http"),
}
_CACHE = re.compile(r"(simplecache|filecache|blockcache|cached)(?:://)?::", re.IGNORECASE)
_PROTOCOL = re.compile(r"(?:^|::)([a-z][\w+.-]*)(?=://|::)")


def open_remote(url: str, options: Mapping[str, Any]) -> Store:
    options = dict(options)
    retry_seconds = _retry_seconds(options.pop("retry_seconds", None))
    url = re.sub(r"^[\w+.-]+", lambda scheme: scheme[0].lower(), url)
    scheme, *inner = _PROTOCOL.findall(public_url(url))
    _require_driver(scheme)
    options |= options.pop(scheme, {})
    match = USERINFO.match(url, len(scheme) + 3)
    userinfo = match[0][:-1] if match else ""
    rest = url[match.end() :] if match else url[len(scheme) :].removeprefix("://")
    extra = _EXTRAS.get(scheme)
    if extra == "http":
        from .http import open_http

        host, path = re.split(r"(?=[/?#]|$)", rest, maxsplit=1)
        return open_http(f"{scheme}://{host}", userinfo, path, options, retry_seconds)
    if extra and "?" in rest:
        raise InvalidArgumentError(
            f"{printable(public_url(url))} is followed by a query, which {scheme}:// does not "
            "take. Pass settings and credentials in storage_options."
        )
    if extra == "s3":
        return _open_s3(url, scheme, userinfo, rest, options, retry_seconds)
    for protocol in inner:
        _require_driver(protocol)
        options[protocol] = {**options.get(protocol, {}), "skip_instance_cache": True}
    path, mark, chain = rest.partition("::")
    if scheme == "memory":  # It has no credentials: "?" and "@" are plain characters.
        path, mark, chain = url.removeprefix("memory://"), "", ""
    else:
        path = path.partition("?")[0]
    if mark or scheme == "memory":
        root = f"{scheme}://"
    else:
        host, _, path = path.partition("/")
        # In abfs://container@account.dfs.core.windows.net, what looks like a user is no secret.
        container = f"{userinfo}@" if scheme in _AZURE and userinfo and ":" not in userinfo else ""
        root = f"{scheme}://{container}{host or '/'}"
    connection = Connection(url, options, retry_seconds)
    return FsspecStore(connection, root, _parts(path), mark + public_url(chain))


def _open_s3(
    url: str,
    scheme: str,
    userinfo: str,
    rest: str,
    options: dict[str, Any],
    retry_seconds: float | None,
) -> Store:
    from .s3 import S3Store
    from .s3_client import S3Connection

    # The ARN of an access point stands for a bucket, and has a slash of its own.
    match = re.match(r"arn:[^/]*:accesspoint/[^/]+|[^/]+", rest)
    if not match:
        raise InvalidArgumentError(f"{printable(public_url(url))} names no bucket.")
    if userinfo:
        key, _, secret = userinfo.partition(":")
        options = {"key": unquote(key), "secret": unquote(secret)} | options
    root = f"{scheme}://{match[0]}"
    return S3Store(S3Connection(root, options, retry_seconds), root, _parts(rest[match.end() :]))


def without_cache(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The URL and options behind a chain's leading cache layer; None if it starts with none."""
    if not (cache := _CACHE.match(url)):
        return None
    url, retry_seconds = url[cache.end() :], _retry_seconds(options.get("retry_seconds"))
    warnings.warn(
        f"The cache in front of {printable(public_url(url))} is not used: it could serve a "
        "checkpoint that has since been replaced. Use `roptim copy` for a local copy.",
        ResilientOptimWarning,
        stacklevel=3,
    )
    inner = {name: options[name] for name in _PROTOCOL.findall(url) if name in options}
    return url, inner | {"retry_seconds": retry_seconds}


def _parts(path: str) -> tuple[str, ...]:
    parts = tuple(name for name in path.split("/") if name not in ("", "."))
    if ".." in parts:
        raise InvalidArgumentError("A URL cannot hold '..'. Spell out the directory that is meant.")
    return parts


def _retry_seconds(value: Any) -> float | None:
    if value is None or (isinstance(value, int | float) and 0 <= value < math.inf):
        return value
    raise InvalidArgumentError("storage_options['retry_seconds'] must be a number, 0 or more.")


def _require_driver(protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InvalidArgumentError(f"fsspec knows no protocol {protocol}://.") from None
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        advice = f"Run: pip install 'resilient-optim[{extra}]'" if extra else str(error)
        raise StorageError(f"The driver for {protocol}:// is not installed. {advice}") from error
