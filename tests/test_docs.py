"""Checks the docs against the code. test_examples.py runs their Python examples."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from tokenrig.cli.main import app
from tokenrig.config.file import parse_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/**/*.md"))]
GENERATOR = "build-support/write_reference.py"
CODE_FOLDERS = ["src", "tests", "benchmarks", "build-support", ".ci"]
# These look like paths in this repository, but are llama.cpp's script and a folder of user data.
NOT_OUR_CODE = {"convert_hf_to_gguf.py", "tunings/"}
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


def code_paths(page):
    """The source files, folders and runnable modules that the page's code spans and scripts name.

    A path with a capital letter, such as `formats/NAME.py`, is a placeholder, and is left out.
    """
    code = " ".join([*re.findall(r"`([^`]+)`", prose(page)), *blocks(page, "sh", "bash")])
    words = {word.partition("::")[0] for word in code.split()}
    paths = {
        word for word in words if re.fullmatch(r"(\.ci/)?[a-z_][a-z0-9_/-]*(\.(py|c|h)|/)", word)
    }
    paths |= {word for word in words if re.fullmatch(r"(src|tests|\.ci)/[a-z0-9_/.-]+", word)}
    modules = re.findall(r"-m ((?:benchmarks|tests)\.[a-z0-9_.]+)", code)
    return (paths | {module.replace(".", "/") + ".py" for module in modules}) - NOT_OUR_CODE


@pytest.fixture(scope="module")
def tree():
    """Every file of code, and every folder that holds one, as a path from the root."""
    files = [
        path.relative_to(ROOT)
        for folder in CODE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    return {f"/{path}" for file in files for path in (file, *file.parents)}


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


@every_page
def test_named_source_and_test_paths_exist(page, tree):
    # A page may leave out the folders that its context gives, so the end of a path is enough.
    missing = [
        named
        for named in sorted(code_paths(page))
        if not (ROOT / named).exists()
        and not any(path.endswith(f"/{named.rstrip('/')}") for path in tree)
    ]
    assert not missing


def test_the_generated_reference_is_up_to_date():
    pages = runpy.run_path(str(ROOT / GENERATOR))["pages"]()
    assert {page.name for page in pages} == {"commands.md", "settings.md"}
    for page, text in pages.items():
        assert page.read_text() == text, f"{page.name} is stale. Run: .venv/bin/python {GENERATOR}"
