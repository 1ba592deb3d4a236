"""`roptim demo`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click


@click.command("demo")
@click.argument("directory", required=False, type=click.Path(file_okay=False, path_type=Path))
def command(directory: Path | None) -> None:
    """Train, get killed, resume, edit the model and resume again.

    It takes about half a minute and downloads nothing. The checkpoint stays in DIRECTORY, or in a
    new temporary one, to try the other commands on.

    \b
    Example:
      roptim demo demo-run
    """
    from ...demo.walkthrough import run_demo

    run_demo(directory or Path(tempfile.mkdtemp(prefix="roptim-demo-")), click.echo)
