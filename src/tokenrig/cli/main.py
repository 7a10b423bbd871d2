"""The `tokenrig` command: its subcommands, the check for repeated options, and exit codes."""

import contextlib
import errno
import io
import logging
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from tokenrig.cli.commands.bench import bench
from tokenrig.cli.commands.capacity import capacity
from tokenrig.cli.commands.chat import chat
from tokenrig.cli.commands.demo import demo
from tokenrig.cli.commands.kernels import kernels
from tokenrig.cli.commands.models import models
from tokenrig.cli.commands.runs import runs
from tokenrig.cli.commands.serve import serve
from tokenrig.cli.commands.simulate import simulate
from tokenrig.cli.commands.tune import tune
from tokenrig.cli.commands.users import users
from tokenrig.cli.render.text import printable
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.version import __version__


class NoRepeatsGroup(TyperGroup):
    """Refuses an option that is given twice. Set on the top command, it checks all subcommands."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        command: Any = self
        rest = list(args)
        while command is not None:
            # Other mistakes are left for the real parse to report.
            trial = typer.Context(command, parent=ctx, resilient_parsing=True)
            _, rest, given = command.make_parser(trial).parse_args(rest)
            for option, count in Counter(given).items():
                if count > 1 and isinstance(option, TyperOption):
                    _check_repeatable(option)
            is_group = isinstance(command, TyperGroup)
            command = command.get_command(trial, rest.pop(0)) if is_group and rest else None
        return super().parse_args(ctx, args)


def _check_repeatable(option: TyperOption) -> None:
    # Repeating a flag that has no negative form is harmless.
    if option.multiple or option.count or (option.is_flag and not option.secondary_opts):
        return
    names = " or ".join([*option.opts, *option.secondary_opts])
    how = ", with commas between its values" if ",..." in (option.metavar or "") else ""
    raise InvalidInput(f"{names} is given more than once. Give it once{how}.")


app = typer.Typer(
    cls=NoRepeatsGroup,
    help="Serve language models behind an OpenAI-compatible API, and measure any such API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (demo, serve, chat, bench, capacity, tune, simulate, kernels):
    app.command()(command)
app.add_typer(models, name="models")
app.add_typer(runs, name="runs")
app.add_typer(users, name="users")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tokenrig {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    from tokenrig.cli.dotenv import load_dotenv

    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenrig").setLevel(logging.INFO)
    load_dotenv(os.environ)


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # /dev/null takes the closed stream's file descriptor, which a socket might otherwise
            # get.
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        # A model may write characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except TokenrigError as error:
        with contextlib.suppress(OSError):
            print(f"Error: {printable(error.message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        _drop_unwritable_output()


def _run() -> None:
    try:
        app(prog_name="tokenrig")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = error.filename or "the output"
        raise TokenrigError(
            f"Cannot write {place}: {error.strerror}. Free some space, or write to another place."
        ) from None


def _drop_unwritable_output() -> None:
    """Discards output that can't be flushed.

    Otherwise Python would retry at exit, and replace our exit code with its own.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
