import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import TokenrigError
from tokenrig.runtime.models_file import AddedFile, AddedModel, added_models

# Never change it: it stands for the files that users have.
RELEASED = Path(__file__).parent / "released" / "models-1.json"
MODEL = AddedModel("pulled", "o/m")


def holding(entry, name="m"):
    return json.dumps({"format": 1, "models": {name: entry}})


def test_a_released_file_is_read(home):
    shutil.copy(RELEASED, home / "models.json")
    assert added_models() == {
        "owner/model-GGUF:Q4_K_M": ModelSettings("owner/model-GGUF:Q4_K_M", "llamacpp"),
        "small": ModelSettings("owner/model", "llamacpp", weights="q4_0"),
        "模型": ModelSettings("/data/my model.gguf"),
    }


def test_writers_at_once_lose_nothing(home):
    def add(number):
        with AddedFile(home / "new").editing() as models:
            models[str(number)] = MODEL

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert AddedFile(home / "new").read() == {str(number): MODEL for number in range(12)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        (RELEASED.read_text()[:100], "not valid JSON"),
        ('{"format": 2, "entries": []}', "newer tokenrig"),
        ('{"models": {}}', '"format": 1'),
        ('{"format": 1, "models": {}, "notes": "mine"}', "no more"),
        (holding({"origin": "pulled"}), "models.m.source"),
        (holding({"origin": "pulled", "source": "a", "command": ["x"]}), "models.m.command"),
        (holding({"origin": "pulled", "source": "a", "engine": "openai"}), "can't be 'openai'"),
        (holding({"origin": "pulled", "source": "a"}, "\x1b[2J"), "can't name a model"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_or_newer_file_is_refused_and_never_overwritten(home, text, words):
    file = AddedFile(home)
    file.path.write_text(text)
    with pytest.raises(TokenrigError, match=words) as refusal, file.editing() as models:
        models["new"] = MODEL
    assert str(file.path) in refusal.value.message
    assert file.path.read_text() == text


def test_a_home_that_cannot_be_written_names_its_variable(home):
    (home / "file").touch()
    with pytest.raises(TokenrigError, match="TOKENRIG_HOME"), AddedFile(home / "file").editing():
        pass


def test_any_entry_is_read_or_refused_plainly(home):
    words = st.sampled_from(["origin", "source", "engine", "weights", "pulled", "vllm", "f16"])
    values = words | st.text(st.characters(), max_size=3) | st.integers() | st.lists(words)
    file = AddedFile(home)

    @given(st.dictionaries(words, values), st.text(st.characters(), max_size=3))
    def check(entry, name):
        file.path.write_text(holding({"origin": "pulled", "source": "a"} | entry, name))
        try:
            read = file.read()
        except TokenrigError:
            return
        with file.editing() as models:
            models["another"] = MODEL
        assert file.read() == read | {"another": MODEL}

    check()
