"""Runs every ```python block of the README and the docs.

A page's blocks are one script, run in an empty folder. The usual address leads to a server of the
small chat model, and OPENAI_BASE_URL to a scripted one. Fence what is not to be run as text.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.rig import echo
from tests.support.scripted_server import ScriptedServer
from tests.support.server import Server, environment
from tests.support.smol import SMOL
from tests.support.tiny_gguf import write_tiny_encoder, write_tiny_gguf

ROOT = Path(__file__).parent.parent
ADDRESS = "127.0.0.1:8100"
BLOCK = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
CONFIG = f"""
[models."{SMOL}"]
source = "{SMOL}"
context = 2048
cache_tokens = 4096
defaults.max_tokens = 16
# The Agents SDK raises on a reply that the limit cut. The greedy answer to "Hello" has 9 tokens.
defaults.temperature = 0
"""


def script_of(page):
    """Each line keeps its number, so that a traceback points into the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if script_of(page)
]


@pytest.fixture(scope="module")
def stand_ins(smol, tmp_path_factory):
    """What the pages write, and what is run in its place to save time."""
    folder = tmp_path_factory.mktemp("examples")
    with Server(SMOL, config=CONFIG) as server:
        yield {
            ADDRESS: server.url.removeprefix("http://"),
            "sentence-transformers/all-MiniLM-L6-v2": write_tiny_encoder(folder / "encoder.gguf"),
            "distilbert/distilgpt2": write_tiny_gguf(folder / "tiny.gguf", "plain"),
            'duration="30s"': "requests=1, max_tokens=2, input_tokens=8",
        }


def test_the_librarys_page_is_among_them():
    assert ROOT / "docs/serve/library.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, stand_ins, tmp_path):
    script = script_of(page)
    assert set(re.findall(r"https?://([^/\"'\s]+)", script)) <= {ADDRESS}, "it names another host"
    for written, actual in stand_ins.items():
        script = script.replace(written, actual)
    (tmp_path / "example.py").write_text(script)
    with ScriptedServer(echo) as openai:
        ran = subprocess.run(
            [sys.executable, "example.py"],
            cwd=tmp_path,
            env=environment(OPENAI_BASE_URL=f"{openai.url}/v1", OPENAI_API_KEY="none"),
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert (ran.returncode, ran.stderr) == (0, "")
