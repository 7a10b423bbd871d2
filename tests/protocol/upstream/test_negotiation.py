import copy
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.core.requests import Generation, RawText
from tokenrig.protocol import urls
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.bodies import generation_body
from tokenrig.protocol.upstream.failures import read_error
from tokenrig.protocol.upstream.negotiation import MOST_RETRIES, Negotiation, ProviderQuirks
from tokenrig.protocol.upstream.providers import api_address

OLDER, NEWER = {"max_tokens": 5}, {"max_completion_tokens": 5}
HERE = api_address("127.0.0.1:1", None)
HI = {"role": "user", "content": "Hi"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
AGENTS = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        HI,
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "content": "1", "tool_call_id": "call_1"},
    ],
    "tools": TOOLS,
    "prompt_cache_key": "k",
    "user": "u",
    "stream_options": {"include_usage": True},
    "temperature": 0.5,
    "max_tokens": 32000,
}


class Remote:
    """Refuses with whatever `rule` gives for a body, and keeps what was learnt of it."""

    def __init__(self, rule, model="m"):
        self.rule, self.quirks = rule, ProviderQuirks.of(HERE, model)

    def ask(self, body, preferences=()):
        """The body that was taken, or else the error."""
        negotiation, self.tries = Negotiation(self.quirks, urls.CHAT, body, preferences), 1
        while said := self.rule(negotiation.body):
            detail = said if isinstance(said, dict) else {"message": said}
            error = read_error(400, json.dumps({"error": detail}).encode(), Secrets())
            if not negotiation.retry_after(error):
                return negotiation.error
            self.tries += 1
        self.quirks = negotiation.learnt(self.quirks)
        return negotiation.body


def refusing(text, said):
    return lambda body: text in json.dumps(body) and said


@pytest.mark.parametrize(
    ("model", "setting", "expected"),
    [
        *(
            (name, None, NEWER)
            for name in ("o1", "o4-mini", "gpt-5.1", "gpt-6", "openai/o3", "ft:o4-mini:x")
        ),
        *(
            (name, None, OLDER)
            for name in ("gpt-4o", "gpt-35-turbo", "olmo", "gpt-oss-20b", "marco-o1", None)
        ),
        ("deployed", True, NEWER),
        ("o3", False, OLDER),
    ],
)
def test_a_reasoning_model_gets_the_newer_limit(model, setting, expected):
    quirks = ProviderQuirks.of(HERE, model, setting)
    assert quirks.spell(urls.CHAT, OLDER) == expected
    assert quirks.spell(urls.COMPLETIONS, OLDER) == OLDER


def test_only_values_that_ask_for_nothing_are_left_out():
    body = {"temperature": 1.0, "top_p": 0.5, "presence_penalty": 0.0}
    assert ProviderQuirks.of(HERE, "o3").spell(urls.CHAT, body) == {"top_p": 0.5}


@pytest.mark.parametrize(
    ("host", "model", "gone", "added"),
    [
        ("api.groq.com/openai/v1", "m", {"reasoning_content", "prompt_cache_key"}, {}),
        ("generativelanguage.googleapis.com/v1beta/openai", "m", {"prompt_cache_key"}, {}),
        ("api.deepseek.com", "m", {"developer"}, {}),
        ("api.mistral.ai", "m", {"call_1"}, {}),
        ("api.openai.com", "gpt-5.6-luna", set(), {"reasoning_effort": "none"}),
        ("r.openai.azure.com", "gpt-5.6", set(), {"reasoning_effort": "none"}),
        ("openrouter.ai/api/v1", "openai/gpt-5.6", set(), {"reasoning_effort": None}),
    ],
)
def test_a_known_provider_needs_no_refusal_first(host, model, gone, added):
    spelt = ProviderQuirks.of(api_address(host, model), model).spell(urls.CHAT, AGENTS)
    ours = {"reasoning_content", "prompt_cache_key", "developer", "call_1"}
    assert {word for word in ours if word not in json.dumps(spelt)} == gone
    assert {name: spelt.get(name) for name in added} == added
    assert spelt["messages"][2]["tool_calls"][0]["id"] == spelt["messages"][3]["tool_call_id"]


@pytest.mark.parametrize("wording", ["property '{}' is unsupported", "Bad request", "请求有误"])
@pytest.mark.parametrize(
    "refused", ["reasoning_content", "prompt_cache_key", "developer", "stream_options"]
)
def test_what_is_refused_is_learnt_in_any_wording_and_nothing_else_is(refused, wording):
    remote = Remote(refusing(refused, wording.format(refused)))
    assert remote.ask(AGENTS)["max_tokens"] == 32000
    assert remote.tries == 2 or refused not in wording.format(refused)
    remote.ask(AGENTS)
    assert remote.tries == (1 if refused in wording.format(refused) else 2)
    remote.ask(AGENTS)
    assert (remote.tries, remote.quirks.needed) == (1, {refused})


def test_a_refusal_that_quotes_the_request_points_at_nothing():
    remote = Remote(lambda body: "stream_options" in body and f"Invalid: {body}")
    remote.ask(AGENTS)
    remote.ask(AGENTS)
    assert remote.quirks.needed == {"stream_options"}


def test_a_list_of_roles_does_not_point_at_the_field_user():
    said = "unknown variant `developer`, expected one of `system`, `user`, `assistant`"
    assert Remote(refusing("developer", said)).ask(AGENTS)["user"] == "u"


def test_several_causes_with_no_names_are_all_learnt_in_time():
    causes = {"developer", "prompt_cache_key", "reasoning_content"}
    remote = Remote(lambda body: any(cause in json.dumps(body) for cause in causes) and "No.")
    for _ in range(2 * len(causes) + 1):
        taken = remote.ask(AGENTS)
    assert (remote.tries, remote.quirks.needed, taken["user"]) == (1, causes, "u")


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ({"prompt_cache_key": "k" * 99}, {"prompt_cache_key": "k"}),
        ({"user": 7}, {"user": "u"}),
        ({"service_tier": "flex"}, {"service_tier": "priority"}),
        ({"metadata": {"a": "b"}}, {"metadata": {"a": "b"}, "store": True}),
        ({"messages": [HI | {"reasoning_content": "Hm."}]}, AGENTS),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_one_clients_bad_hint_costs_another_client_nothing(bad, good, named):
    said = f"Invalid: {bad}".replace("role", "") if named else "No."
    remote = Remote(lambda body: body == {"messages": [HI], **bad} and said)
    assert isinstance(remote.ask({"messages": [HI], **bad}), dict)
    assert remote.ask({"messages": [HI], **good}) == {"messages": [HI], **good}


def test_a_refusal_by_chance_does_not_outweigh_what_the_remote_has_taken():
    answers = iter([None, "No.", None, None])
    remote = Remote(lambda _: next(answers))
    assert [remote.ask(AGENTS) == AGENTS for _ in range(3)] == [True, False, True]


@pytest.mark.parametrize(
    ("said", "most_tries"),
    [
        ({"message": "No."}, 1 + MOST_RETRIES),
        ({"message": "Unsupported: stream_options, max_completion_tokens"}, 1 + MOST_RETRIES),
        ({"message": "Too warm.", "param": "temperature"}, 1),
        ({"message": "No.", "code": "content_filter"}, 1),
        ({"message": "prompt is too long: 9000 tokens > 8192 maximum"}, 1),
    ],
)
def test_the_clients_own_fault_reaches_it_and_teaches_nothing(said, most_tries):
    remote = Remote(lambda body: body.get("temperature") == 0.5 and said)
    assert remote.ask(AGENTS).message == said["message"]
    assert remote.tries <= most_tries
    assert remote.quirks == ProviderQuirks()


def test_the_error_is_never_one_that_a_guess_caused():
    remote = Remote(lambda body: "Unknown field." if "max_completion_tokens" in body else "Mine.")
    assert remote.ask({"messages": [HI], **OLDER}).message == "Mine."


def test_the_error_is_not_about_a_hint_that_was_then_left_out():
    remote = Remote(lambda body: "No prompt_cache_key." if "prompt_cache_key" in body else "Mine.")
    assert remote.ask(AGENTS).message == "Mine."


def test_no_guess_lets_a_remote_store_what_it_was_told_not_to():
    remote = Remote(refusing("reasoning_content", "No."))
    remote.quirks = ProviderQuirks.of(HERE, "deployed", azure=True)
    assert remote.ask(AGENTS | {"store": False})["store"] is False


def test_once_a_remote_is_known_a_bad_request_costs_one_more_try():
    remote = Remote(lambda body: "top_k" in body and "No.")
    remote.ask(AGENTS)
    assert (remote.ask(AGENTS | {"top_k": 3}).status, remote.tries) == (400, 2)


@pytest.mark.parametrize(
    "said",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens is too large: 32000. This model supports at most 8192 completion tokens.",
        "max_tokens: 32000 > 8192, which is the maximum allowed for claude-3-5-sonnet-20241022",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` "
        "is less than the `context_window` for this model",
        "maxOutputTokens of 32000 but the range is from 1 (inclusive) to 8193 (exclusive)",
        "max_tokens (32000) exceeds model's maximum output tokens (8192) for model v4:0731",
        "This model allows 8,192 output tokens.",
        "max_tokens参数非法：限制数值范围[1,8192]",
    ],
)
def test_a_limit_is_cut_to_the_cap_that_a_refusal_gives(said):
    remote = Remote(lambda body: body["max_tokens"] > 8192 and said)
    assert (remote.ask(AGENTS), remote.tries) == (AGENTS | {"max_tokens": 8192}, 2)
    assert remote.ask(AGENTS | OLDER) == AGENTS | OLDER


@pytest.mark.parametrize("kind", ["stream", "tools", "n", "anything_else"])
def test_one_requests_cap_never_shortens_anothers_reply(kind):
    said = "Such requests may ask for at most 1024 tokens"
    remote = Remote(lambda body: kind in body and body["max_tokens"] > 1024 and said)
    plain = {"messages": [HI], "max_tokens": 32000}
    assert [remote.ask(plain | {kind: 2})["max_tokens"] for _ in range(3)] == [1024] * 3
    assert remote.ask(plain) == plain


@pytest.mark.parametrize(
    ("said", "limit"),
    [
        (
            "You passed 700 input tokens and requested 32000 output tokens. However, the model's "
            "context length is only 8192 tokens, resulting in a maximum input length of 0 tokens.",
            None,
        ),
        ("No room for 32000 tokens after 5000 prompt tokens: 3192 are left.", 3192),
        ("No room for 32000 tokens after the prompt (5,000 tokens): 3192 are left.", 3192),
    ],
)
def test_the_prompts_count_is_not_taken_for_a_cap(said, limit):
    remote = Remote(lambda body: body.get("max_tokens") == 32000 and said)
    assert remote.ask(AGENTS).get("max_tokens") == limit


PASSING = [
    {"messages": [HI], "max_tokens": 50, "temperature": 1},
    {"messages": [HI], "stream_options": {"include_usage": True}},
    {"messages": [HI, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, HI]},
]


@pytest.mark.parametrize("body", PASSING)
def test_a_passing_refusal_teaches_nothing_though_several_requests_met_it(body):
    quirks = ProviderQuirks.of(HERE, "m")
    together = [Negotiation(quirks, urls.CHAT, body) for _ in range(3)]
    for negotiation in together:
        assert negotiation.retry_after(read_error(400, b"Model is unloaded.", Secrets()))
        quirks = negotiation.learnt(quirks)
    assert quirks.spell(urls.CHAT, body) == body


@pytest.mark.parametrize("said", ["No.", "The reasoning_content must be passed back."])
@pytest.mark.parametrize("beside", [{}, {"prompt_cache_key": "k"}])
def test_a_change_that_is_itself_refused_is_unlearnt(said, beside):
    body, no_key = PASSING[2], refusing("prompt_cache_key", "No prompt_cache_key.")
    thought = refusing("reasoning_content", "No reasoning_content.")
    remote = Remote(lambda sent: no_key(sent) or thought(sent))
    assert remote.ask(body | beside) != body
    remote.rule = lambda sent: no_key(sent) or (not thought(sent) and said)
    assert remote.ask(body | beside) == body
    assert (remote.ask(body | beside), remote.tries) == (body, 1)


def test_a_try_without_what_was_learnt_neither_unlearns_it_nor_gives_the_error():
    remote = Remote(lambda b: "No prompt_cache_key." if "prompt_cache_key" in b else b.get("top_k"))
    remote.ask(AGENTS)
    assert remote.ask(AGENTS | {"top_k": "Mine."}).message == "Mine."
    assert remote.quirks.needed == {"prompt_cache_key"}


@pytest.mark.parametrize(("said", "kept"), [("No.", True), ("Use max_completion_tokens.", False)])
def test_neutral_values_are_left_out_only_if_a_refusal_names_the_newer_limit(said, kept):
    remote = Remote(lambda body: "max_tokens" in body and said)
    assert ["temperature" in remote.ask(PASSING[0]) for _ in range(3)] == [kept] * 3
    assert remote.tries == 1


def test_a_cap_that_is_not_told_is_found_and_later_tried_first():
    remote = Remote(lambda body: ("max_tokens" not in body or body["max_tokens"] > 8192) and "No.")
    remote.ask(AGENTS)
    assert (remote.ask(AGENTS), remote.tries) == (AGENTS | {"max_tokens": 8192}, 2)


@pytest.mark.parametrize(
    ("said", "limit"),
    [
        ("max_tokens must be at most 1234", 1234),
        (
            "This model's maximum context length is 32768 tokens. However, you requested 42000 "
            "tokens (10000 in the messages, 32000 in the completion).",
            None,
        ),
    ],
)
def test_the_room_that_one_prompt_leaves_is_used_and_not_taken_for_a_cap(said, limit):
    remote = Remote(lambda body: body.get("max_tokens", 0) > 1234 and said)
    assert remote.ask(AGENTS).get("max_tokens") == limit
    assert remote.quirks.spell(urls.CHAT, AGENTS) == AGENTS


def test_a_server_that_ignores_the_newer_limit_keeps_getting_the_older():
    remote = Remote(lambda body: body.get("max_tokens", 0) > 8192 and "Invalid max_tokens")
    remote.ask(AGENTS)
    assert remote.ask({"messages": [HI], **OLDER}) == {"messages": [HI], **OLDER}


@pytest.mark.parametrize("said", ["With tools, set reasoning_effort to 'none'.", "No."])
def test_an_effort_gives_way_to_tools_only_if_it_is_a_preference(said):
    remote = Remote(lambda b: "tools" in b and b.get("reasoning_effort") != "none" and said, "o9")
    plain, high = {"messages": [HI]}, {"messages": [HI], "reasoning_effort": "high"}
    tools = {"tools": TOOLS}
    assert remote.ask(plain | tools)["reasoning_effort"] == "none"
    assert remote.ask(high | tools, ["reasoning_effort"])["reasoning_effort"] == "none"
    assert remote.ask(high | tools).message == said
    assert (remote.ask(plain), remote.ask(high, ["reasoning_effort"])) == (plain, high)


def test_what_was_learnt_can_be_stored_and_told():
    remote = Remote(refusing("prompt_cache_key", "No."), "gpt-6")
    remote.ask(AGENTS)
    remote.ask(AGENTS)
    stored = msgspec.json.decode(msgspec.json.encode(remote.quirks), type=ProviderQuirks)
    assert stored.spell(urls.CHAT, AGENTS) == remote.ask(AGENTS)
    assert stored.describe(urls.CHAT, AGENTS) == [
        "prompt_cache_key is left out",
        "max_tokens is sent as max_completion_tokens",
    ]


KEYS = st.sampled_from(
    [*AGENTS, *CALL, *AGENTS["messages"][2], "metadata", "store", "reasoning_effort", "strict"]
)
LEAVES = (
    st.none() | st.booleans() | st.integers(0, 10**5) | st.sampled_from(["assistant", "system"])
)
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=4)
)


@settings(max_examples=60)
@given(st.dictionaries(KEYS, VALUES, max_size=6))
def test_a_body_of_any_shape_ends_its_search_and_is_left_as_it_was(body):
    before, remote = copy.deepcopy(body), Remote(lambda _: "No.")
    assert remote.ask(body, ["reasoning_effort"]).message == "No."
    assert (body, remote.tries <= 1 + MOST_RETRIES) == (before, True)


def test_extra_fields_cannot_set_ours():
    extra = {"model": "other", "stream": True, "n": 9, "user": "u"}
    request = Generation((RawText("p"),), streamed=False, extra=extra)
    assert generation_body(request, "m")[1] == {"model": "m", "prompt": "p", "user": "u"}
