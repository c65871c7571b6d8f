"""The `halfmax` command: one small module for each subcommand."""

import typer

from halfmax.cli.check import check
from halfmax.cli.console import fail

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(check)


@app.callback()
def _halfmax() -> None:
    """Fast, accurate half-precision kernels, and the tools to check anyone's."""


def main() -> None:
    """Run a command. Bad input ends in one line on standard error and exit status 2."""
    try:
        app()
    except (OSError, ValueError, TypeError, MemoryError, ModuleNotFoundError) as error:
        fail(error)
