"""Tools and reasoning: who writes the prompt, and who reads the reply."""

import json

import pytest

from tests.support.managed import answer, asking
from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Logprobs
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Conversation, Message, NamedTool, Tool, ToolCall

BOTH = pytest.mark.parametrize("program", ["vllm", "llama-server"])
CHAT = Conversation((Message("user", "hi"),))
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
SEEING = Conversation((Message("user", "", parts=(IMAGE,)),))
TOOLS = (Tool("tide", parameters={"type": "object", "properties": {"port": {"type": "string"}}}),)
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
THINKING = PLAIN + "{% if enable_thinking is not false %}<think>{% endif %}"
NATIVE = (
    "{% for t in tools or [] %}LISTED {{ t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CALL = [
    "<tool_",
    'call>\n{"name": "tide", ',
    '"arguments": {"port": ',
    '"Cork"}}\n</tool_call>',
    "",
]


def serving(stand_in, program, template, script, **settings):
    path = stand_in.folder / "template.jinja"
    path.write_text(template)
    stand_in.give("template", template)
    stand_in.give("script", script)
    if template != NATIVE:
        stand_in.set("toolless")
    return stand_in.running(program, context=2000, chat_template=str(path), **settings)


def folded(events):
    reply = Reply(1)
    reply.add(events)
    return reply.choices[0]


def calls(events):
    return [(call.name, call.arguments) for call in folded(events).tool_calls]


def prompt(body):
    return bytes(body["prompt"]).decode()


@BOTH
async def test_a_model_with_no_format_is_taught_one_and_held_to_it(stand_in, program):
    async with serving(stand_in, program, PLAIN, CALL) as engine:
        options = {"tools": TOOLS, "tool_choice": NamedTool("tide")}
        events = await answer(engine, CHAT, stop=("}",), top_logprobs=1, **options)
        cut = await answer(engine, CHAT, sampling={"max_tokens": 3}, **options)
        tokens = await engine.tokenize(CHAT, add_start=True, request=asking(CHAT, **options))
    body = stand_in.bodies[0]
    assert (calls(events), folded(events).text) == ([("tide", '{"port": "Cork"}')], "")
    assert (events[-2].reason, cut[-2].reason) == ("tool_calls", "length")
    assert sum(isinstance(event, Logprobs) for event in events) == events[-1].output_tokens == 4
    assert "You can call these tools" in prompt(body)
    assert (body["prompt"], body.get("stop", []), body.get("tools")) == (tokens, [], None)
    if program == "vllm":
        assert body["skip_special_tokens"] is False
        assert '"port"' in body["structured_outputs"]["structural_tag"]
    else:
        assert "<tool_call>" in body["preserved_tokens"]
        assert 'r0-root ::= "{" r0-rest' in body["grammar"]
        assert len(stand_in.read("schemas")) == 1


@BOTH
async def test_a_template_that_has_a_format_writes_tools_and_past_calls(stand_in, program):
    past = Message("assistant", "", tool_calls=(ToolCall("1", "tide", "{}"),))
    chat = Conversation((*CHAT.messages, past, Message("tool", "17:42", tool_call_id="1")))
    async with serving(stand_in, program, NATIVE, CALL) as engine:
        assert calls(await answer(engine, chat, tools=TOOLS))
        assert not calls(await answer(engine, chat, tools=TOOLS, tool_choice="none"))
    assert prompt(stand_in.bodies[0]).startswith("LISTED tide[user]hi[assistant]<tool_call>")
    assert prompt(stand_in.bodies[0]).endswith("[tool]17:42[assistant]")


@BOTH
async def test_tool_format_wins_over_the_template_and_the_programs_parser(stand_in, program):
    script, args = ["<function=tide>{}</function>", ""], ("--reasoning-x",)
    settings = {"tool_format": "function-tag", "args": args}
    async with serving(stand_in, program, NATIVE, script, **settings) as engine:
        assert calls(await answer(engine, CHAT, tools=TOOLS)) == [("tide", "{}")]
    assert "<function=tool_name>" in prompt(stand_in.bodies[0])


@BOTH
async def test_reasoning_is_counted_only_if_the_chunks_tell_where_it_ends(stand_in, program):
    script = [["a", " b"], "</think>", "c", " d", ""]
    async with serving(stand_in, program, THINKING, script) as engine:
        whole = await answer(engine, CHAT)
        stopped = await answer(engine, CHAT, stop=("b", "c"))
        cut = await answer(engine, CHAT, sampling={"max_tokens": 1})
        stand_in.give("script", ["a", ["</think>", "c"], ""])
        merged = await answer(engine, CHAT)
        await answer(engine, CHAT, reasoning_effort="none")
    assert (folded(whole).reasoning, folded(whole).text) == ("a b", "c d")
    assert (folded(stopped).text, stopped[-2].stop_reason) == ("", "c")
    counts = [(e[-1].reasoning_tokens, e[-1].output_tokens) for e in (whole, stopped, cut, merged)]
    assert counts == [(3, 5), (3, 4), (2, 2), (None, 3)]
    assert [prompt(stand_in.bodies[i]) for i in (0, -1)] == ["[user]hi<think>", "[user]hi"]


@BOTH
async def test_what_cannot_be_honoured_is_refused_by_name(stand_in, program):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "multipleOf": 3}}}
    async with serving(stand_in, program, PLAIN, CALL) as engine:
        with pytest.raises(InvalidInput, match="multipleOf"):
            await answer(engine, CHAT, tools=(Tool("tide", parameters=schema, strict=True),))
        with pytest.raises(InvalidInput, match="reasoning_effort"):
            await answer(engine, CHAT, reasoning_effort="high")
        assert calls(await answer(engine, CHAT, tools=(Tool("tide", parameters=schema),)))
    assert "multipleOf" not in json.dumps(stand_in.bodies[0].get("structured_outputs"))


@pytest.mark.parametrize(
    ("key", "words", "left"), [("port", "'pattern'", {"port"}), ("unknown", "rejects", set())]
)
async def test_a_schema_that_llama_server_fails_on_is_an_error_only_if_it_is_strict(
    stand_in, key, words, left
):
    schema = {"type": "object", "properties": {key: {"type": "string", "pattern": r"\d+?[\.]"}}}
    async with serving(stand_in, "llama-server", PLAIN, CALL) as engine:
        with pytest.raises(InvalidInput, match=words):
            await answer(engine, CHAT, tools=(Tool("tide", parameters=schema, strict=True),))
        assert calls(await answer(engine, CHAT, tools=(Tool("tide", parameters=schema),)))
    first, *_, last = (entry["schema"] for entry in stand_in.read("schemas"))
    assert first["properties"][key]["pattern"] == r"^([0-9]+[\x2e])$"
    assert set(last.get("properties", ())) == left
    assert "unreadable" not in stand_in.bodies[0]["grammar"]


async def test_the_users_own_parser_gets_the_tools_but_not_the_stop_strings(stand_in):
    args = ("--tool-call-parser", "hermes")
    async with serving(stand_in, "vllm", NATIVE, CALL, args=args) as engine:
        events = await answer(engine, CHAT, tools=TOOLS, tool_choice="auto", stop=("Cork",))
    (body,) = stand_in.bodies
    assert (body["tool_choice"], len(body["tools"]), body.get("stop")) == ("auto", 1, None)
    assert (calls(events), events[-2].stop_reason, events[-1].output_tokens) == ([], "Cork", 4)


@pytest.mark.parametrize("template", [PLAIN, NATIVE], ids=["taught", "native"])
async def test_a_chat_with_an_image_is_rendered_by_vllm_and_read_here(stand_in, template):
    async with serving(stand_in, "vllm", template, CALL) as engine:
        assert calls(await answer(engine, SEEING, tools=TOOLS, tool_choice="required"))
    (body,) = stand_in.bodies
    assert IMAGE in body["messages"][-1]["content"]
    assert "structured_outputs" in body
    assert body.get("tool_choice") == ("none" if template == NATIVE else None)
    assert (body["messages"][0]["role"] == "system") == (template == PLAIN)


@pytest.mark.parametrize(
    ("template", "route"),
    [
        (PLAIN, "prompt"),
        (
            "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
            "prompt",
        ),
        ("{% for m in messages %}{{ m.role }}{% endfor %}", "messages"),
        ("[INST]" + PLAIN, "messages"),
    ],
    ids=["usual", "only-parts", "no-text", "unparsed-tokens"],
)
async def test_a_chat_is_rendered_here_unless_that_would_garble_it(stand_in, template, route):
    special = {"additional_special_tokens": ["[INST]"]}
    (stand_in.folder / "model/tokenizer_config.json").write_text(json.dumps(special))
    async with serving(stand_in, "vllm", template, ["a", ""]) as engine:
        assert folded(await answer(engine, CHAT)).text == "a"
    assert route in stand_in.bodies[0]


async def test_special_tokens_that_are_no_markup_stay_out_of_vllms_text(stand_in):
    special = {"additional_special_tokens": ["<|pad|>", "</think>"]}
    (stand_in.folder / "model/tokenizer_config.json").write_text(json.dumps(special))
    async with serving(stand_in, "vllm", THINKING, ["a", "</think>", "<|pad|>", "b", ""]) as engine:
        choice = folded(await answer(engine, CHAT))
    assert (choice.reasoning, choice.text) == ("a", "b")
