"""A model's own sampling values, through a real server."""

import json

import pytest

from tests.support.server import Server
from tests.support.tiny_gguf import write_tiny_gguf
from tests.support.tiny_transformers import save_model

NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
ADVISED = {"temperature": 0.6, "top_k": 2, "repetition_penalty": 1.5}
ENGINES = ("native", "llamacpp", "transformers", "openvino")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    advice = ADVISED | {"do_sample": True, "max_new_tokens": 2, "typical_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    sampling = {"temp": 0.6, "top_k": 2, "penalty_repeat": 1.5, "mirostat": 0}
    gguf = write_tiny_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", "plain", sampling=sampling)
    config = "".join(f'[models.{e}]\nsource = "{folder}"\nengine = "{e}"\n' for e in ENGINES)
    config += f'[models.gguf]\nsource = "{gguf}"\n'
    config += f'[models.configured]\nsource = "{gguf}"\ndefaults = {{ top_k = 5, top_p = 0.5 }}\n'
    with Server(config=config) as running:
        yield running


def reply(server, model, **sampling):
    body = {"model": model, "prompt": [5, 9, 40], "seed": 1, "ignore_eos": True, "logprobs": 0}
    return server.ask("/v1/completions", body | sampling).json()["choices"][0]["logprobs"]["tokens"]


@pytest.mark.parametrize("model", [*ENGINES, "gguf"])
def test_a_request_gets_the_sampling_that_the_model_advises(server, model):
    usable = {k: v for k, v in ADVISED.items() if (model, k) != ("openvino", "repetition_penalty")}
    plain = reply(server, model)
    assert len(plain) == 16
    assert plain == reply(server, model, **NEUTRAL | usable) != reply(server, model, **NEUTRAL)
    assert server.ask(f"/v1/models/{model}").json()["defaults"] == usable
    server.wait_for_log(f"{model}: sampling defaults from the model's files: temperature = 0.6")


def test_what_an_engine_lacks_is_logged(server):
    reply(server, "openvino")
    skipped = "repetition_penalty = 1.5, typical_p = 0.5"
    server.wait_for_log(f"openvino can't use these from the model's files: {skipped}")


def test_configured_defaults_lie_over_the_models(server):
    configured = {"top_k": 5, "top_p": 0.5}
    assert server.ask("/v1/models/configured").json()["defaults"] == configured
    assert reply(server, "configured") == reply(server, "gguf", **configured)
    assert server.ask("/v1/models/configured").json()["defaults"] == ADVISED | configured
