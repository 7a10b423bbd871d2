"""Calls, formats and reasoning from the real model, on each engine that our scheduler runs."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.server import Server
from tests.support.smol import SMOL

THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "When is high tide in Brest?"}]


class Tide(pydantic.BaseModel):
    port: str = pydantic.Field(max_length=12)
    days: int = pydantic.Field(ge=1, le=9)


class Town(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    coast: Literal["north", "west"]


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


SCHEMAS = {
    "tide": Tide.model_json_schema(),
    "flag": {"properties": {"up": {"type": "boolean"}}, "required": ["up"]},
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
TIDE = openai.pydantic_function_tool(Tide, name="tide")


@pytest.fixture(scope="module")
def others(smol, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    small = f'source = "{SMOL}"\ncontext = 1024\ncache_tokens = 4096\n'
    config = (
        f'[models.transformers]\n{small}engine = "transformers"\nslots = 50\n'
        f'[models.llamacpp]\n{small}engine = "llamacpp"\n'
        f'[models.thinker]\n{small}chat_template = "{template}"\n'
    )
    with Server(config=config) as running:
        yield running


@pytest.fixture
def chat(server):
    def create(**options):
        options = {"model": SMOL, "messages": QUESTION, "max_tokens": 60, "seed": 0} | options
        return server.client().chat.completions.create(**options)

    return create


@pytest.mark.parametrize("engine", ["native", "llamacpp", "transformers"])
def test_required_calls_are_valid_against_their_schemas(engine, request):
    server = request.getfixturevalue("server" if engine == "native" else "others")
    client = server.client()

    def ask(seed):
        return client.chat.completions.create(
            model=SMOL if engine == "native" else engine,
            messages=QUESTION,
            tools=TOOLS,
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=60,
            seed=seed,
            top_p=0.9 if seed % 2 else 1,
        ).choices[0]

    with ThreadPoolExecutor(50) as pool:
        whole = [one for one in pool.map(ask, range(50)) if one.finish_reason != "length"]
    assert len(whole) >= 40
    for choice in whole:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    server.wait_for_log("tool format hermes, taught in the prompt")


def test_a_loop_through_the_streaming_helper_and_parse(server):
    completions, options = server.client().chat.completions, {"model": SMOL, "temperature": 0}
    named = {"type": "function", "function": {"name": "tide"}}
    with completions.stream(
        messages=QUESTION, tools=[TIDE], tool_choice=named, **options
    ) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)
    assert len(deltas) > 3
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "06:12"}]
    answer = completions.parse(
        messages=messages, tools=[TIDE], tool_choice="none", response_format=Town, **options
    )
    assert answer.choices[0].finish_reason == "stop"
    assert isinstance(answer.choices[0].message.parsed, Town)


def test_a_loop_through_langchain(server, monkeypatch):
    for prefix in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{prefix}_TRACING", "false")
        monkeypatch.setenv(f"{prefix}_TRACING_V2", "false")
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=SMOL, base_url=f"{server.url}/v1", api_key="none", temperature=0, max_retries=0
    )
    asked = model.bind_tools([Tide], tool_choice="Tide").invoke(QUESTION)
    (call,) = asked.tool_calls
    Tide.model_validate(call["args"])
    messages = [*QUESTION, asked, {"role": "tool", "tool_call_id": call["id"], "content": "06:12"}]
    answer = model.bind_tools([Tide], tool_choice="none").invoke(messages, max_tokens=8)
    assert answer.content
    assert not answer.tool_calls
    assert isinstance(model.with_structured_output(Town).invoke(QUESTION), Town)


def test_each_choice_has_its_own_call_and_the_models_own_logprobs(chat):
    options = {"tools": TOOLS, "parallel_tool_calls": False, "logprobs": True, "top_logprobs": 1}
    reply = chat(n=2, tool_choice="required", **options)
    first, second = (choice.message.tool_calls[0] for choice in reply.choices)
    assert first.id != second.id
    entries = [choice.logprobs.content for choice in reply.choices]
    assert sum(map(len, entries)) == reply.usage.completion_tokens
    assert first.function.arguments in "".join(entry.token for entry in entries[0])
    # The model would rather have written something that the grammar forbids.
    opening = entries[0][0]
    assert opening.top_logprobs[0].token[0] not in "< \n"
    assert opening.logprob < opening.top_logprobs[0].logprob


def test_a_call_that_is_cut_off_ends_with_length(chat):
    choice = chat(tools=TOOLS, tool_choice="required", max_tokens=20, temperature=0).choices[0]
    assert choice.finish_reason == "length"


def test_a_strict_schema_beyond_a_grammar_is_refused_before_the_stream(chat):
    function = {"name": "f", "parameters": {"not": {"required": ["a"]}}, "strict": True}
    with pytest.raises(openai.BadRequestError, match="'not' at #") as refusal:
        chat(tools=[{"type": "function", "function": function}], stream=True)
    assert refusal.value.param == "tools[0].function.parameters"


def test_reasoning_that_the_prompt_opened_is_counted_and_kept_apart(others):
    def ask(**options):
        create = others.client().chat.completions.create
        return create(model="thinker", messages=QUESTION, max_tokens=6, temperature=0, **options)

    for reply in (ask(), ask(response_format={"type": "json_object"})):
        (choice,) = reply.choices
        assert choice.message.reasoning_content
        assert not choice.message.content
        assert choice.finish_reason == "length"
        assert reply.usage.completion_tokens_details.reasoning_tokens == 6
