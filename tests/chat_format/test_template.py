import json
from pathlib import Path

import msgspec
import pytest

from tests.support.tiny_transformers import reference_tokenizer, save_tokenizer
from tokenrig.chat_format.special_token_marks import MARK
from tokenrig.chat_format.template import ChatTemplate
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
CHATS = [
    [Message("user", "Hello")],
    [
        Message("system", " Be brief.\n"),
        Message("user", "<b>满 & 'x' {{ 1 }}\r\n", name="ann"),
        Message("assistant", "<think>hm</think>\nYes.", reasoning_content="why"),
        Message("user", ""),
    ],
]
TEMPLATES = {
    "whitespace": """{{ bos_token }}
  {% for m in messages %}
    {# a comment #}
    {{ m['role'] | upper }}: {{- m.content | trim -}} {{ eos_token if not loop.last }}
  {%+ endfor %}
{% if add_generation_prompt %}REPLY:{% endif %}
""",
    "namespace and loop controls": """
{%- set ns = namespace(last=-1, seen=[]) %}
{%- for m in messages[::-1] %}
  {%- if m.role == 'assistant' %}{% continue %}{% elif m.role == 'system' %}{% break %}{% endif %}
  {%- set ns.last = loop.revindex0 %}{% set ns.seen = ns.seen + [m.role] %}
{%- endfor %}{{ ns.last }} {{ ns.seen }}""",
    "json": """{{ messages[-1] | tojson }}{{ {'z': '满<', 'a': [none, true]} | tojson(indent=2) }}
{{ {'z': '满', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}""",
    "macros and methods": """
{%- macro turn(m) %}[{{ m.get('name', m.role).title() }}]
{{- m.content.split('</think>')[-1].lstrip() }}
{%- endmacro %}
{%- for m in messages | rejectattr('role', 'equalto', 'system') %}{{ turn(m) }}{% endfor %}
{{- dict(a=1).items() | list }}{{ dict.fromkeys('ab') }}""",
    "what is defined": """{{ tools is none }} {{ documents is none }} {{ pad_token is defined }}
{{ enable_thinking | default('unset') }} {{ strftime_now('%Y') | length }}
{% for m in messages %}{{ 'name' in m }} {{ m.tool_calls }}
{{ m.reasoning_content }} {{ m.thinking }}
{% endfor %}""",
    "generation": """{% set inner = 0 %}{% for m in messages %}
{% generation %}{% set inner = loop.index %}{{ m.content }}{% endgeneration %}{{ inner }}
{% endfor %}""",
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    tokenizer = reference_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))

    def render(source, messages, **options):
        options = {"chat_template": source, "add_generation_prompt": True, **options}
        return tokenizer.apply_chat_template(
            msgspec.to_builtins(messages), tokenize=False, **options
        )

    return render


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_what_transformers_renders(reference, name):
    template = ChatTemplate(TEMPLATES[name], NAMED)
    for messages in CHATS:
        for options in ({}, {"enable_thinking": False, "add_generation_prompt": False}):
            expected = reference(TEMPLATES[name], messages, **options)
            assert template.render(messages, options) == expected


def test_the_real_models_template_renders_what_transformers_renders(reference, smol):
    source = json.loads(Path(smol.original, "tokenizer_config.json").read_bytes())["chat_template"]
    for messages in CHATS:
        assert ChatTemplate(source, NAMED).render(messages, {}) == reference(source, messages)


@pytest.mark.parametrize(
    ("mention", "role"), [("", "system"), ("{% set a = 'developer' %}", "developer")]
)
def test_developer_means_system_unless_the_template_knows_it(mention, role):
    template = ChatTemplate(mention + "{{ messages[0].role }} {{ messages[0].content }}", {})
    assert template.render([Message("developer", "a")], {}) == f"{role} a"


def test_a_developer_message_that_the_template_would_drop_becomes_a_system_one():
    source = (
        "{% for m in messages if m.role != 'developer' %}{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    assert ChatTemplate(source, {}).render([Message("developer", "a")], {}) == "system: a"


def test_an_empty_template_is_refused():
    with pytest.raises(InvalidInput, match=r"is empty.*chat_template setting"):
        ChatTemplate("\n", {})


def test_options_cannot_replace_the_messages():
    template = ChatTemplate("{{ messages[0].content }}", {})
    assert template.render(CHATS[0], {"messages": [{"content": "other"}]}) == "Hello"


def test_a_templates_refusal_is_passed_on_without_marks():
    template = ChatTemplate("{{ raise_exception('No ' + messages[0].content) }}", {})
    with pytest.raises(InvalidInput, match=r"rejected these messages: No <s>$") as refusal:
        template.render([Message("user", f"<{MARK}s>")], {})
    assert refusal.value.param == "messages"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a\n{% if %}", "line 2"),
        ("{{ a | nonesuch }}", "nonesuch"),
        ("{% break %}", "break"),
        ("{{" + "(" * 5000, "recursion"),
    ],
    ids=["syntax", "filter", "break", "nesting"],
)
def test_a_broken_template_names_the_setting_that_replaces_it(source, cause):
    with pytest.raises(InvalidInput, match=f"not valid Jinja.*{cause}.*chat_template setting"):
        ChatTemplate(source, {})


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ m.content[0]['text'] + '' }}",
    ],
)
def test_a_template_that_reads_only_parts_gets_the_text(content):
    template = ChatTemplate("{% for m in messages %}" + content + ";{% endfor %}", NAMED)
    assert template.render([Message("system", "a"), Message("user", "b")], {}) == "a;b;"
