import pytest

from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.core.errors import InvalidInput
from tokenrig.models.locate import Located
from tokenrig.tuning import run
from tokenrig.tuning.candidates import build_search_space, references
from tokenrig.tuning.model_under_test import ModelUnderTest

SAFETENSORS = Located("/m", ("model.safetensors",), ("config.json",))
GGUF = Located("/m", ("m.gguf",))


@pytest.fixture(autouse=True)
def _no_programs(monkeypatch):
    monkeypatch.setenv("PATH", "")


def model_with(files=SAFETENSORS, others=None, **settings):
    model = ModelSettings("o/m", **{"engine": "llamacpp"} | settings)
    return ModelUnderTest("m", model, Settings(models=others or {}), files, files is SAFETENSORS, 4)


def search_space(model, asked=None, users=8):
    return build_search_space(model, asked, users, speculates=False, on_gpu=False)


def test_what_clients_see_carries_over_and_an_engines_own_settings_do_not():
    model = model_with(context=512, chat_template="/t.jinja", mlock=True)
    winner = model.candidate("transformers")
    wanted = {"context": 512, "chat_template": "/t.jinja"}
    assert model.table(winner) == {"source": "o/m", "engine": "transformers", **wanted}
    assert "transformers has no use for mlock" in " ".join(run.lost_feature_notes(model, winner))


def test_a_program_that_another_model_configures_enters_without_that_models_args():
    other = ModelSettings("o/n", "llama-server", command=("/bin/x",), args=("--lora", "n"))
    model = model_with(others={"n": other})
    space, _ = search_space(model, ["llama-server"], users=64)
    (candidate,) = space.likely
    assert model.table(candidate) == {
        "source": "o/m",
        "engine": "llama-server",
        "weights": "q8_0",
        "slots": 64,
        "command": ("/bin/x",),
    }


def test_a_quantized_gguf_has_no_other_weights_and_no_reference():
    space, ruled_out = search_space(model_with(GGUF), ["llamacpp", "transformers"])
    assert (space.likely, space.others) == ((space.present,), ())
    assert [row.reason for row in ruled_out] == [
        "transformers needs safetensors, and this model is GGUF."
    ]
    assert references(model_with(GGUF)) == []


def test_native_is_a_likely_winner_on_a_cpu_but_not_beside_a_gpu():
    model = model_with(cache_type="q8_0")
    native = model.candidate("native")
    assert (native.weights, native.cache_type) == ("q8_0", None)
    assert search_space(model)[0].likely[0] == native
    assert references(model)[0].family == ("native", "f16")
    assert model_with(GGUF).candidate("native") in search_space(model_with(GGUF))[0].likely
    beside_a_gpu, _ = build_search_space(model, None, 8, speculates=False, on_gpu=True)
    assert native in beside_a_gpu.others


def test_an_engine_that_is_missing_is_named_with_its_remedy():
    with pytest.raises(InvalidInput, match=r"vllm is not installed.*PATH"):
        search_space(model_with(), ["vllm"])
    assert "vllm is not installed" in " ".join(run.missing_engine_notes(model_with(), on_gpu=True))
