import struct

import pytest

from tests.support.managed import answer, asking, rest, until
from tests.support.tiny_gguf import BERT_TOKENS, write_tiny_encoder, write_tiny_gguf
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import Finish, Logprobs, Text
from tokenrig.core.requests import (
    Conversation,
    Embedding,
    Message,
    NamedTool,
    RawText,
    Sampling,
    TokenIds,
    Tool,
)

BOTH = pytest.mark.parametrize("program", ["vllm", "llama-server"])
CHAT = Conversation((Message("user", "hi"),))
TOOLS = (Tool("a"), Tool("b"))


def text(events, choice=0):
    return "".join(e.text for e in events if isinstance(e, Text) and e.choice == choice)


def counts(events):
    return events[-1].input_tokens, events[-1].output_tokens


@BOTH
async def test_the_end_token_is_not_counted_and_has_no_logprobs(stand_in, program):
    async with stand_in.running(program) as engine:
        ended = await answer(engine, top_logprobs=2)
        cut = await answer(engine, CHAT, top_logprobs=0, sampling={"max_tokens": 2})
    entries = [event for event in ended if isinstance(event, Logprobs)]
    assert [entry.chosen.token for entry in entries] == ["one", " two", " three"]
    assert [token.logprob for token in entries[0].top] == [-1, -9999]
    assert (text(ended), ended[-2], counts(ended)) == ("one two three", Finish(0, "stop"), (2, 3))
    assert [event.top for event in cut if isinstance(event, Logprobs)] == [(), ()]
    assert (cut[-2], counts(cut)) == (Finish(0, "length"), (2, 2))


async def test_more_choices_than_slots_each_get_a_seed_and_prompts_count_once(stand_in):
    async with stand_in.running("llama-server", slots=2) as engine:
        events = await answer(engine, "a", "bb", n=3, seed=2**40)
    assert [text(events, choice) for choice in range(6)] == ["one two three"] * 6
    assert sorted(e.choice for e in events if isinstance(e, Finish)) == list(range(6))
    assert counts(events) == (3, 18)
    first, second = ({b["seed"] for b in stand_in.bodies if len(b["prompt"]) == n} for n in (1, 2))
    assert (len(first), first) == (3, second)
    assert max(first) < 2**31


async def test_llama_server_stops_at_a_string_that_is_named_and_counted(stand_in):
    async with stand_in.running("llama-server") as engine:
        stopped = await answer(engine, stop=("never", "e tw"))
        unfinished = await answer(engine, stop=("three more",))
    assert (text(stopped), stopped[-2]) == ("on", Finish(0, "stop", "e tw"))
    assert (*counts(stopped), stopped[-1].cached_tokens) == (2, 2, 1)
    assert (text(unfinished), unfinished[-2]) == ("one two three", Finish(0, "stop"))


@BOTH
async def test_the_context_cuts_replies_and_refuses_prompts(stand_in, program):
    async with stand_in.running(program, context=16) as engine:
        await answer(engine, CHAT)
        assert text(await answer(engine, "a" * 15, sampling={"max_tokens": 99})) == "one"
        for prompt in ("a" * 16, "a" * 10**4, TokenIds((1,) * 16)):
            with pytest.raises(InvalidInput) as raised:
                await answer(engine, prompt)
            assert raised.value.code == "context_length_exceeded"
        assert await engine.tokenize(CHAT, add_start=True) == [104, 105]
        assert await engine.detokenize((104, 105)) == "hi"
    assert [body["max_tokens"] for body in stand_in.bodies] == [14, 1]


async def test_options_are_spelt_for_llama_server_and_unknown_ones_stay_here(stand_in):
    async with stand_in.running("llama-server", context=99, prefix_cache=False) as engine:
        asked = answer(
            engine,
            Conversation((Message("developer", "hi"),)),
            sampling={"repetition_penalty": 1.5, "top_k": -1},
            tools=TOOLS,
            tool_choice=NamedTool("b"),
            reasoning_effort="none",
            extra={"lora": [], "id_slot": 0},
            trace={"traceparent": "00-ab"},
            streamed=False,
        )
        # The stand-in makes no call, as llama-server doesn't for some templates.
        with pytest.raises(TokenrigError, match=r"A call was required.*tool_format"):
            await asked
    (request,) = stand_in.read("requests")
    assert request["traceparent"] == "00-ab"
    assert request["body"] == {
        "model": "model",
        "messages": [{"role": "system", "content": "hi"}],
        "tools": [{"type": "function", "function": {"name": "b"}}],
        "tool_choice": "required",
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": False},
        "repeat_penalty": 1.5,
        "repeat_last_n": 99,
        "top_k": 0,
        "cache_prompt": False,
        "max_tokens": 97,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_llama_servers_frequency_penalty_spares_the_prompt(stand_in):
    async with stand_in.running("llama-server", context=99) as engine:
        for other in ({}, {"repetition_penalty": 2}, {"presence_penalty": 1}):
            sampling = {"frequency_penalty": 0.5, "max_tokens": 80} | other
            await answer(engine, "aab", sampling=sampling, logit_bias={98: 3, 99: 1})
    assert [(body["logit_bias"], body.get("repeat_last_n")) for body in stand_in.bodies] == [
        ({"97": 1, "98": 3.5, "99": 1}, 83),
        ({"97": 2, "98": 4, "99": 1}, 83),
        ({"98": 3, "99": 1}, None),
    ]


async def test_what_the_program_would_ignore_is_refused_by_name(stand_in):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    async with stand_in.running("llama-server") as engine:
        for param, prompt, options in (
            ("logit_bias", CHAT, {"logit_bias": {256: 1}}),
            ("prompt", TokenIds((256,)), {}),
            ("prompt", "", {}),
            ("logprobs", CHAT, {"tools": TOOLS, "top_logprobs": 1}),
            ("messages[0].content[0]", Conversation((Message("user", "", parts=(image,)),)), {}),
        ):
            with pytest.raises(InvalidInput) as raised:
                await engine.generate(asking(prompt, **options))
            assert raised.value.param == param
    assert stand_in.bodies == []


async def test_a_part_reaches_the_program_with_nothing_but_its_content(stand_in):
    words, image = {"type": "text", "text": "a"}, {"type": "image_url", "image_url": "data:,"}
    parts = (words | {"uuid": "1", "image_url": "elsewhere"}, image | {"uuid": "2"})
    async with stand_in.running(context=999) as engine:
        await answer(engine, Conversation((Message("user", "a", parts=parts),)))
    assert stand_in.bodies[0]["messages"][0]["content"] == [words, image]


async def test_the_programs_refusal_comes_before_the_stream(stand_in):
    async with stand_in.running() as engine:
        with pytest.raises(InvalidInput, match="no such grammar"):
            await engine.generate(asking(CHAT, response_format={"type": "json_object"}, n=3))
        await until(lambda: engine.activity[:3] == (0, 0, 0))


async def test_llama_server_is_never_given_a_format_with_no_schema(stand_in):
    async with stand_in.running("llama-server") as engine:
        for wanted in (
            {"type": "json_object"},
            {"type": "json_schema", "json_schema": {"schema": {}}},
            {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}},
            {"type": "unknown"},
        ):
            with pytest.raises(InvalidInput):
                await answer(engine, CHAT, response_format=wanted)
    kinds = [body["response_format"]["schema"]["type"] for body in stand_in.bodies]
    assert kinds == ["object", "object", "array"]


async def test_closing_a_stream_frees_its_slot_or_its_place_in_the_queue(stand_in):
    async with stand_in.running(slots=1) as engine:
        running, left, last = [await engine.generate(asking(p)) for p in ("wait", "left", "last")]
        await until(lambda: engine.activity[:2] == (1, 2))
        left.close()
        running.close()
        assert text(await rest(last)) == "one two three"
        await until(lambda: stand_in.read("left"))
        assert engine.activity[:3] == (0, 0, 0)
    assert [bytes(body["prompt"]) for body in stand_in.bodies] == [b"wait", b"last"]


async def test_requests_wait_in_order_for_llama_servers_cache(stand_in):
    async with stand_in.running("llama-server", cache_tokens=100) as engine:
        streams = [
            await engine.generate(asking("wait", sampling={"max_tokens": most}))
            for most in (56, 56, 4)
        ]
        await until(lambda: engine.activity[:3] == (1, 2, 60))
        stand_in.set("go")
        assert [text(await rest(stream)) for stream in streams] == ["one two three"] * 3


async def test_embeddings_keep_their_order_and_are_shortened_here(stand_in):
    def vectors(given):
        return [round(x, 3) for row in given.rows for (x,) in struct.iter_unpack("<f", row)]

    inputs = (RawText("a"), RawText("bb"), TokenIds((1, 2, 3)))
    async with stand_in.running("llama-server", task="embed", slots=2, context=16) as engine:
        whole, short = [await engine.embed(Embedding(inputs, size)) for size in (None, 2)]
        assert (vectors(whole), whole.input_tokens) == ([0.6, 0, 0.8, 0, 1, 0, 0.6, 0, 0.8], 6)
        assert vectors(short) == [1, 0, 0, 1, 1, 0]
        with pytest.raises(InvalidInput, match="at most 3"):
            await engine.embed(Embedding(inputs, 4))
        with pytest.raises(InvalidInput, match="maximum context length is 16"):
            await engine.embed(Embedding((RawText("a" * 17),)))


async def test_the_sampling_that_a_models_files_advise_is_known(stand_in):
    (stand_in.folder / "model/generation_config.json").write_text('{"top_k": 3}')
    write_tiny_gguf(stand_in.gguf, "plain", sampling={"top_k": 3})
    for program in ("vllm", "llama-server"):
        async with stand_in.running(program) as engine:
            assert engine.info.advised_sampling == Sampling(top_k=3)


async def test_llama_server_is_sent_the_tokens_of_a_wordpiece_model(stand_in):
    write_tiny_encoder(stand_in.gguf)
    async with stand_in.running("llama-server") as engine:
        await engine.embed(Embedding((RawText("Ab"),)))
    pieces = ("[CLS]", "▁a", "b", "[SEP]")
    assert stand_in.read("embeddings")[0]["input"] == [
        [BERT_TOKENS.index(piece) for piece in pieces]
    ]


async def test_llama_servers_cache_is_fitted_to_the_gpus_memory(stand_in, monkeypatch):
    monkeypatch.setattr("tokenrig.engines.managed.engine.has_gpu", lambda _: True)
    stand_in.give("devices", "  CUDA0: A card (8000 MiB, 2 MiB free)")
    async with stand_in.running("llama-server") as engine:
        assert engine.info.on_gpu
        # Half of what the weights leave, at 256 bytes a token, in steps of 256 tokens.
        assert engine.info.cache_tokens == (2 * 2**20 - engine.info.weight_bytes) // 2**17 * 256
