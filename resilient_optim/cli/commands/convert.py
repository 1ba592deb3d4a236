"""`roptim convert`."""

from __future__ import annotations

import ast
from typing import Any

import click

from ...declarations.registry import own_optimizers
from ..options import (
    LOCATION,
    completing,
    echo_json,
    json_option,
    model_option,
    overwrite_option,
    state_option,
    storage_option,
)

_WORDS = {"true": True, "false": False}


def _options(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter("write it as KEY=VALUE")
        try:
            options[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            options[key] = _WORDS.get(text, text)
    return options


@click.command("convert")
@click.argument("source", type=LOCATION)
@click.argument("destination", type=LOCATION)
@state_option
@click.option(
    "--optimizer",
    metavar="NAME",
    shell_complete=completing(*own_optimizers()),
    help="Convert the state for one of our optimizers, such as Adam8bit, or your module:Class.",
)
@click.option(
    "--set",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_options,
    help="An option of that optimizer, such as lr=1e-4 or betas=0.9,0.99. May be repeated.",
)
@click.option(
    "--to",
    type=click.Choice(["roptim", "torch", "dcp"]),
    default="roptim",
    show_default=True,
    help="Our format, a torch.save file of the state_dict, or a distributed checkpoint.",
)
@click.option("--full", is_flag=True, help="With --to torch: add the weights and the schedulers.")
@model_option
@overwrite_option
@json_option
@storage_option
def command(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Change the precision, optimizer or format.

    SOURCE may be another tool's checkpoint. Prints the size before and after, and the error in
    the next update.

    \b
    Examples:
      roptim convert trainer/checkpoint-500 small --state 8bit
      roptim convert small optimizer.pt --to torch
    """
    from ...analysis.outcome import render_outcome
    from ...checkpoint.offline.converting import convert

    result = convert(source, destination, **options)
    if as_json:
        echo_json(result)
    else:
        click.echo(render_outcome(result))
