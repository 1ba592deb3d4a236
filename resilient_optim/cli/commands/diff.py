"""`roptim diff`."""

from __future__ import annotations

from typing import Any

import click

from ..options import LOCATION, echo_json, json_option, model_option, param_option, storage_option


@click.command("diff")
@click.argument("a", type=LOCATION)
@click.argument("b", type=LOCATION)
@click.option(
    "--tolerance",
    type=float,
    default=0.0,
    help="The relative L2 distance up to which values are equal, in whatever container.",
)
@param_option
@model_option
@json_option
@storage_option
def command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Show how two checkpoints differ.

    Compares names, shapes, hyperparameters and values. The exit status is 1 if anything differs.

    \b
    Example:
      roptim diff run/step-4000 small --tolerance 0.05
    """
    from ...analysis.diffing import diff, render_diff

    result = diff(a, b, **options)
    if as_json:
        echo_json(result)
    else:
        click.echo(render_diff(result))
    raise SystemExit(int(not result["same"]))
