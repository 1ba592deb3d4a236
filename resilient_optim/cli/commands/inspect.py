"""`roptim inspect`."""

from __future__ import annotations

from typing import Any

import click

from ..options import (
    LOCATION,
    echo_json,
    json_option,
    model_option,
    overwrite_option,
    param_option,
    storage_option,
)


@click.command("inspect")
@click.argument("checkpoint", type=LOCATION)
@click.option("--stats", is_flag=True, help="Read every tensor, and give a diagnosis.")
@click.option("--html", metavar="FILE", type=LOCATION, help="Write that as a page with plots.")
@param_option
@model_option
@overwrite_option
@json_option
@storage_option
def command(checkpoint: str, as_json: bool, **options: Any) -> None:
    """Show what a checkpoint or a run holds.

    With --stats, the exit status is 1 if the diagnosis has an error.

    \b
    Example:
      roptim inspect run/step-4000 --param '*.attn.*' --stats
    """
    from ...analysis.inspecting import inspect

    summary = inspect(checkpoint, **options)
    if as_json:
        echo_json(summary)
    else:
        click.echo("\n\n".join(_sections(summary, options["stats"], options["html"])))
    if "source" not in summary:
        raise SystemExit(1)
    if options["stats"]:
        from ...analysis.diagnosis import has_errors

        raise SystemExit(int(has_errors(summary["stats"])))


def _sections(summary: dict[str, Any], stats: bool, page: str | None) -> list[str]:
    from ...analysis.summary import render
    from ...schema.text import printable

    sections = [render(summary)] if "source" in summary else []
    if "run" in summary:
        from ...analysis.runs import render_run

        sections.insert(0, render_run(summary["run"]))
    if "stats" in summary:
        from ...analysis.diagnosis import render_statistics, verdict

        found = summary["stats"]
        sections.append(render_statistics(found) if stats else f"Diagnosis   {verdict(found)}")
    if page is not None:
        sections.append(printable(f"Wrote {summary['page']}"))
    return sections
