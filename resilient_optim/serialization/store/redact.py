"""Keeps credentials out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"
# Up to the last "@" of the authority. A password may hold an unescaped slash, as AWS keys do.
_USERINFO = re.compile(r"(?<=://)([^/@:\s]*:(?!\d+/|/)[^@\s]*@(?:[^/\s]*@)?|[^/\s]*@)")
_QUERY = re.compile(r"\?(\S+?)(?=::[a-z]\w+:|['\"]?(?:\s|$))")
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|connection_string|sas|auth", re.I)
_SHORTEST_SECRET = 4


def public_url(url: str) -> str:
    """`url` without user, password or query."""
    return _QUERY.sub("", _USERINFO.sub("", url))


class Redactor:
    """Removes from a driver's messages whatever may be a secret of one store."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._secrets = {*_url_secrets(url), *_strings(options)}

    def __call__(self, text: str) -> str:
        environment = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        secrets = self._secrets.union(_strings(environment))
        forms = {
            form
            for secret in secrets
            if len(secret) >= _SHORTEST_SECRET
            for form in (
                secret,
                secret.strip() or secret,
                unquote(secret),
                quote(secret, safe="", errors="replace"),
                repr(secret)[1:-1],
            )
        }
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, HIDDEN)
        return public_url(text)


def _url_secrets(url: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(url):
        yield from userinfo[:-1].split(":", 1)
    for query in _QUERY.findall(url):
        yield query
        yield from (field.split("=", 1)[-1] for field in query.split("&"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, bytes):
        yield repr(value)[2:-1]
    elif isinstance(value, str):
        yield value
        yield from _url_secrets(value)
        if ";" in value:  # An Azure connection string.
            yield from (field.partition("=")[2] for field in value.split(";"))
        if value.startswith(("Bearer ", "Basic ")):
            yield value.partition(" ")[2]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
