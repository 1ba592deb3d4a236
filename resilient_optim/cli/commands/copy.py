"""`roptim copy`."""

from __future__ import annotations

from typing import Any

import click

from ...schema.text import format_bytes, printable
from ..options import _storage_options, echo_json, json_option, overwrite_option, storage_option


@click.command("copy")
@click.argument("source")
@click.argument("destination")
@click.option("--all", "all_steps", is_flag=True, help="Every checkpoint of a run.")
@overwrite_option
@json_option
@storage_option
@click.option(
    "--destination-option",
    "destination_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_storage_options,
    help="As --storage-option, where the destination needs others than the source.",
)
def command(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Copy a checkpoint so that it stands alone, verifying it.

    A run as SOURCE means its newest checkpoint.

    \b
    Example:
      roptim copy run/step-4000 s3://bucket/release
    """
    from ...checkpoint.offline.maintenance import copy

    copies = copy(source, destination, **options)
    if as_json:
        echo_json(copies)
        return
    for each in copies:
        size = format_bytes(each["bytes"])
        click.echo(printable(f"Copied {each['source']} to {each['destination']} ({size})."))
    if not copies:
        click.echo("Nothing was left to copy.")
