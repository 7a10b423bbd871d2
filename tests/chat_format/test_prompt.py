import re

import pytest

from tests.support.grammars import Grammar
from tests.support.replies import parse
from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.chat_format.tool_formats import VERSIONS
from tokenrig.core.errors import TokenrigError
from tokenrig.core.requests import Conversation, Generation, Message, NamedTool, Tool, ToolCall

TOOLS = (Tool("tide", "Gives tides.", {"properties": {"port": {"type": "string"}}}), Tool("clock"))
CALLS = (ToolCall("call_1", "tide", '{"port":"Brest"}'), ToolCall("call_2", "clock", ""))
QUESTION = Message("user", "When?")
LOOP = (
    QUESTION,
    Message("assistant", "Looking.", tool_calls=CALLS),
    Message("tool", "noon", tool_call_id="call_2"),
    Message("tool", "high", tool_call_id="call_1"),
)
LISTED = "{% if tools %}{{ tools | tojson }}{% endif %}"
NAME, OBJECT = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
HERMES = f'<tool_call>\n{{"name": "{NAME}", "arguments": {OBJECT}}}\n</tool_call>'
MISTRAL = f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{OBJECT}"
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    f"{OBJECT}<|tool_call_end|><|tool_calls_section_end|>"
)


def template(call="", *, top=LISTED, first="", body="{{ m.content }}", calls="m.tool_calls"):
    return (
        f"{top}{{% for m in messages %}}{first}@{{{{ m.role }}}}:{body}"
        f"{{% for c in {calls} or [] %}}{call}{{% endfor %}}|{{% endfor %}}"
        "{% if add_generation_prompt %}@assistant:{% endif %}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def render(source, messages, tool_format="auto", options=None, **fields):
    chat = Conversation(tuple(messages), options or {})
    return ChatFormat(source, {}, tool_format).render(Generation((chat,), **fields), chat)


def turns(source, messages=LOOP):
    return render(source, messages, tools=TOOLS).split("When?|")[1]


def dsml(outer):
    return (
        f'<｜DSML｜{outer}><｜DSML｜invoke name="{NAME}">'
        "{% for k, v in c.function.arguments.items() %}"
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ v }}'
        f"</｜DSML｜parameter>{{% endfor %}}</｜DSML｜invoke></｜DSML｜{outer}>"
    )


@pytest.mark.parametrize(
    ("call", "name", "version"),
    [
        (HERMES, "hermes", 0),
        (f'{{"name": "{NAME}", "parameters": {OBJECT}}}', "llama", 0),
        (f"<function={NAME}>{OBJECT}</function>", "function-tag", 0),
        (MISTRAL, "mistral", 0),
        (f'[TOOL_CALLS][{{"name": "{NAME}", "arguments": {OBJECT}}}]', "mistral", 1),
        (KIMI, "kimi", 0),
        (dsml("function_calls"), "deepseek", 2),
        (dsml("tool_calls"), "deepseek", 3),
    ],
)
def test_the_format_is_the_version_that_reads_the_templates_call(call, name, version):
    chat_format = ChatFormat(template(call), {})
    assert chat_format.native
    assert chat_format.format == VERSIONS[name][version]


@pytest.mark.parametrize("source", [None, template(top=""), template(HERMES.replace("tool_", "x"))])
def test_with_no_format_of_ours_hermes_is_taught(source):
    chat_format = ChatFormat(source, {})
    assert (chat_format.format.name, chat_format.native, chat_format.reasons) == (
        "hermes",
        False,
        False,
    )
    text = render(source, LOOP, tools=TOOLS)
    assert text.count("Gives tides.") == 1
    assert 'Looking.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}' in text
    assert "<tool_response>\nhigh\n</tool_response>" in text


def test_a_template_that_only_lists_tools_is_known_by_its_markers():
    source = template(top="<|tool_list_start|>" + LISTED)
    assert turns(source) == (
        '@assistant:Looking.<|tool_call_start|>[tide(port="Brest"), clock()]<|tool_call_end|>|'
        "@tool:high|@tool:noon|@assistant:"
    )
    by_vocabulary = ChatFormat(template(), {}, tokens={"<|tool_call_start|>"})
    assert by_vocabulary.format == VERSIONS["pythonic"][1]


def test_a_template_that_only_writes_calls_gets_the_tools_in_words():
    text = render(template(MISTRAL, top=""), LOOP, tools=TOOLS)
    assert re.match(r"@system:.*Gives tides.*\[TOOL_CALLS\]tool_name.*@tool:high", text, re.DOTALL)


def test_a_chosen_format_wins_and_is_read_unasked():
    source, request = template(HERMES), Generation(())
    assert ChatFormat(source, {}, "hermes").native
    assert "starttoolcall" in render(source, LOOP, "rubra", tools=TOOLS)
    assert ChatFormat(source, {}, "rubra").expected(request, "").calls
    assert ChatFormat(source, {}).expected(request, "") is None


def test_a_chosen_format_keeps_the_sections_of_the_models_own():
    source = template(body="<|channel|>analysis<|message|>{{ m.content }}")
    format = ChatFormat(source, {}, "hermes").format
    assert format.calls == VERSIONS["hermes"][0].calls
    assert format.answer == VERSIONS["harmony"][0].answer


@pytest.mark.parametrize(
    ("arguments", "written"),
    [(OBJECT, '{"port": "Brest"}'), ("{{ c.function.arguments }}", '{"port":"Brest"}')],
)
def test_arguments_are_encoded_once(arguments, written):
    text = turns(template(f"<function={NAME}>{arguments}</function>"))
    assert f"<function=tide>{written}</function><function=clock>{{}}</function>" in text


def test_a_result_is_named_after_its_call():
    source = template(HERMES, body="{% if m.name %}{{ m.name }}={% endif %}{{ m.content }}")
    assert "@tool:tide=high|@tool:clock=noon|" in turns(source)


@pytest.mark.parametrize(
    ("call", "ids"), [(MISTRAL, "[0-9a-f]{9}"), (KIMI, r"functions\.(?:tide:0|clock:1)")]
)
def test_ids_take_the_formats_shape_and_stay_the_same(call, ids):
    source = template(call, body="{{ m.tool_call_id }} {{ m.content }}")
    text = turns(source)
    first, second, *answered = re.findall(ids, text)
    assert first != second
    assert answered == [first, second]
    assert turns(source, [*LOOP, Message("assistant", "At noon.")]).startswith(text)


@pytest.mark.parametrize(
    "options",
    [{"first": refusing("m.tool_calls | length > 1")}, {"calls": "(m.tool_calls or [])[:1]"}],
)
def test_parallel_calls_are_split_into_turns_if_they_must_be(options):
    assert turns(template(f"<function={NAME}>{OBJECT}</function>", **options)) == (
        '@assistant:Looking.<function=tide>{"port": "Brest"}</function>|@tool:high|'
        "@assistant:<function=clock>{}</function>|@tool:noon|@assistant:"
    )


@pytest.mark.parametrize(
    ("call", "start"),
    [
        (MISTRAL, "@assistant:Looking.[TOOL_CALLS]tide["),
        (f'{{"name": "{NAME}", "parameters": {OBJECT}}}', '@assistant:Looking.|@assistant:{"name"'),
    ],
)
def test_text_beside_calls_is_kept_where_the_template_would_drop_it(call, start):
    body = "{% if not m.tool_calls %}{{ m.content }}{% endif %}"
    assert turns(template(call, body=body)).startswith(start)


def test_text_is_not_left_to_close_the_turn_after_the_results():
    late = (
        "{% if m.role == 'tool' and messages[1].tool_calls %}{{ messages[1].content }}{% endif %}"
    )
    body = "{% if not m.tool_calls %}{{ m.content }}{% endif %}" + late
    assert turns(template(HERMES, body=body)).startswith("@assistant:Looking.\n<tool_call>")


def test_text_beside_a_harmony_call_is_a_section_of_commentary():
    source = LISTED + (
        "{% for m in messages %}<|start|>{{ m.role }}{% for c in (m.tool_calls or [])[:1] %}"
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{OBJECT}<|call|>"
        "{% else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    assert (
        "When?<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant to=functions.tide<|channel|>"
    ) in render(source, LOOP, tools=TOOLS)


def test_a_result_that_answers_no_call_is_told_by_the_user():
    assert turns(template(HERMES), [QUESTION, LOOP[2]]).startswith("@user:<tool_response>\nnoon")
    strict = template(
        HERMES, first=refusing("loop.index0 and m.role == loop.previtem.role == 'user'")
    )
    assert "@user:When?\n\n<tool_response>" in render(strict, [QUESTION, LOOP[2]])


def test_tools_that_trip_the_template_are_completed_or_put_in_words():
    top = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}{{ k + ':' + p.type }}"
        f"{refusing('p.minimum')}{{% endfor %}}{{% endfor %}}"
    )

    def listed(schema):
        tools = (Tool("clock"), Tool("f", None, {"properties": {"n": schema}}))
        return render(template(HERMES, top=top), [QUESTION], tools=tools)

    assert listed({"type": ["null", "integer"]}).startswith("clockfn:integer@user")
    assert '{"n": {"minimum": 1}}' in listed({"minimum": 1})


def test_the_choice_of_tool_leaves_a_native_prompt_alone_unless_it_is_none():
    def prompt(choice):
        return render(template(HERMES), LOOP, tools=TOOLS, tool_choice=choice)

    assert prompt(NamedTool("clock")) == prompt("required") == prompt("auto")
    assert prompt("none") == "@user:When?|" + turns(template(HERMES))


def test_the_template_for_tools_is_used_only_with_them():
    chat_format = ChatFormat(template(top="plain"), {}, tool_source=template(HERMES))
    chat = Conversation((QUESTION,))
    assert chat_format.render(Generation(()), chat).startswith("plain")
    assert chat_format.render(Generation((), tools=TOOLS), chat).startswith('[{"type": "function"')


def test_a_schema_for_the_answer_is_shown():
    named = {"name": "n", "schema": {"properties": {"when": {"description": "The hour."}}}}
    shaped = {"type": "json_schema", "json_schema": named}
    assert "The hour." in render(template(), [QUESTION], response_format=shaped)
    free = render(template(), [QUESTION], response_format={"type": "json_object"})
    assert free == render(template(), [QUESTION])


ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
DROPS_LATE = "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"
STRICT = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")


@pytest.mark.parametrize(
    ("first", "order", "expected"),
    [
        ("", "suasuu", "@system:0|@user:1|@assistant:2|@system:3|@user:4|@user:5|"),
        (DROPS_LATE, "sdu", "@system:0\n\n1|@user:2|"),
        (DROPS_LATE, "suasu", "@system:0|@user:1|@assistant:2|@user:3\n\n4|"),
        (STRICT, "su", "@user:0\n\n1|"),
        (STRICT, "duuad", "@user:0\n\n1\n\n2|@assistant:3|@user:4|"),
        (STRICT, "au", "@user:...|@assistant:0|@user:1|"),
        (STRICT, "sau", "@user:0\n\n...|@assistant:1|@user:2|"),
    ],
)
def test_roles_are_folded_only_as_far_as_the_template_needs(first, order, expected):
    messages = [Message(ROLES[role], str(place)) for place, role in enumerate(order)]
    assert render(template(first=first), messages) == expected + "@assistant:"


ONE_SYSTEM = refusing("m.role not in ('user', 'assistant') and not loop.first")
NO_REPLIES = "{% if m.role != 'assistant' %}{{ m.content }}{% endif %}"


@pytest.mark.parametrize(
    ("body", "order", "expected"),
    [
        ("{{ m.content }}", "sdu", "@system:0\n\n1|@user:2|"),
        ("{{ m.content }}", "sdudu", "@system:0\n\n1|@user:2\n\n3\n\n4|"),
        ("{{ m.content | upper }}", "sdu", "@system:0\n\n1|@user:2|"),
        (NO_REPLIES, "sduadu", "@system:0\n\n1|@user:2|@assistant:|@user:4\n\n5|"),
    ],
)
def test_a_template_that_allows_one_system_turn_gets_one(body, order, expected):
    messages = [Message(ROLES[role], str(place)) for place, role in enumerate(order)]
    assert render(template(first=ONE_SYSTEM, body=body), messages) == expected + "@assistant:"


@pytest.mark.parametrize(
    ("source", "fields", "called"),
    [
        (template(top=""), {}, True),
        (template(top=""), {"response_format": {"type": "json_object"}}, False),
        (template(HERMES), {}, False),
    ],
)
def test_only_a_taught_model_may_leave_out_a_calls_tags(source, fields, called):
    expected = ChatFormat(source, {}).expected(Generation((), tools=TOOLS, **fields), "")
    call = '{"name": "tide", "arguments": {"port": "Brest"}}'
    assert parse(expected, call).values == [("tide", {"port": "Brest"})] * called
    for text in (f"Such as {call}", call.replace("tide", "Ann")):
        assert parse(expected, text).text == text


def test_a_call_without_its_tags_is_held_to_its_schema():
    expected = ChatFormat(template(top=""), {}).expected(Generation((), tools=TOOLS), "")
    grammar = Grammar(expected.format, tools=TOOLS)
    call = '{"name": "tide", "arguments": {"port": "Brest"}}'
    for text in (call, f"<tool_call>{call}</tool_call>", 'So {"name": "tide"} {', '{"a": {}}'):
        assert grammar.accepts(text), text
    assert not grammar.accepts(call.replace('"Brest"', "7"))


def test_a_system_message_that_a_tool_loop_would_lose_joins_the_users():
    first = "{% if m.role == 'system' and messages[-1].role != 'user' %}{% continue %}{% endif %}"
    text = render(
        template(HERMES, first=first), [Message("system", "Be brief."), *LOOP], tools=TOOLS
    )
    assert "@user:Be brief.\n\nWhen?" in text


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_earlier_reasoning_is_passed_back_and_filled_in_if_required(key):
    first = refusing(f"m.role == 'assistant' and m.{key} is undefined")
    source = template(first=first, body=f"{{{{ m.{key} }}}}{{{{ m.content }}}}")
    messages = [QUESTION, Message("assistant", "a"), QUESTION]
    messages += [Message("assistant", "b", reasoning_content="Hm."), QUESTION]
    assert "@assistant:a|@user:When?|@assistant:Hm.b|" in render(source, messages)


@pytest.mark.parametrize(
    ("source", "effort", "given", "options"),
    [
        ("{{ enable_thinking }}", "none", {}, {"enable_thinking": False}),
        ("{{ enable_thinking }}", "low", {}, {"enable_thinking": True}),
        ("{{ enable_thinking }}", "low", {"enable_thinking": False}, {"enable_thinking": False}),
        ("{{ thinking }}", None, {"enable_thinking": True}, {"thinking": True}),
        ("{{ reasoning_effort }}", "low", {}, {"reasoning_effort": "low"}),
        ("{{ thinking }}{{ thinking_effort }}", "none", {}, {"thinking": False}),
        (
            "{% if thinking %}Think {{ thinking_effort }}{% endif %}",
            "high",
            {},
            {"thinking": True, "thinking_effort": "high"},
        ),
        ("{{ messages[0].thinking }}", "none", {}, {}),
        (None, "none", {}, {}),
    ],
)
def test_thinking_is_switched_in_the_templates_own_terms(source, effort, given, options):
    assert ChatFormat(source, {}).template_options(effort, given) == options | given


@pytest.mark.parametrize(
    ("source", "effort", "cause"),
    [
        (template(), "low", "no such switch"),
        (template() + "<think>", "none", "no such switch"),
        ("{{ reasoning_effort }}" + refusing("reasoning_effort == 'max'"), "max", "takes low, med"),
    ],
)
def test_an_effort_that_would_do_nothing_is_refused(source, effort, cause):
    with pytest.raises(TokenrigError, match=cause) as refusal:
        render(source, [QUESTION], reasoning_effort=effort)
    assert (refusal.value.status, refusal.value.param) == (400, "reasoning_effort")


def test_reasoning_is_known_from_the_template_or_the_vocabulary():
    chat_format = ChatFormat(template() + "[THINK]", {})
    expected = chat_format.expected(Generation(()), "@assistant:[THINK]")
    assert (expected.opened.close, expected.calls) == ("[/THINK]", False)
    assert ChatFormat(template(), {}, tokens={"<think>", "</think>"}).reasons
