"""Holds the README and the docs to the code. test_examples.py runs their Python."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from tokenrig.cli.main import app
from tokenrig.config.file import parse_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
TOKENRIG = typer.main.get_command(app)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [text for language, text in FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The words after each `tokenrig` that begins a line of a script, or code in the prose."""
    script = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ")
    lines = re.findall(r"(?m)^ *(?:\w+=\S+ +)*tokenrig (.*)", script)
    lines += re.findall(r"`tokenrig ([^`]*)`", prose(page))
    return [shlex.split(line.partition(" | ")[0], comments=True) for line in lines]


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_commands_and_their_flags_exist(page):
    for words in commands(page):
        command, rest = TOKENRIG, list(words)
        while hasattr(command, "commands") and rest and not rest[0].startswith("-"):
            command = command.commands[rest.pop(0)]
        known = {"--help", *(flag for option in command.params for flag in option.opts)}
        assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= known, words


@every_page
def test_configurations_load(page):
    # One is Codex's own.
    for text in (text for text in blocks(page, "toml") if "model_provider" not in text):
        parse_settings(text, page)
