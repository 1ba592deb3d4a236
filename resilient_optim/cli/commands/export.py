"""`roptim export`."""

from __future__ import annotations

from typing import Any

import click

from ...schema.text import first_few, format_bytes, plural, printable
from ..options import LOCATION, echo_json, json_option, overwrite_option, storage_option


def _path(flag: str, help: str) -> Any:
    return click.option(flag, metavar="PATH", type=LOCATION, help=help)


@click.command("export")
@click.argument("source", type=LOCATION)
@click.argument("destination", type=LOCATION)
@click.option("--merge", is_flag=True, help="Fold the adapter into its base, and write all of it.")
@click.option(
    "--format",
    type=click.Choice(["peft", "diffusers", "kohya"]),
    help="The file to write an adapter as. ComfyUI loads the last two.",
)
@click.option(
    "--from",
    "from_extra",
    multiple=True,
    metavar="EXTRA",
    help="Write the average of the weights that this extra holds. May be repeated.",
)
@click.option("--master", is_flag=True, help="Write fp32, with the run's master weights.")
@_path("--config", "A config.json or adapter_config.json, or its folder, if none was saved.")
@_path("--base", "The model that the adapter was trained on, if it has moved.")
@_path("--tokenizer", "The tokenizer's folder, if it is not beside the checkpoint.")
@click.option(
    "--max-shard-size",
    default="5GB",
    show_default=True,
    metavar="SIZE",
    help="Of each file of a whole model.",
)
@click.option("--prefix", default="", help="Only the weights below this name, such as 'model.'.")
@click.option("--adapter", default="default", help="Which LoRA adapter, if there are several.")
@overwrite_option
@json_option
@storage_option
def command(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Write a checkpoint's weights for from_pretrained, PEFT, diffusers or ComfyUI.

    \b
    Examples:
      roptim export run release
      roptim export run release --merge
      roptim export run release --format kohya --from ema
    """
    from ...checkpoint.offline.exporting import export

    origin = click.get_current_context().get_parameter_source("adapter")
    if origin is click.core.ParameterSource.DEFAULT:
        del options["adapter"]
    done = export(source, destination, **options)
    if as_json:
        echo_json(done)
        return
    what = f"{plural(done['tensors'], 'tensor')} ({format_bytes(done['bytes'])})"
    click.echo(printable(f"Wrote {what} to {done['destination']}: {first_few(done['files'], 12)}."))
    for note in done["notes"]:
        click.echo(printable(note))
