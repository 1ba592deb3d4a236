"""The `roptim` command, which imports each module in `commands/` only when it is called."""

from __future__ import annotations

import os
import warnings
from importlib import import_module
from typing import Any

import click

from .._version import __version__
from ..schema.errors import InvalidArgumentError, MismatchError, ResilientOptimError
from ..schema.text import printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        files = os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
        return sorted(name[:-3] for name in files if name.endswith(".py") and name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return import_module(f".commands.{cmd_name}", __name__).command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `roptim inspect | head` should
        except (ResilientOptimError, OSError) as error:
            text = str(error) if isinstance(error, MismatchError) else printable(str(error))
            click.echo(f"Error: {text}", err=True)
            ctx.exit(2 if isinstance(error, InvalidArgumentError) else 1)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="roptim")
def main() -> None:
    """Look into optimizer checkpoints, and carry them across edits, precisions and stores.

    Every path may be an fsspec URL. The exit status is 0 on success, 1 for a finding or a
    failure, and 2 for wrong usage.
    """
