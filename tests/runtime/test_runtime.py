import pytest

from tests.runtime.rig import CLOSE_S, LOAD_S
from tokenrig.backends.engine_info import EngineInfo
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, Overloaded, Unavailable, error_with_status
from tokenrig.core.events import Text
from tokenrig.core.requests import (
    Conversation,
    Embedding,
    Generation,
    Message,
    RawText,
    Sampling,
    TokenIds,
    Tool,
)
from tokenrig.runtime.model_registry import ModelRegistry

WITH_FALLBACK = {"a": ModelSettings("10", fallback=("b",)), "b": 10}
EMBEDDING = Embedding((RawText("a"),))
CHAT = Conversation((Message("user", "hi"),))


@pytest.mark.parametrize(
    ("settings", "prompt", "expected"),
    [
        ({"defaults": Sampling(0.5, top_k=3, max_tokens=9)}, RawText("a"), (3, 9)),
        ({}, RawText("a"), (None, 16)),
        ({}, CHAT, (None, None)),
        ({"engine": "openai"}, RawText("a"), (None, None)),
    ],
)
def test_a_request_wins_over_the_models_defaults_and_those_over_ours(
    make, settings, prompt, expected
):
    rig = make({"a": ModelSettings("10", **settings)})
    rig.ask("a", LOAD_S, Generation((prompt,), Sampling(temperature=0)))
    (sampling,) = (request.sampling for request in rig.engine("a").requests)
    assert (sampling.temperature, sampling.top_k, sampling.max_tokens) == (0, *expected)


def test_what_an_engine_cannot_do_is_refused_before_it_loads(make):
    rig = make({"a": 10})
    error = rig.ask("a", request=Generation((CHAT,), verbosity="low")).exception()
    assert (error.status, error.param, rig.started) == (400, "verbosity", [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": (Tool("f", parameters={"maximum": 2**64}),)}, "tools"),
        (
            {"response_format": {"type": "json_object", "schema": {"const": 2**64}}},
            "response_format",
        ),
        ({"response_format": {"type": "regex"}}, "response_format.type"),
    ],
)
def test_what_only_a_remote_may_understand_is_refused_only_here(make, fields, param):
    rig = make({"a": 10, "b": ModelSettings("10", "openai")})
    request = Generation((CHAT,), **fields)
    error = rig.ask("a", request=request).exception()
    assert (error.status, error.param, rig.started) == (400, param, [])
    rig.ask("b", LOAD_S, request)
    assert rig.engine("b").requests == [request]


def test_the_wrong_task_is_a_400_and_holds_no_lease(make):
    rig = make({"a": 10, "embedder": 10})
    tasks = [rig.ask("embedder"), rig.do(rig.runtime.embed("a", EMBEDDING), LOAD_S)]
    assert [(task.exception().status, task.exception().code) for task in tasks] == [
        (400, "wrong_task")
    ] * 2
    assert rig.runtime.status("a").requests == rig.runtime.status("embedder").requests == 0


def test_requests_that_wait_for_a_load_count_in_the_queue(make):
    rig = make({"a": ModelSettings("10", slots=1)}, waiting=2)
    *taken, refused = [rig.ask("a") for _ in range(4)]
    assert isinstance(refused.exception(), Overloaded)
    assert not any(task.done() for task in taken)


@pytest.mark.parametrize("status", [401, 404, 429, 500, 503])
def test_a_failure_before_the_first_token_goes_to_the_fallback(make, status):
    rig = make(WITH_FALLBACK)
    task = rig.ask("a", LOAD_S)
    rig.engine("a").fail(error_with_status(status, "No."))
    rig.loop.advance(LOAD_S)
    rig.engine("b").finish()
    rig.loop.advance()
    assert (task.result(), rig.runtime.status("a").requests) == ("b", 0)


def test_a_wrong_request_does_not(make):
    rig = make(WITH_FALLBACK)
    task = rig.ask("a", LOAD_S)
    rig.engine("a").fail(InvalidInput("Too long."))
    rig.loop.advance()
    assert (task.exception().message, rig.started) == ("Too long.", ["a"])


def test_nor_does_a_failure_after_the_first_token(make):
    rig = make(WITH_FALLBACK)
    task = rig.ask("a", LOAD_S)
    rig.engine("a").streams[0].put([Text(0, "a")])
    rig.loop.advance()
    rig.engine("a").crash()
    rig.loop.advance()
    assert (task.exception().message, rig.started) == ("It crashed.", ["a"])


def test_when_all_fail_the_error_is_the_first_models(make, caplog):
    rig = make(WITH_FALLBACK)
    rig.broken = {"a": Unavailable("First."), "b": Unavailable("Second.")}
    assert "First." in rig.ask("a", 2 * (LOAD_S + CLOSE_S)).exception().message
    assert "Second." in caplog.text


def test_so_it_is_after_refusals_which_may_quote_the_prompt_and_are_not_logged(make, caplog):
    rig = make(WITH_FALLBACK)
    task = rig.ask("a", LOAD_S)
    for name, status in (("a", 403), ("b", 400)):
        rig.engine(name).fail(error_with_status(status, "No to 'my private words'."))
        rig.loop.advance(LOAD_S)
    assert task.exception().status == 403
    assert "b failed: It answered 400." in caplog.text
    assert "private" not in caplog.text


def test_embeddings_fall_back_too(make):
    rig = make({"embed": ModelSettings("10", fallback=("embed2",)), "embed2": 10})
    rig.broken["embed"] = Unavailable("No.")
    assert rig.do(rig.runtime.embed("embed", EMBEDDING), 10).result()[0] == "embed2"


@pytest.mark.parametrize(("fallback", "words"), [("chta", "Did you mean"), ("alias", "its own")])
def test_a_fallback_must_be_another_model(fallback, words):
    with pytest.raises(InvalidInput, match=words):
        ModelRegistry({"chat": ModelSettings("x", aliases=("alias",), fallback=(fallback,))})


def test_a_clash_of_names_leaves_the_catalogue_as_it_was():
    model_registry = ModelRegistry({"a": ModelSettings("x", aliases=("b",))})
    with pytest.raises(InvalidInput, match="would mean both"):
        model_registry.put("b", ModelSettings("y"))
    assert (list(model_registry.models), model_registry.resolve("b")) == (["a"], "a")


def test_a_context_that_memory_shrank_is_a_warning_at_the_load(make, caplog):
    rig = make({"a": 1})
    loading = rig.do(rig.runtime.load("a"))
    rig.engine("a").info = EngineInfo("fake", context=4096, model_context=8192)
    rig.loop.advance(LOAD_S)
    assert loading.result().context == 4096
    assert "a: the context is 4096 tokens instead of 8192, because memory is short" in caplog.text


@pytest.mark.parametrize("has_ids", [{"prompts": (TokenIds((1,)),)}, {"logit_bias": {1: 5}}])
def test_token_ids_go_only_to_a_fallback_of_the_same_source(make, has_ids):
    rig = make({"a": ModelSettings("10", fallback=("other", "copy")), "other": 20, "copy": 10})
    rig.broken["a"] = Unavailable("It is broken.")
    rig.ask("a", 3 * LOAD_S, Generation(**{"prompts": (RawText("a"),)} | has_ids))
    assert rig.started == ["a", "copy"]
