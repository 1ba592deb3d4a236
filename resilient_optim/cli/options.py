"""Options and output that several commands share."""

from __future__ import annotations

import json
from typing import Any

import click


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


def echo_json(data: Any) -> None:
    click.echo(json.dumps(data, allow_nan=False))
