"""`tokenrig users`."""

import contextlib
import getpass
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tokenrig.cli.output import check_writable, is_standard_output, show, write_output
from tokenrig.core.errors import InvalidInput

if TYPE_CHECKING:
    from tokenrig.store.users import User, UserStore

users = typer.Typer(
    help="Say who may sign in to the console. A running server follows at once.",
    no_args_is_help=True,
)

_Name = Annotated[str, typer.Argument(metavar="NAME")]
_LONGEST_LINE = 8192


@users.command()
def add(
    name: _Name,
    admin: Annotated[bool, typer.Option("--admin", help="The first user always is one.")] = False,
) -> None:
    """Add a user. The password is asked for, or read from standard input."""
    from tokenrig.console.users.credentials import checked_name

    name = checked_name(name)
    with _store() as store:
        if store.named(name):
            raise InvalidInput(f"There is a user '{name}' already. Choose another name.")
        first = not store.any()
        user = store.add(name, _new_password_hash(), admin=admin)
    show(f"Added {name}, as {'an admin' if user.admin else 'a user'}.")
    if first:
        show("From now on everyone signs in, and programs that call the server need a key.")


@users.command("list")
def list_users(
    json: Annotated[
        str | None,
        typer.Option("--json", metavar="FILE|-", help="Write JSON; - is standard output."),
    ] = None,
) -> None:
    """List the users."""
    import msgspec

    check_writable("--json", json)
    with _store() as store:
        found = store.all()
    if json is not None:
        write_output(json, f"{msgspec.json.encode(found).decode()}\n")
    if not is_standard_output(json):
        width = max((len(user.name) for user in found), default=0)
        lines = (
            f"{u.name:{width}}  {'admin' if u.admin else 'user'}{', disabled' * u.disabled}"
            for u in found
        )
        show("\n".join(lines) or "There are no users. Add one with: tokenrig users add NAME")


@users.command()
def passwd(name: _Name) -> None:
    """Set a user's password, sign them out, and lift any lock on their name."""
    with _store() as store:
        user = _find(store, name)
        store.set_password(user.id, _new_password_hash())
    show(f"Changed the password of {user.name}.")


@users.command()
def disable(name: _Name) -> None:
    """Sign a user out, and keep them from signing in."""
    with _store() as store:
        user = _find(store, name)
        store.change(user.id, {"disabled": True}, keep_an_admin=False)
        show(f"Disabled {user.name}.{_consequence(store)}")


@users.command()
def enable(name: _Name) -> None:
    """Let a disabled user sign in again."""
    with _store() as store:
        user = _find(store, name)
        store.change(user.id, {"disabled": False}, keep_an_admin=False)
    show(f"Enabled {user.name}.")


@users.command()
def rm(name: _Name) -> None:
    """Remove a user. Their tests and runs stay, for admins to see."""
    with _store() as store:
        user = _find(store, name)
        store.remove(user.id, keep_an_admin=False)
        show(f"Removed {user.name}.{_consequence(store)}")


@users.command("open")
def open_server() -> None:
    """After the last user is removed, let local callers in without a key again."""
    with _store() as store:
        store.reopen()
    show("A server on loopback with no key is open: any program on this machine is its admin.")


@contextlib.contextmanager
def _store() -> Iterator["UserStore"]:
    from tokenrig.config.machine import home_folder
    from tokenrig.store.database import Database
    from tokenrig.store.users import UserStore

    home = home_folder()
    with contextlib.closing(Database(home)) as database:
        yield UserStore(database, home)


def _find(store: "UserStore", name: str) -> "User":
    from tokenrig.console.users.credentials import plain_name

    if (user := store.named(plain_name(name) or "")) is None:
        raise InvalidInput(f"There is no user '{name[:80]}'. See: tokenrig users list")
    return user


def _consequence(store: "UserStore") -> str:
    if not (left := store.all()):
        return (
            " No user is left, and the server stays closed. Add another, or open it to every "
            "program on this machine with: tokenrig users open"
        )
    if not any(user.admin and not user.disabled for user in left):
        return " No active admin is left. Add one with: tokenrig users add NAME --admin"
    return ""


def _new_password_hash() -> str:
    """Reads and hashes a password. It is never an argument, which other users could see."""
    from tokenrig.console.users.credentials import hash_password

    try:
        if not sys.stdin.isatty():
            line = sys.stdin.buffer.readline(_LONGEST_LINE)
            return hash_password(line.decode("utf-8-sig").rstrip("\r\n"))
        password = getpass.getpass("Password: ")
        password_hash = hash_password(password)
        if getpass.getpass("Again: ") != password:
            raise InvalidInput("The two passwords differ. Try again.")
    except (EOFError, UnicodeDecodeError):
        raise InvalidInput("No password could be read. Give one line of UTF-8 text.") from None
    return password_hash
