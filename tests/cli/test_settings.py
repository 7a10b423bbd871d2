import pytest

from tokenrig.cli.settings import gather_settings
from tokenrig.core.errors import InvalidInput

CONFIG = """
[models.a]
source = "owner/a"
aliases = ["owner/other"]
slots = 2
defaults = { top_k = 5 }

[models.b]
source = "owner/b"
slots = 3
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "tokenrig.toml").write_text(CONFIG)
    return path


def slots(typed, **options):
    settings, _ = gather_settings(None, typed, options)
    return {name: model.slots for name, model in settings.models.items()}


def test_options_apply_to_the_typed_models_or_else_to_all():
    assert slots(["a", "new"], slots=9) == {"a": 9, "b": 3, "new": 9}
    assert slots([], slots=9) == {"a": 9, "b": 9}
    assert slots(["a"], slots=None) == {"a": 2, "b": 3}


def test_an_alias_wins_over_any_other_reading_of_a_name():
    settings, preload = gather_settings(None, ["owner/other", "a"], {"threads": 1})
    assert preload == ["a"]
    assert (settings.models["a"].source, settings.models["a"].defaults.top_k) == ("owner/a", 5)


def test_an_alias_may_mean_only_one_model(file):
    file.write_text(CONFIG + 'aliases = ["a"]')
    with pytest.raises(InvalidInput, match="both a and b"):
        gather_settings(None, [], {})


REMOTE = '[models.r]\nengine = "openai"\nsource = "r"\nbase_url = "http://127.0.0.1:9/v1"\n'


def test_with_no_typed_model_an_option_passes_over_engines_that_do_not_take_it(file, caplog):
    file.write_text(CONFIG + REMOTE + '[models.v]\nengine = "vllm"\nsource = "v"\n')
    settings, _ = gather_settings(None, [], {"threads": 3, "slots": 7})
    found = {name: (model.threads, model.slots) for name, model in settings.models.items()}
    assert found == {"a": (3, 7), "b": (3, 7), "r": (None, 32), "v": (None, 7)}
    assert "no configured model" not in caplog.text


def test_an_option_that_no_model_takes_is_warned_of_and_for_a_typed_model_refused(file, caplog):
    file.write_text(REMOTE)
    gather_settings(None, [], {"threads": 3})
    assert "--threads applies only to added models" in caplog.text
    with pytest.raises(InvalidInput, match="--threads is a setting of native"):
        gather_settings(None, ["r"], {"threads": 3})


def test_with_nothing_configured_an_option_for_added_models_needs_no_warning(file, caplog):
    file.write_text("")
    gather_settings(None, [], {"threads": 3, "weights": "f16"})
    assert "--threads" not in caplog.text
    assert "--weights does nothing" in caplog.text


def test_a_tool_format_applies_to_remotes_too_and_a_wrong_one_names_the_option(file):
    file.write_text(CONFIG + REMOTE)
    settings, _ = gather_settings(None, [], {"tool_format": "glm"})
    assert {model.tool_format for model in settings.models.values()} == {"glm"}
    with pytest.raises(InvalidInput, match=r"--tool-format.*hermes"):
        gather_settings(None, ["a"], {"tool_format": "hermez"})


def test_opened_reasoning_needs_a_format(file):
    file.write_text(REMOTE + "reasoning_opened = true")
    with pytest.raises(InvalidInput, match="reasoning_opened needs a tool_format"):
        gather_settings(None, [], {})
