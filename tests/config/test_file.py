import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.config.file import load_settings
from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Sampling

MODEL = '[models.chat]\nsource = "owner/model"\n'


def load(folder, text):
    (folder / "tokenrig.toml").write_text(text, "utf-8")
    return load_settings(folder / "tokenrig.toml")


def test_an_empty_file_gives_the_defaults(tmp_path):
    assert load(tmp_path, "") == Settings()


def test_every_table_is_read(tmp_path):
    settings = load(
        tmp_path,
        f"""
        server.allowed_hosts = ["box"]
        limits.choices = 4
        {MODEL}
        weights = "f16"
        aliases = ["gpt"]
        defaults.temperature = 0
        """,
    )
    assert (settings.server.allowed_hosts, settings.limits.choices) == (("box",), 4)
    assert settings.models == {
        "chat": ModelSettings("owner/model", weights="f16", aliases=("gpt",), defaults=Sampling(0))
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[server\n", "is not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "is not valid TOML"),
        ("[limits]\nchoices =\xa04", "line 2.*NO-BREAK SPACE"),
        (MODEL + "weights = “f16”", "line 3.*LEFT DOUBLE QUOTATION MARK"),
        ("[model.chat]", "unknown key 'model'. Did you mean 'models'"),
        ("[server]\nallowed_host = []", "'server.allowed_host'. Did you mean 'allowed_hosts'"),
        ("[limits]\nzzz = 1", "'limits.zzz'. Use one of: body_bytes"),
        (MODEL + "slot = 1", "'models.chat.slot'. Did you mean 'slots'"),
        (MODEL + "defaults.temp = 1\n", "'models.chat.defaults.temp'"),
        (MODEL + "slots = 0", "models.chat.slots: expected `int` >= 1"),
        (MODEL + 'slots = "4"', "models.chat.slots: expected `int`, got `str`"),
        (MODEL + 'aliases = "gpt"', "models.chat.aliases: expected `array`"),
        (MODEL + "defaults.top_p = nan", "models.chat.defaults.top_p: expected"),
        (MODEL + 'weights = "q5"', "weights can't be 'q5'. Use one of: f32, f16, bf16, q8_0, q4_0"),
        (MODEL + "replicas = 0", "models.chat.replicas: expected `int` >= 1"),
        (MODEL + 'replicas = 2\nengine = "vllm"', "replicas is a setting of native and"),
        (MODEL + 'replicas = 2\nengine = "openai"', "replicas is a setting of native and"),
        (MODEL + "replicas = 2\ngpus = 1", "models.chat.gpus .* needs .* ray_address"),
        (MODEL + "gpus = 1.5", "models.chat.gpus must be a whole number"),
        (MODEL + 'replicas = 1\nmemory = 9\n[cluster]\nray_address = "auto"', "run on Ray"),
        (MODEL + 'chat_template = "~\\u0000"', "models.chat.chat_template holds a NUL"),
        (MODEL + 'engine = "vllm"\nargs = ["\\u0000"]', "models.chat.args holds a NUL"),
        (MODEL + 'engine = "vllm"\nenv = { "A\\u0000" = "" }', "models.chat.env holds a NUL"),
        ("[models.chat]", "models.chat.source: a value is required"),
        ('[models]\nchat = "owner/model"', "models.chat: expected `object`"),
        ("[[models]]", "models: expected `object`"),
        ('[models.qwen2.5]\nsource = "a"', r'needs quotes: \[models."qwen2.5"\]'),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=f"tokenrig.toml.*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("source", "anchored"),
    [
        ("here", True),
        ("here:Q8_0", True),
        ("./later", True),
        ("later.gguf", True),
        ("owner/model", False),
        ("owner/model:file.gguf", False),
        ("~/model.gguf", False),
        (":Q8_0", False),
        ("a" * 300, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_source_that_is_a_path_is_relative_to_the_file(tmp_path, source, anchored):
    (tmp_path / "here").mkdir()
    model = load(tmp_path, f'models.chat.source = "{source}"').models["chat"]
    assert model.source == (str(tmp_path / source) if anchored else source)


@pytest.mark.parametrize(("given", "path"), [("t.jinja", "t.jinja"), ("~/t.jinja", "home/t.jinja")])
def test_a_template_is_relative_to_the_file_or_home(tmp_path, monkeypatch, given, path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = load(tmp_path, f'{MODEL}chat_template = "{given}"').models["chat"]
    assert model.chat_template == str(tmp_path / path)


VALUES = st.sampled_from(["nan", "2026-01-01", "{}", "{a = 1}", "[[]]", "true", "9" * 5000]) | (
    st.integers() | st.text("~/.:a\0", max_size=4)
).map(json.dumps)


@given(table=st.dictionaries(st.sampled_from(ModelSettings.__struct_fields__), VALUES, max_size=2))
def test_any_value_is_accepted_or_refused_plainly(tmp_path, table):
    lines = [f"{key} = {value}" for key, value in ({"source": '"a"'} | table).items()]
    try:
        model = load(tmp_path, "\n".join(["[models.chat]", *lines])).models["chat"]
    except InvalidInput:
        return
    assert model.source
    assert 1 <= model.slots <= 256
