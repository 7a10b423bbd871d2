"""Refuses an option that is given twice. The parser would keep the last and drop the others."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from tokenrig.core.errors import InvalidInput


class NoRepeatsGroup(TyperGroup):
    """As the class of the top command, it checks every command beneath it."""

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
    # A switch with no opposite means the same each time.
    if option.multiple or option.count or (option.is_flag and not option.secondary_opts):
        return
    names = " or ".join([*option.opts, *option.secondary_opts])
    how = ", with commas between its values" if ",..." in (option.metavar or "") else ""
    raise InvalidInput(f"{names} is given more than once. Give it once{how}.")
