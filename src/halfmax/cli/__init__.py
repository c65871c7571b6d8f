"""The `halfmax` command: its subcommands, and how it reports bad input."""

import sys

import typer

from halfmax.cli.array_commands import compare, headroom
from halfmax.cli.bench.command import bench
from halfmax.cli.check import check
from halfmax.cli.driver.command import driver
from halfmax.cli.info import info

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (bench, check, compare, headroom, info):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(driver)


@app.callback()
def _halfmax() -> None:
    """Fast, accurate half-precision kernels, and the tools to check anyone's."""


def main() -> None:
    """Run a command. Bad input ends in one line on standard error and exit status 2."""
    try:
        app()
    except (OSError, ValueError, TypeError, MemoryError, ModuleNotFoundError) as error:
        print("halfmax:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
