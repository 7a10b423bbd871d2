"""The providers' SDKs, validating strictly, in whole tool loops with the real model."""

import asyncio
from itertools import islice, pairwise
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest

from tests.support.conversations import APIS, TURNS
from tests.support.server import Server
from tests.support.smol import SMOL
from tests.support.tiny_gguf import write_tiny_gguf

QUESTION = "When is high tide in Brest?"
GREEDY = {"temperature": 0}


class Tide(pydantic.BaseModel):
    port: Literal["Brest", "Cork"]


class Town(pydantic.BaseModel):
    coast: Literal["north", "west"]


SCHEMA = Tide.model_json_schema()


@pytest.fixture(scope="module")
def served(smol):
    with Server(SMOL, "--cache-tokens", 2048, TOKENRIG_API_KEY="none") as running:
        yield running


@pytest.fixture
def responses(served):
    return served.client(strict=True).responses


@pytest.fixture
def messages(served):
    return served.anthropic().messages


def test_a_loop_through_responses(responses):
    tools, items = [openai.pydantic_function_tool(Tide)], [{"role": "user", "content": QUESTION}]
    options = {"model": SMOL, "tools": tools, "parallel_tool_calls": False, **GREEDY}
    with responses.stream(input=items, tool_choice="required", **options) as stream:
        deltas = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Tide)
    assert len(deltas) > 2
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "06:12"}]
    answer = responses.parse(input=items, tool_choice="none", text_format=Town, **options)
    assert isinstance(answer.output_parsed, Town)


def test_a_custom_tool_is_held_to_its_regex_and_text_has_its_logprobs(responses):
    format = {"type": "grammar", "syntax": "regex", "definition": '[0-9]{2}"[a-c]{3}'}
    tool = {"type": "custom", "name": "code"}
    options = {"model": SMOL, "input": QUESTION, "parallel_tool_calls": False, **GREEDY}
    asked = {"tools": [tool | {"format": format}], "tool_choice": tool, "stream": True}
    seen = list(responses.create(**options, **asked))
    (call,) = seen[-1].response.output
    assert (call.type, len(call.input), call.input[2]) == ("custom_tool_call", 6, '"')
    assert "".join(e.delta for e in seen if e.type.endswith("input.delta")) == call.input
    (part,) = responses.create(**options, top_logprobs=2, max_output_tokens=3).output[0].content
    assert [len(entry.top_logprobs) for entry in part.logprobs] == [2, 2, 2]
    assert "".join(entry.token for entry in part.logprobs) == part.text


def test_a_loop_through_messages(served, messages):
    turns = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "tide", "input_schema": SCHEMA}, {"type": "web_search_1", "name": "search"}]
    options = {"model": SMOL, "tools": tools, "thinking": {"type": "adaptive"}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    counted = messages.count_tokens(messages=turns, tool_choice=choice, **options).input_tokens
    options |= {"max_tokens": 60, "extra_body": GREEDY}
    with messages.stream(messages=turns, tool_choice=choice, **options) as stream:
        said = stream.get_final_message()
    (call,) = said.content
    assert (said.stop_reason, call.name, list(call.input)) == ("tool_use", "tide", ["port"])
    assert said.usage.input_tokens + said.usage.cache_read_input_tokens == counted
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "06:12"}
    turns += [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
    last = messages.parse(
        messages=turns, tool_choice={"type": "none"}, output_format=Town, **options
    )
    assert (type(last.parsed_output), last.stop_reason) == (Town, "end_turn")
    assert served.log.count("without the reasoning effort") == 1
    assert served.log.count("without the hosted tool web_search") == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_completes_a_loop(served, streamed):
    agents.set_tracing_disabled(True)
    ports = []

    # This model would call it for ever.
    @agents.function_tool(is_enabled=lambda *_: not ports)
    def tide(port: Literal["Brest", "Cork"]) -> str:
        """The time of high tide."""
        ports.append(port)
        return "06:12"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                "harbour",
                tools=[tide],
                model=agents.OpenAIResponsesModel(SMOL, client),
                model_settings=agents.ModelSettings(
                    tool_choice="tide", parallel_tool_calls=False, max_tokens=60, **GREEDY
                ),
                output_type=Town,
            )
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert isinstance(asyncio.run(run()).final_output, Town)
    assert ports


@pytest.mark.parametrize("more", [{}, {"tools": [{"name": "tide", "input_schema": SCHEMA}]}])
def test_a_stream_of_messages_begins_with_the_prompts_count(messages, more):
    asked = {"model": SMOL, "messages": [{"role": "user", "content": QUESTION}], **more}
    asked |= {"tool_choice": {"type": "any"}} if more else {}
    start, *_ = messages.create(**asked, max_tokens=1, stream=True)
    assert start.message.usage.input_tokens == messages.count_tokens(**asked).input_tokens


def test_errors_have_each_apis_shape_and_names(served, responses, messages):
    turns = [{"role": "user", "content": "word " * 9000}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        messages.create(model=SMOL, messages=turns, max_tokens=1, stream=True)
    body = anthropic.types.ErrorResponse.model_validate(raised.value.body)
    assert (body.error.type, body.request_id) == ("invalid_request_error", raised.value.request_id)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.count_tokens(model="claude", messages=turns)
    stranger = served.ask("/v1/messages", {"messages": turns}).json()
    assert (stranger["type"], stranger["error"]["type"]) == ("error", "authentication_error")
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    with pytest.raises(openai.BadRequestError, match="'input' is not supported") as raised:
        responses.create(input=[{"role": "user", "content": [picture]}])
    assert raised.value.param == "input"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    with Server(write_tiny_gguf(path, "plain", settings={"context_length": 8192})) as running:
        yield running, str(path)


@pytest.mark.parametrize("api", APIS)
def test_each_later_turn_computes_only_its_new_tokens(tiny, api):
    server, model = tiny
    turns = list(islice(APIS[api](server.url, model, f"{api} {'ab ' * 4000}"), TURNS))
    assert turns[0].read > 4000 > turns[0].cached
    for last, turn in pairwise(turns):
        assert last.read <= turn.cached < turn.read
