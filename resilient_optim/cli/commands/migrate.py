"""`roptim migrate`."""

from __future__ import annotations

from typing import Any

import click

from ..options import echo_json, json_option, overwrite_option, storage_option


@click.command("migrate")
@click.argument("source")
@click.argument("destination")
@click.option(
    "--model",
    required=True,
    metavar="NEW",
    help="The edited model: a weights file, or a Transformers or PEFT folder.",
)
@click.option("--rules", metavar="FILE", help="A YAML or JSON file of rules.")
@click.option("--source-model", metavar="OLD", help="Names another tool's positional state.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing.")
@overwrite_option
@json_option
@storage_option
def command(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Fit a checkpoint to an edited model.

    \b
    Example:
      roptim migrate run/step-4000 grown --model models/more-tokens --dry-run
    """
    from ...checkpoint.offline.migrating import migrate

    report = migrate(source, destination, **options)
    if as_json:
        echo_json(report.to_dict())
    else:
        click.echo(report)
        click.echo("Nothing was written." if options["dry_run"] else "Written.")
