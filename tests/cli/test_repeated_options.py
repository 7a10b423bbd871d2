import pytest
import typer
from typer.core import TyperGroup, TyperOption

from tokenrig.cli.main import app
from tokenrig.core.errors import InvalidInput

TOKENRIG = typer.main.get_command(app)


def options(command, words=()):
    yield from ((words, each) for each in command.params if isinstance(each, TyperOption))
    for name, inner in command.commands.items() if isinstance(command, TyperGroup) else ():
        yield from options(inner, (*words, name))


def parse(*words):
    """Only the top command's own parse, so that nothing runs."""
    return TOKENRIG.make_context("tokenrig", list(words))


def test_no_command_takes_a_single_value_twice():
    single = [(words, o) for words, o in options(TOKENRIG) if not (o.multiple or o.is_flag)]
    assert {words[0] for words, _ in single} >= {"bench", "serve", "runs", "models", "users"}
    for words, option in single:
        with pytest.raises(InvalidInput, match=f"{option.opts[0]}.* is given more than once"):
            parse(*words, option.opts[0], "1", option.opts[-1], "8")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("bench --concurrency 1 host --concurrency=8", "with commas between its values"),
        ("serve --speculation --no-speculation", "--speculation or --no-speculation"),
    ],
)
def test_the_refusal_says_what_to_give(line, said):
    with pytest.raises(InvalidInput, match=said):
        parse(*line.split())


@pytest.mark.parametrize(
    "line",
    [
        "bench host --slo a --slo b --header a:1 --header b:2",
        "bench host --ignore-eos --ignore-eos",
        "bench host --name --prompt --prompt x",
    ],
)
def test_what_loses_nothing_is_taken(line):
    assert parse(*line.split()).args == line.split()[1:]
