import json
import logging
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import gguf
import psutil
import pytest

from tests.client.rig import echo
from tests.support import tiny_gguf
from tests.support.managed import StandIn
from tests.support.scripted_server import refuse, whole
from tests.support.tiny_transformers import save_model
from tokenrig import Client, TokenrigError, get_response
from tokenrig.client import get_response as get_response_module
from tokenrig.client.get_response import _local_models, is_openai_name, remote_address
from tokenrig.client.over_http import OverHttp, upstream_at
from tokenrig.client.requests import chat_request
from tokenrig.client.session import Session
from tokenrig.core.limits import Limits

HI = [{"role": "user", "content": "ab"}]
SHAPE = ["token", "logprob", "bytes", "top_logprobs"]


@pytest.fixture(autouse=True)
def fresh_process():
    yield
    _local_models()[0].close().result()
    _local_models.cache_clear()


@pytest.fixture
def openai(remote, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{remote.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-usual")
    remote.script = echo
    return remote


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """A stand-in of that name comes first on the path."""
    stand_in, program = StandIn(tmp_path), tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(stand_in.command)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return stand_in


def loaded():
    return [model.id for model in _local_models()[0].models().wait()]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_a_model_loads_once_for_all_threads_and_options_belong_to_the_call(tiny):
    def ask(length):
        return get_response(HI, tiny, max_length=length, ignore_eos=True, top_logprobs=length - 1)

    before = set(psutil.Process().children())
    with ThreadPoolExecutor(4) as threads:
        texts, logprobs, usages = zip(*threads.map(ask, [1, 2, 3, 4]), strict=True)
    assert len(set(psutil.Process().children()) - before) == 1
    assert all(isinstance(text, str) for text in texts)
    assert usages == tuple({"input_tokens": 3, "output_tokens": n} for n in (1, 2, 3, 4))
    assert logprobs[0] is None
    assert [len(entries[0]["top_logprobs"]) for entries in logprobs[1:]] == [1, 2, 3]
    assert list(json.loads(json.dumps(logprobs[1]))[0]) == SHAPE
    assert get_response(HI, tiny, ignore_eos=True)[2]["output_tokens"] == 256


def test_what_a_models_files_advise_changes_no_default(tmp_path):
    advice = {"temp": 2.0, "top_k": 1, "penalty_repeat": 2.0}
    files = (
        tiny_gguf.write_tiny_gguf(tmp_path / f"{i}.gguf", "plain", sampling=s)
        for i, s in enumerate([{}, advice])
    )
    plain, advised = (
        get_response(HI, file, seed=1, max_tokens=30, ignore_eos=True) for file in files
    )
    assert plain == advised


def test_reasoning_stays_in_the_text_though_a_chat_gives_it_apart(tmp_path, monkeypatch):
    opening = "{% if add_generation_prompt %}<think>{% else %}<think></think>{% endif %}"
    monkeypatch.setattr(tiny_gguf, "TEMPLATE", tiny_gguf.TEMPLATE + opening)
    thinker = tiny_gguf.write_tiny_gguf(tmp_path / "thinker.gguf", "plain")
    options = {"max_tokens": 3, "logit_bias": {tiny_gguf.TOKENS.index("<0x78>"): 100}}
    with Client({"models": {"m": {"source": thinker, "threads": 1}}}) as client:
        reply = client.chat("m", HI, **options)
    assert (reply.reasoning, reply.text) == ("xxx", "")
    assert get_response(HI, thinker, **options)[0] == "xxx"


def test_prefix_caching_belongs_to_the_call_too_and_calls_are_logged(tiny, caplog):
    caplog.set_level(logging.DEBUG, "tokenrig")
    for caching in (False, True, False):
        get_response("b" * 50, tiny, max_tokens=1, enable_prefix_caching=caching)
    lines = [record.message for record in caplog.records if record.levelno == logging.DEBUG]
    assert all("b" * 50 in line for line in lines[::2])
    assert ["cached_tokens=0" in line for line in lines[1::2]] == [True, False, True]


def test_without_transformers_weights_are_converted_but_not_quantized(tmp_path, monkeypatch):
    monkeypatch.setattr(get_response_module, "has_extra", lambda engine: engine != "transformers")
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "cache"))
    folder = save_model(tmp_path / "checkpoint")
    assert get_response(HI, str(folder), max_tokens=1)[2]["output_tokens"] == 1
    (converted,) = (tmp_path / "cache").rglob("*.gguf")
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(converted).tensors}
    assert kinds == {"F16", "F32"}


@pytest.mark.parametrize(("other", "used"), [("BF16", "auto, BF16"), ("Q8_0", "auto")])
def test_among_gguf_files_a_quantized_one_is_the_last_choice(
    tiny, tmp_path, monkeypatch, caplog, other, used
):
    monkeypatch.setattr(get_response_module, "has_extra", lambda engine: engine != "transformers")
    for precision in ("Q4_K_M", other):
        (tmp_path / f"m-{precision}.gguf").symlink_to(tiny)
    get_response(HI, str(tmp_path), max_tokens=1)
    assert loaded() == [f"{tmp_path} ({used})"]
    assert ["may be quantized" in text for text in warnings(caplog)] == [True] * (other == "Q8_0")


def test_transformers_runs_a_checkpoint_and_warns_once_of_no_template(caplog):
    model = "distilbert/distilgpt2"
    turns = [{"role": "system", "content": "One"}, {"role": "user", "content": "Two"}]
    answers = [get_response(m, model, temperature=0, max_tokens=3) for m in (turns, "One\n\nTwo")]
    assert answers[0] == answers[1]
    assert loaded() == [f"{model} (transformers)"]
    (warning,) = warnings(caplog)
    assert "no chat template" in warning


def test_vllm_is_started_once_with_the_first_calls_prefix_caching(vllm, caplog):
    model = str(vllm.folder / "model")
    text, logprobs, usage = get_response(
        HI, model, True, enable_prefix_caching=False, top_logprobs=1
    )
    assert (text, list(logprobs[0]), usage["input_tokens"]) == ("one two three", SHAPE, 2)
    assert not warnings(caplog)
    get_response(HI, model, use_vllm=True, enable_prefix_caching=True)
    (start,) = vllm.read("starts")
    assert "--no-enable-prefix-caching" in start["arguments"]
    assert "can't change that" in warnings(caplog)[0]


def test_vllm_is_sent_joined_messages_if_it_finds_no_template(remote, caplog):
    class Started(OverHttp):
        async def load(self, model, settings):
            pass

    def script(request):
        if "messages" in request.body:
            return refuse(400, "so you must provide a chat template if the tokenizer has none")
        return whole(200, {"choices": [{"text": request.body["prompt"], "finish_reason": "stop"}]})

    remote.script, models = script, get_response_module.Unquantized()
    session = Session(Started(upstream_at(remote.url, None, {})))
    request = chat_request(HI * 2, {}, Limits(), streamed=False)
    for _ in range(2):
        job = session.job("m", lambda backend: models.ask(backend, "m", request, vllm=True))
        assert job.wait().text == "ab\n\nab"
    (warning,) = warnings(caplog)
    assert "no chat template" in warning


@pytest.mark.parametrize("installed", [True, False])
def test_what_vllm_cannot_run_falls_back_with_one_warning(
    vllm, tiny, installed, caplog, monkeypatch
):
    if not installed:
        monkeypatch.setenv("PATH", str(vllm.folder / "model"))
    for use_vllm in (True, True, False):
        assert get_response(HI, tiny, use_vllm=use_vllm, max_tokens=1)[2]["output_tokens"] == 1
    (warning,) = warnings(caplog)
    assert "vLLM can't" in warning
    assert loaded() == [f"{tiny} (auto)"]


def test_defaults_and_misspellings_reach_openai(openai):
    assert get_response(HI, "gpt-4o") == ("ab", None, {"input_tokens": 2, "output_tokens": 1})
    get_response(HI, "any", use_api="openai", presense_penalty=0.5, max_length=999, temperature=0)
    plain, other = (request.body for request in openai.requests)
    usual = {"model": "gpt-4o", "messages": HI, "temperature": 0.6, "top_p": 0.9, "max_tokens": 256}
    changes = {"model": "any", "temperature": 0, "max_tokens": 999, "presence_penalty": 0.5}
    assert (plain, other) == (usual, usual | changes)


@pytest.mark.parametrize("model", ["o1", "o3-mini", "gpt-5"])
def test_reasoning_models_get_no_default_that_they_refuse(openai, model):
    get_response(HI, model)
    assert openai.requests[0].body == {"model": model, "messages": HI, "max_completion_tokens": 256}


def test_a_remotes_logprobs_have_the_same_shape(openai):
    entry = {"token": "é", "logprob": -1, "bytes": None, "top_logprobs": []}
    choice = {
        "message": {"content": "é"},
        "logprobs": {"content": [entry]},
        "finish_reason": "stop",
    }
    openai.script = lambda _: whole(200, {"choices": [choice]})
    _, logprobs, usage = get_response(HI, "gpt-4o", top_logprobs=1)
    assert logprobs == [entry | {"bytes": [195, 169]}]
    assert usage == {"input_tokens": 0, "output_tokens": 0}


def test_the_account_picks_the_key(openai, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "sk-lab")
    for account in (None, "LAB", "lab"):
        get_response(HI, "gpt-4o", api_account=account)
    keys = [request.headers["authorization"] for request in openai.requests]
    assert keys == ["Bearer sk-usual", "Bearer sk-lab", "Bearer sk-lab"]
    with pytest.raises(TokenrigError, match=r"^OTHER_API_KEY is not set"):
        get_response(HI, "gpt-4o", api_account="other")


def test_openais_own_address_is_the_default_and_needs_a_key():
    address = remote_address(None, {"OPENAI_API_KEY": "k"})
    assert address == ("https://api.openai.com/v1", "k")
    with pytest.raises(TokenrigError, match=r"^OPENAI_API_KEY is not set"):
        remote_address(None, {})


def test_which_names_are_openais(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("gpt-4o", "gpt-4-like"):
        (tmp_path / folder).mkdir()
    (tmp_path / "gpt-4-like/model.safetensors").touch()
    theirs = ["gpt-4o", "o1", "o3-mini", "gpt-3.5-turbo", "chatgpt-4o-latest", "ft:gpt-4o:me::a1"]
    local = ["gpt2", "gpt2-xl", "distilbert/distilgpt2", "openai/gpt-oss-20b", "gpt-oss-20b"]
    local += ["gpt-4-like", "o1.gguf", "o1x", "gpt-4o/weights", "EleutherAI/gpt-neo-125m"]
    assert list(filter(is_openai_name, theirs + local)) == theirs


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_api": "claude"}, "use_api"),
        ({"max_token": 1}, "Did you mean 'max_tokens'"),
        ({"presense_penalty": 1, "presence_penalty": 0}, "only one"),
    ],
)
def test_wrong_options_are_refused(openai, options, words):
    with pytest.raises(TokenrigError, match=words):
        get_response(HI, "gpt-4o", **options)
