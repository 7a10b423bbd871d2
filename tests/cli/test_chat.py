import contextlib
import socket

from tests.client.rig import echo
from tests.support.scripted_server import ScriptedServer
from tests.support.server import Server, run_tokenrig
from tests.support.smol import SMOL
from tests.support.terminal import Terminal
from tokenrig import Reasoning, Text
from tokenrig.cli.render.text import printable
from tokenrig.cli.terminal_chat import show

QUESTION = "What is the capital of France?"
BRIEF = ["--temperature", "0", "--max-tokens", "20"]
CONFIG = f'[models.small]\nsource = "{SMOL}"\nthreads = 1\ncache_tokens = 512\n'


def test_a_model_is_loaded_and_only_its_reply_is_printed(smol, tmp_path):
    (tmp_path / "tokenrig.toml").write_text(CONFIG)
    result = run_tokenrig("chat", "small", QUESTION, *BRIEF, cwd=tmp_path)
    assert result.returncode == 0
    assert result.stdout.startswith("The capital of France is Paris.")


def test_a_server_is_asked_what_is_piped_in(server):
    result = run_tokenrig("chat", SMOL, "--url", server.url, *BRIEF, stdin=QUESTION)
    assert result.returncode == 0
    assert result.stdout.startswith("The capital of France is Paris.")


def test_what_the_locale_cannot_spell_is_escaped():
    with ScriptedServer(echo) as remote:
        result = run_tokenrig("chat", "m", "潮", "--url", remote.url, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert "\\u6f6e" in result.stdout


def test_a_terminal_chat_remembers_and_survives_an_error(server, tmp_path):
    command = ["chat", SMOL, "--url", server.url, *BRIEF]
    with contextlib.closing(Terminal(*command, cwd=tmp_path)) as terminal:
        terminal.read_through("> ")
        terminal.type("My dog is called Biscuit.\n")
        terminal.read_through("\n> ")
        terminal.type("1" * 2100 + "\n")
        assert "maximum context length" in terminal.read_through("\n> ")
        terminal.type("What is my dog called?\n")
        assert "Biscuit" in terminal.read_through("\n> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


def test_reasoning_is_shown_apart_from_the_reply(capsys):
    message = show([Reasoning(0, "h\x1b"), Reasoning(0, "m"), Text(0, "Yes")])
    assert message == {"role": "assistant", "content": "Yes", "reasoning_content": "h\x1bm"}
    assert capsys.readouterr() == ("Yes\n", "h\\x1bm\n\n")


def test_a_key_is_sent_only_when_named_and_may_come_from_dotenv(smol, tmp_path):
    (tmp_path / ".env").write_text("TOKENRIG_API_KEY=open-sesame")
    with Server(config=CONFIG, TOKENRIG_API_KEY="open-sesame") as server:
        command = ["chat", "small", QUESTION, "--url", server.url, *BRIEF]
        refused = run_tokenrig(*command, cwd=tmp_path)
        let_in = run_tokenrig(*command, "--api-key-env", "TOKENRIG_API_KEY", cwd=tmp_path)
    assert (refused.returncode, let_in.returncode) == (1, 0)
    assert "--api-key-env" in refused.stderr
    assert "Paris" in let_in.stdout


def test_a_server_that_is_not_there_is_one_line():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        result = run_tokenrig(
            "chat", "m", "hi", "--url", "{}:{}".format(*unlistening.getsockname())
        )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "connection refused" in line


def test_text_cannot_command_the_terminal():
    assert printable("a\x1b[2J\x9b\x07\r\n\t满") == "a\\x1b[2J\\x9b\\x07\n\t满"
