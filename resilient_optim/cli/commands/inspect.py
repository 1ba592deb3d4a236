"""`roptim inspect`."""

from __future__ import annotations

from typing import Any

import click

from ..options import echo_json, json_option, storage_option


@click.command("inspect")
@click.argument("checkpoint")
@click.option("--param", metavar="GLOB", help="Only the parameters whose names match.")
@json_option
@storage_option
def command(checkpoint: str, param: str | None, as_json: bool, storage_options: Any) -> None:
    """Show what a checkpoint holds.

    \b
    Example:
      roptim inspect run/step-4000 --param '*.attn.*'
    """
    from ...analysis.inspecting import inspect
    from ...analysis.summary import render

    summary = inspect(checkpoint, param=param, storage_options=storage_options)
    if as_json:
        echo_json(summary)
    else:
        click.echo(render(summary))
