"""Tool calls. SmolLM2 has no format of its own, and makes no valid call unless it is made to."""

import json

import jsonschema

from tests.conformance.features.row import Missing, feature, refusal
from tests.conformance.subjects import QUESTION_TOKENS

ASKING = "When is high tide in Brest?"
SCHEMAS = {
    "tide": {
        "type": "object",
        "properties": {
            "port": {"enum": ["Brest", "Cork"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["port", "days"],
        "additionalProperties": False,
    },
    "moon": {"type": "object", "properties": {"full": {"type": "boolean"}}, "required": ["full"]},
}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]


def ask(subject, **options):
    return subject.chat(ASKING, **{"tools": TOOLS, "max_tokens": 80} | options)


def valid(function):
    jsonschema.validate(json.loads(function.arguments), SCHEMAS[function.name])
    return function.name


def only_call(choice):
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    return call


@feature
def tools_offered(subject):
    """`tools` under `auto`, for a model with no format"""
    reply = subject.chat(tools=TOOLS, max_tokens=4)
    assert reply.usage.prompt_tokens > QUESTION_TOKENS + 50
    assert reply.choices[0].message.content
    assert not reply.choices[0].message.tool_calls


@feature
def no_call(subject):
    """`tool_choice: "none"`"""
    message = subject.chat(tools=TOOLS, tool_choice="none").choices[0].message
    assert "Paris" in message.content
    assert not message.tool_calls


@feature
def required_call(subject):
    """A required call, valid against its schema"""
    (choice,) = ask(subject, tool_choice="required", max_tokens=60).choices
    assert valid(choice.message.tool_calls[0].function) in SCHEMAS
    assert not choice.message.content


@feature
def named_call(subject):
    """A named call, likewise"""
    assert valid(only_call(ask(subject, tool_choice=named("moon")).choices[0]).function) == "moon"


@feature
def single_calls(subject):
    """`parallel_tool_calls: false`, with `n`"""
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0.7}
    calls = list(map(only_call, ask(subject, n=2, seed=1, **options).choices))
    assert all(valid(call.function) for call in calls)
    assert len({call.id for call in calls}) == 2


@feature
def strict_tool(subject):
    """`strict` tools"""
    schema = {
        "type": "object",
        "$defs": {"code": {"type": "string", "pattern": r"^[A-Z]{2}-\d{2}$"}},
        "properties": {"berth": {"$ref": "#/$defs/code"}},
        "required": ["berth"],
        "additionalProperties": False,
    }
    reply = ask(subject, tools=[tool("moor", schema, strict=True)], tool_choice=named("moor"))
    jsonschema.validate(json.loads(only_call(reply.choices[0]).function.arguments), schema)


@feature
def unenforceable(subject):
    """A 400 for a `strict` schema that can't be enforced; any other is, as far as it can be"""
    ports = {"type": "array", "items": {"enum": ["Brest"]}, "maxItems": 1, "uniqueItems": True}
    schema = {"type": "object", "properties": {"ports": ports}, "required": ["ports"]}
    if "uniqueItems" not in refusal(ask, subject, tools=[tool("a", schema, strict=True)]).message:
        raise Missing("the keyword in the refusal")
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    assert "uniqueItems" in refusal(subject.chat, response_format=wanted).message
    reply = ask(subject, tools=[tool("a", schema)], tool_choice=named("a"))
    jsonschema.validate(json.loads(only_call(reply.choices[0]).function.arguments), schema)


@feature
def streamed_call(subject):
    """Streamed calls that equal whole ones"""
    whole = only_call(ask(subject, tool_choice=named("tide")).choices[0]).function
    choices = [chunk.choices[0] for chunk in ask(subject, tool_choice=named("tide"), stream=True)]
    first, *rest = (delta for choice in choices for delta in choice.delta.tool_calls or ())
    assert (first.index, first.type, first.function.name) == (0, "function", "tide")
    assert (bool(first.id), first.function.arguments, len(rest) > 1) == (True, "", True)
    assert "".join(delta.function.arguments for delta in rest) == whole.arguments
    assert not any(choice.delta.content for choice in choices)
    assert choices[-1].finish_reason == "tool_calls"


@feature
def call_alongside(subject):
    """Logprobs beside a call, which `stop` can't break and the limit ends with `length`"""
    reply = ask(subject, tool_choice=named("tide"), logprobs=True, stop=["}", "port"])
    call, entries = only_call(reply.choices[0]), reply.choices[0].logprobs.content
    assert valid(call.function)
    assert call.function.arguments in "".join(entry.token for entry in entries)
    assert len(entries) == reply.usage.completion_tokens
    (cut,) = ask(subject, tool_choice=named("tide"), max_tokens=len(entries) - 10).choices
    assert (cut.finish_reason, cut.message.tool_calls[0].function.name) == ("length", "tide")


@feature
def result(subject):
    """A call's result going back"""
    function = {"name": "tide", "arguments": '{"port": "Brest", "days": 1}'}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": ASKING},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "High tide in Brest is at 17:42."},
    ]
    reply = ask(subject, messages=messages, tool_choice="none", max_tokens=30)
    assert "17:42" in reply.choices[0].message.content


@feature
def functions(subject):
    """The legacy `functions` and `function_call`"""
    offered = {"functions": [one["function"] for one in TOOLS], "function_call": {"name": "tide"}}
    (choice,) = subject.chat(ASKING, max_tokens=80, **offered).choices
    assert (valid(choice.message.function_call), choice.finish_reason) == ("tide", "function_call")
