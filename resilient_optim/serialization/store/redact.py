"""Keep credentials out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"
# "user:password@", where the password may hold an unescaped slash, as AWS keys do; or "token@".
USERINFO = re.compile(r"(?<=://)([^/@:\[]*:(?![:/]|\d+/)[^@]*@(?:[^/?]*@)?|[^/?]*@)")
_QUERY = re.compile(r"\?(.+?)(?=::[a-z]\w+:|$)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[\w/:.-]*(?:://|\?(?=\S+=))[^\s'\"]*")
_SIGNED = re.compile(r"(?:Credential|Signature)=[^\s,]+|\bA[KS]IA[A-Z0-9]{16}\b")
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|connection_string|sas|auth", re.I)
_SHORTEST_SECRET = 4


def public_url(url: str) -> str:
    """`url` without user, password or query."""
    return _QUERY.sub("", USERINFO.sub("", url))


class Redactor:
    """Removes from a driver's messages whatever may be a secret of one store."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._secrets = {*_url_secrets(url), *_strings(options)}

    def __call__(self, text: str) -> str:
        environment = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        forms = {
            form
            for secret in self._secrets.union(_strings(environment))
            for form in _spellings(secret)
            if len(form) >= _SHORTEST_SECRET
        }
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, HIDDEN)
        return _URL_IN_TEXT.sub(lambda url: public_url(url[0]), _SIGNED.sub(HIDDEN, text))


def _spellings(secret: str) -> tuple[str, ...]:
    escaped = quote(secret, safe="", errors="replace")
    return secret, secret.strip(), unquote(secret), escaped, repr(secret)[1:-1]


def _url_secrets(url: str) -> Iterator[str]:
    for userinfo in USERINFO.findall(url):
        yield from userinfo[:-1].split(":", 1)
        # A parser that stops at an unescaped slash quotes the piece before it as a bad port.
        yield from re.split(r"[:/?#@]", userinfo)
    for query in _QUERY.findall(url):
        yield query
        yield from (field.split("=", 1)[-1] for field in query.split("&"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, bytes):
        yield repr(value)[2:-1]
    elif isinstance(value, str):
        yield value
        yield from _url_secrets(value)
        if "=" in value:  # An Azure connection string or shared access signature.
            yield from (field.partition("=")[2] for field in re.split("[;&]", value))
        if value.startswith(("Bearer ", "Basic ")):
            yield value.partition(" ")[2]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
