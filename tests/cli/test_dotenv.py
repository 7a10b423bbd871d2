import pytest

from tokenrig.cli.dotenv import load_dotenv
from tokenrig.core.errors import InvalidInput


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_literal_and_the_environment_wins(tmp_path, encoding):
    text = 'A=a${B}\r\n\r\n# note\r\nexport B="two words"\r\nC=file'
    (path := tmp_path / ".env").write_bytes(text.encode(encoding))
    load_dotenv(environment := {"C": "shell"}, path)
    assert environment == {"A": "a${B}", "B": "two words", "C": "shell"}


@pytest.mark.parametrize("line", ['KEY="secret', "KEY secret", "KEY:secret"])
def test_a_broken_line_is_named_but_not_shown(tmp_path, line):
    (path := tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(InvalidInput, match="line 3") as raised:
        load_dotenv({}, path)
    assert "KEY" not in raised.value.message


def test_a_folder_of_that_name_is_left_alone(tmp_path):
    load_dotenv(environment := {}, tmp_path)
    assert environment == {}
