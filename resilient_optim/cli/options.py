"""Options and output that several commands share."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import click

from ..schema.slots import STATE_FORMATS

LOCATION = click.Path(readable=False)
"""A path or a URL. Nothing is checked, but shells complete file names."""


def completing(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Complete an option from some words, without limiting it to them."""
    return lambda ctx, param, start: [w for w in words if w.lower().startswith(start.lower())]


def _storage_options(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> Any:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter("write it as KEY=VALUE")
        is_json = text in ("true", "false") or text.startswith("{") or key == "retry_seconds"
        try:
            options[key] = json.loads(text) if is_json else text
        except ValueError:
            raise click.BadParameter(f"the value of {key} is not valid JSON") from None
    return options or None


storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_storage_options,
    help="An option for fsspec, such as endpoint_url=http://127.0.0.1:9000. May be repeated.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
model_option = click.option(
    "--model",
    metavar="PATH",
    type=LOCATION,
    help="Weights, a config or a list of names, for state that was saved by position.",
)
param_option = click.option(
    "--param", metavar="GLOB", help="Only the parameters whose names match."
)
state_option = click.option(
    "--state",
    metavar="FORMAT",
    shell_complete=completing(*STATE_FORMATS, "factored", "lowrank:"),
    help=f"{', '.join(STATE_FORMATS)}, or the lossy factored (second moments) and lowrank:R "
    "(first moments).",
)


def echo_json(data: Any) -> None:
    click.echo(json.dumps(data, allow_nan=False))
