"""`roptim export`."""

from __future__ import annotations

from typing import Any

import click

from ...schema.text import format_bytes, plural, printable
from ..options import LOCATION, echo_json, json_option, overwrite_option, storage_option


@click.command("export")
@click.argument("source", type=LOCATION)
@click.argument("destination", type=LOCATION)
@click.option(
    "--config",
    required=True,
    metavar="PATH",
    type=LOCATION,
    help="A folder with the model's config.json, or the adapter's adapter_config.json.",
)
@click.option("--prefix", default="", help="Only the weights below this name, such as 'model.'.")
@click.option("--adapter", default="default", help="Which LoRA adapter, if there are several.")
@overwrite_option
@json_option
@storage_option
def command(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Write a checkpoint's weights for from_pretrained or PEFT.

    \b
    Example:
      roptim export run/step-4000 release --config base-model
    """
    from ...checkpoint.offline.exporting import export

    done = export(source, destination, **options)
    if as_json:
        echo_json(done)
        return
    what = f"{plural(done['tensors'], 'tensor')} ({format_bytes(done['bytes'])})"
    click.echo(printable(f"Wrote {what} to {done['destination']}: {', '.join(done['files'])}."))
