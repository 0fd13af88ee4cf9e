"""The program's entry point: its commands, and the one place where errors become exit codes."""

import io
import logging
import sys
from typing import Annotated

import typer

from tilewright.cli import log
from tilewright.cli.compare import compare
from tilewright.cli.compile import compile_model
from tilewright.cli.nightly import nightly, report
from tilewright.cli.output import warn
from tilewright.cli.parsing import Command, CommandGroup
from tilewright.cli.run import run
from tilewright.cli.tasks import tasks
from tilewright.cli.tune import tune
from tilewright.errors import InputError, TilewrightError, explained
from tilewright.version import VERSION


class _Notices(logging.Handler):
    """Prints the notices of the `tilewright` logger on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def _version(asked: bool) -> None:
    if asked:
        print(f"tilewright {VERSION}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the release.")
    ] = False,
) -> None:
    """Tune a neural network for your CPU, and compile it into one standalone library."""


def make_app() -> typer.Typer:
    app = typer.Typer(
        cls=CommandGroup,
        callback=_program,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command(cls=Command)(tune)
    app.command("compile", cls=Command)(compile_model)
    app.command(cls=Command)(run)
    app.command(cls=Command)(compare)
    app.command(cls=Command)(tasks)
    app.command(cls=Command)(nightly)
    app.command(cls=Command)(report)
    logs = typer.Typer(help="Look into tuning logs, and move their records.", no_args_is_help=True)
    logs.command(cls=Command)(log.show)
    logs.command(cls=Command)(log.export)
    logs.command("import", cls=Command, help="Add exports to a log, all or nothing.")(log.merge)
    logs.command(cls=Command)(log.merge)
    logs.command(cls=Command)(log.prune)
    logs.command(cls=Command)(log.upgrade)
    app.add_typer(logs, name="log")
    return app


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    logger, handler = logging.getLogger("tilewright"), _Notices()
    logger.addHandler(handler)
    try:
        make_app()(arguments, prog_name="tilewright")
    except (TilewrightError, MemoryError, OSError) as error:
        warn(f"error: {explained(error)}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)
