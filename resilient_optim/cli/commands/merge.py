"""`roptim merge`."""

from __future__ import annotations

from typing import Any

import click

from ..options import (
    LOCATION,
    echo_json,
    json_option,
    model_option,
    overwrite_option,
    state_option,
    storage_option,
)


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter("write them as numbers with commas between: 3,1") from None


@click.command("merge")
@click.argument("sources", nargs=-1, required=True, type=LOCATION)
@click.option("-o", "--output", required=True, metavar="DST", type=LOCATION, help="Where to write.")
@click.option(
    "--mode",
    type=click.Choice(["union", "average"]),
    default="union",
    show_default=True,
    help="Join different parameters, or take the mean of branches of one run.",
)
@click.option(
    "--weights", metavar="W,W,...", callback=_numbers, help="Average: one for each source."
)
@click.option(
    "--prefix",
    "prefixes",
    multiple=True,
    metavar="TEXT",
    help="Union: goes before a source's names. Give it once for each source.",
)
@click.option(
    "--on-conflict",
    type=click.Choice(["error", "first", "last", "newest"]),
    default="error",
    show_default=True,
    help="Union: who wins a name that several sources trained.",
)
@state_option
@model_option
@overwrite_option
@json_option
@storage_option
def command(
    sources: tuple[str, ...], output: str, prefixes: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Join or average several checkpoints.

    \b
    Examples:
      roptim merge stage0 stage1 -o whole
      roptim merge branch-a branch-b -o soup --mode average --weights 3,1
    """
    from ...analysis.outcome import render_outcome
    from ...checkpoint.offline.merging import merge

    result = merge(sources, output, prefixes=prefixes or None, **options)
    if as_json:
        echo_json(result)
    else:
        click.echo(render_outcome(result))
