"""`roptim doctor`."""

from __future__ import annotations

import click

from ...schema.text import printable
from ..options import echo_json, json_option


@click.command("doctor")
@click.option("--device", help="As torch names it, such as cuda:1. By default a GPU, else the CPU.")
@json_option
def command(device: str | None, as_json: bool) -> None:
    """Check the kernels, a resume and the speed on this machine.

    It prints the versions, the device and each optimizer's backend, compares each kernel with the
    torch path, saves and resumes a run, and times Adam8bit against torch's fused AdamW. The exit
    status is 1 if a kernel or the resume disagrees or fails. The first run compiles the kernels.

    \b
    Example:
      roptim doctor --json > doctor.json
    """
    from ...doctor.checks import examine
    from ...doctor.text import render

    found = examine(device)
    if as_json:
        echo_json(found)
    else:
        click.echo("\n".join(map(printable, render(found))))
    if not found["ok"]:
        raise SystemExit(1)
