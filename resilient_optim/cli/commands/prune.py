"""`roptim prune`."""

from __future__ import annotations

from typing import Any

import click

from ...schema.text import format_bytes, format_table, plural
from ..options import echo_json, json_option, storage_option

_COUNT = click.IntRange(min=1)


@click.command("prune")
@click.argument("run")
@click.option("--keep-last", type=_COUNT, metavar="N", help="The N newest healthy checkpoints.")
@click.option("--keep-every", type=_COUNT, metavar="N", help="The steps that are multiples of N.")
@click.option("--keep-best", type=_COUNT, metavar="N", help="The N best by --best-metric.")
@click.option("--best-metric", default="loss", show_default=True, metavar="NAME")
@click.option("--best-mode", type=click.Choice(["min", "max"]), default="min", show_default=True)
@click.option(
    "--keep-optimizer-last",
    type=_COUNT,
    metavar="N",
    help="Remove the optimizer state from all but the N newest.",
)
@click.option(
    "--release",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="STEP",
    help="Let go of a step that is held because a resume lost something. May be repeated.",
)
@click.option("--leftovers", is_flag=True, help="With no rule: only clear what dead saves left.")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@json_option
@storage_option
def command(run: str, leftovers: bool, as_json: bool, **options: Any) -> None:
    """Remove a run's old checkpoints, and what dead saves left.

    A checkpoint stays if any rule keeps it. The newest one that verifies always stays.
    In a Trainer's output_dir, whole folders are removed, but never the Trainer's best.

    \b
    Example:
      roptim prune run --keep-last 3 --keep-every 10000 --dry-run
    """
    rules = [value for key, value in options.items() if key.startswith("keep_")]
    if not (leftovers or options["release"] or any(rules)):
        raise click.UsageError("Say what to keep, as with --keep-last 3, or pass --leftovers.")
    from ...checkpoint.offline.maintenance import prune

    result = prune(run, **options)
    if as_json:
        echo_json(result)
        return
    rows = [(str(step["step"]), step["action"], step["reason"]) for step in result["steps"]]
    click.echo(format_table(("step", "action", "reason"), rows, right="step"))
    for step in result["released"]:
        click.echo(f"{'Would release' if result['dry_run'] else 'Released'} step {step}.")
    if files := result["leftovers"]:
        size = format_bytes(sum(file["bytes"] for file in files))
        verb = "Would clear" if result["dry_run"] else "Cleared"
        click.echo(f"{verb} {plural(len(files), 'unused file')} ({size}).")
    if result["dry_run"]:
        click.echo("This was a dry run: nothing was changed.")
