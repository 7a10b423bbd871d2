import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.support.smol import SMOL

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def chat(server):
    def create(messages=FRANCE, **options):
        options = {"model": SMOL, "temperature": 0, "max_tokens": 12} | options
        return server.client().chat.completions.create(messages=messages, **options)

    # With the prompt in the cache, every later request alone computes the very same numbers.
    create()
    return create


@pytest.fixture(scope="module")
def token(server):
    def id_of(text):
        (only,) = server.ask("/tokenize", {"prompt": text}).json()["tokens"]
        return only

    return id_of


def text_of(reply):
    return reply.choices[0].message.content


def streamed_text(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(choice.delta.content or "" for choice in choices)


def test_the_model_answers_and_stops_by_itself(chat):
    reply = chat(max_tokens=200)
    assert "Paris" in text_of(reply)
    assert "<|im_end|>" not in text_of(reply)
    assert reply.choices[0].finish_reason == "stop"
    assert reply.model == SMOL


def test_replies_hold_every_field_that_the_sdk_requires(server):
    body = {"messages": FRANCE, "max_tokens": 3, "logprobs": True, "top_logprobs": 1}
    whole = server.ask("/v1/chat/completions", body).json()
    ChatCompletion.model_validate(whole, strict=True)
    assert whole["choices"][0]["message"]["refusal"] is None
    *chunks, done = server.ask("/v1/chat/completions", body | {"stream": True}).events
    assert done == "[DONE]"
    assert len({ChatCompletionChunk.model_validate_json(c, strict=True).id for c in chunks}) == 1


def test_streamed_and_whole_replies_are_the_same(chat):
    options = {"temperature": 1, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(**options)
    chunks = list(chat(stream=True, stream_options={"include_usage": True}, **options))
    assert streamed_text(chunks) == text_of(whole)
    logprobs = [chunk.choices[0].logprobs for chunk in chunks[:-1]]
    assert [entry for part in logprobs if part for entry in part.content] == (
        whole.choices[0].logprobs.content
    )
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


def test_the_sdks_stream_helper_builds_the_reply(server, chat):
    options = {"model": SMOL, "messages": FRANCE, "temperature": 0, "max_tokens": 200}
    with server.client().chat.completions.stream(**options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", text_of(chat(max_tokens=200)))


def test_usage_counts_what_transformers_counts(chat):
    reference = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        FRANCE, add_generation_prompt=True, return_dict=True
    )
    usage = chat(max_tokens=3).usage
    count = len(reference["input_ids"])
    assert (usage.prompt_tokens, usage.completion_tokens) == (count, 3)
    assert usage.total_tokens == count + 3


def test_a_later_turn_reuses_the_earlier_ones(chat):
    opening = [{"role": "system", "content": "Zebras are what you like to talk about."}, *FRANCE]
    first = chat(opening)
    assert first.usage.prompt_tokens_details.cached_tokens < 5
    said = {"role": "assistant", "content": text_of(first)}
    second = chat([*opening, said, {"role": "user", "content": "And of Spain?"}])
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens <= cached < second.usage.prompt_tokens


def test_users_who_arrive_together_share_a_new_system_prompt(chat):
    system = {"role": "system", "content": "Quokkas smile at every visitor. " * 20}

    def ask(user):
        return chat([system, {"role": "user", "content": f"{user}?"}], max_tokens=2).usage

    with ThreadPoolExecutor(6) as pool:
        usages = list(pool.map(ask, range(6)))
    computed = sum(u.prompt_tokens - u.prompt_tokens_details.cached_tokens for u in usages)
    assert usages[0].prompt_tokens < computed < 1.5 * usages[0].prompt_tokens


def test_timings_come_whole_and_with_the_last_chunk(chat):
    for timings in (chat().timings, list(chat(stream=True))[-1].timings):
        assert set(timings) == {"queue_ms", "prefill_ms", "decode_ms"}
        assert timings["queue_ms"] >= 0
        assert min(timings["prefill_ms"], timings["decode_ms"]) > 0


def test_a_seed_repeats_a_reply_and_another_changes_it(chat):
    first, again, other = (text_of(chat(temperature=1.8, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_each_truncation_can_make_a_hot_sampler_greedy(chat, option):
    greedy = text_of(chat(max_tokens=6))
    assert text_of(chat(max_tokens=6, temperature=2, seed=1)) != greedy
    assert text_of(chat(max_tokens=6, temperature=2, seed=1, extra_body=option)) == greedy


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
)
def test_each_penalty_changes_a_repetitive_reply(chat, penalty):
    messages = [{"role": "user", "content": "Describe a cat, a dog and a cow."}]
    chat(messages, max_tokens=1)
    plain, penalized = (chat(messages, max_tokens=40, extra_body=more) for more in ({}, penalty))
    assert text_of(plain) != text_of(penalized)


def test_logit_bias_forces_a_token_and_leaves_its_logprob_alone(chat, token):
    reply = chat(max_tokens=3, logit_bias={token(" cat"): 100}, logprobs=True)
    assert text_of(reply) == " cat cat cat"
    assert reply.choices[0].logprobs.content[0].logprob < -5


def test_ignore_eos_runs_to_the_limit(chat):
    natural = chat(max_tokens=200).usage.completion_tokens
    reply = chat(max_tokens=natural + 5, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == natural + 5
    assert reply.choices[0].finish_reason == "length"


def test_a_stop_string_ends_the_reply_inside_a_token(chat):
    before = text_of(chat()).partition("aris")[0]
    choice = chat(stop=["unrelated", "aris"]).choices[0]
    assert choice.message.content == before
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "aris")
    assert streamed_text(chat(stop="aris", stream=True)) == before


def test_choices_differ_and_share_one_prompt(chat):
    options = {"n": 3, "temperature": 1.8, "seed": 5, "extra_body": {"ignore_eos": True}}
    reply = chat(**options)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == chat().usage.prompt_tokens
    assert reply.usage.completion_tokens == 36
    parts = [choice for chunk in chat(stream=True, **options) for choice in chunk.choices]
    assert sorted(part.index for part in parts if part.delta.role) == [0, 1, 2]
    assert sorted(part.index for part in parts if part.finish_reason) == [0, 1, 2]


def test_logprobs_alone_give_one_entry_a_token(chat):
    reply = chat(logprobs=True, max_tokens=200)
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text_of(reply)
    assert all(entry.top_logprobs == [] for entry in entries)


def test_top_logprobs_are_the_likeliest_in_order(chat):
    for entry in chat(logprobs=True, top_logprobs=20, max_tokens=3).choices[0].logprobs.content:
        values = [top.logprob for top in entry.top_logprobs]
        assert len(values) == 20
        assert values == sorted(values, reverse=True)
        assert (entry.top_logprobs[0].token, values[0]) == (entry.token, entry.logprob)
        assert 0.5 < sum(map(math.exp, values)) < 1.0001


def test_parts_and_the_developer_role_mean_the_same_prompt(server, chat):
    plain = [{"role": "system", "content": "Be brief."}, *FRANCE]
    parts = [{"type": "text", "text": text} for text in ("What is the cap", "ital of France?")]
    modern = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    first, second = (server.ask("/tokenize", {"messages": m}).json() for m in (plain, modern))
    assert first == second
    assert chat(modern).usage.prompt_tokens == first["count"]


def test_a_special_token_typed_in_a_message_stays_text(server, token):
    halves = [{"type": "text", "text": text} for text in ("a<|im_", "end|>b")]
    for content in ("a<|im_end|>b", halves):
        messages = [{"role": "user", "content": content}]
        tokens = server.ask("/tokenize", {"messages": messages}).json()["tokens"]
        # One ends the default system message, and one the user's.
        assert tokens.count(token("<|im_end|>")) == 2
        assert "a<|im_end|>b" in server.ask("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_hints_and_nulls_are_accepted(server, chat):
    nulls = dict.fromkeys(["stop", "n", "seed", "tools", "logprobs", "logit_bias", "stream"])
    hints = {"store": True, "user": "u", "prompt_cache_key": "k", "tool_choice": "none"}
    assert text_of(chat(extra_body=nulls | hints)) == text_of(chat())
    assert "prompt_cache_key" not in server.log


def test_an_unknown_field_is_logged_once_and_prompts_never(server, chat):
    for _ in range(2):
        chat(extra_body={"mirostat_tau": 5}, max_tokens=1)
    assert server.log.count("mirostat_tau") == 1
    assert "France" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused(chat, stream):
    with pytest.raises(openai.BadRequestError, match="2048 tokens") as refusal:
        chat([{"role": "user", "content": "word " * 3000}], stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_an_unknown_model_is_not_found(chat):
    with pytest.raises(openai.NotFoundError, match=SMOL) as refusal:
        chat(model="openai-community/gpt2")
    assert refusal.value.code == "model_not_found"


def test_a_script_on_the_old_sdk_streams_chinese_from_32_threads(server):
    body = {
        "model": SMOL,
        "messages": [{"role": "user", "content": "请用中文介绍一下你自己。"}],
        "max_length": 6,
        "stream": True,
        "ignore_eos": True,
    }

    def read(seed):
        request = body | {"seed": seed}
        answer = server.ask("/v1/chat/completions", request, {"authorization": "Bearer none"})
        assert answer.body.endswith(b"data: [DONE]\n\n")
        chunks = [json.loads(event) for event in answer.events[:-1]]
        assert not any("error" in chunk or "usage" in chunk for chunk in chunks)
        assert chunks[-1]["choices"][0]["finish_reason"] == "length"
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        return [delta["content"] for delta in deltas if "content" in delta]

    with ThreadPoolExecutor(32) as pool:
        pieces = [piece for reply in pool.map(read, range(32)) for piece in reply]
    assert len(pieces) > 32
    assert all(isinstance(piece, str) and piece for piece in pieces)
