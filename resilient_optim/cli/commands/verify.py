"""`roptim verify`."""

from __future__ import annotations

from typing import Any

import click

from ...schema.text import format_bytes, printable
from ..options import echo_json, json_option, storage_option


@click.command("verify")
@click.argument("checkpoint")
@json_option
@storage_option
def command(checkpoint: str, as_json: bool, storage_options: Any) -> None:
    """Check every byte of a checkpoint, or of a whole run.

    A Trainer's output_dir is a run. Other tools' files are checked as far as they allow.

    The exit status is 1 if one is damaged, or holds non-finite weights or state.

    \b
    Example:
      roptim verify s3://bucket/run/step-4000
    """
    from ...checkpoint.offline.maintenance import verify

    result = verify(checkpoint, storage_options=storage_options)
    if as_json:
        echo_json(result)
    else:
        for each in result["checkpoints"]:
            size = f" ({format_bytes(each['bytes'])})" if each["bytes"] else ""
            click.echo(printable(f"{each['url']}: {each['status']}{size}"))
            for problem in each["problems"]:
                click.echo(printable(f"  {problem}"))
        for note in dict.fromkeys(n for each in result["checkpoints"] for n in each["notes"]):
            click.echo(printable(note))
    if not result["ok"]:
        raise SystemExit(1)
