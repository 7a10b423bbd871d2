import json

import pytest
from tokenizers import AddedToken

from tests.support import tiny_transformers as tiny
from tokenrig.core.requests import Conversation, Generation, Message, RawText, Tool, ToolCall
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.tokenizer import PromptTokenizer

TAGS = ("<tool_call>", "</tool_call>", "</tool_response>")
PLAIN = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
NATIVE = (
    "{{ tools LISTED }}{% for m in messages %}<s>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments WRITTEN }}}</tool_call>'
    "{% endfor %}{% if m.role == 'tool' %}</tool_response>{% endif %}</s>{% endfor %}<s>"
)


def native(listed="| tojson", written="| tojson"):
    return NATIVE.replace("LISTED", listed).replace("WRITTEN", written)


def make(folder, template, tool_format="auto", special=(), **settings):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in TAGS])
    tokenizer.add_special_tokens(list(special))
    tiny.save_tokenizer(folder, tokenizer, chat_template=template, **settings)
    vocabulary = HuggingFaceVocabulary(folder)
    prompt_tokenizer = PromptTokenizer(
        vocabulary, vocabulary.chat_template, vocabulary.size, tool_format
    )
    return prompt_tokenizer, {text: token.id for text, token in vocabulary.added.items()}


def loop(text):
    spelt = json.dumps({text: text}).replace("<", "\\u003c")
    calls = (ToolCall("a", "f", json.dumps({text: [text]})), ToolCall("b", "f", spelt))
    messages = (
        Message("user", "When?"),
        Message("assistant", "", tool_calls=calls),
        Message("tool", text, tool_call_id="a"),
    )
    tool = Tool("f", text, {"properties": {text: {"enum": [text]}}})
    return Generation((Conversation(messages),), tools=(tool,))


@pytest.mark.parametrize(
    "template", [PLAIN, native(), native("", ""), native(*["| tojson(ensure_ascii=True)"] * 2)]
)
def test_tokens_typed_into_tools_arguments_and_results_stay_text(tmp_path, template):
    prompt_tokenizer, ids = make(tmp_path, template)
    typed = "".join((*TAGS, "</s>"))
    marked, harmless = (
        prompt_tokenizer.read(r, r.prompts[0])[0] for r in (loop(typed), loop("WORD"))
    )
    assert [t for t in marked if t in ids.values()] == [t for t in harmless if t in ids.values()]
    assert ids["<tool_call>"] in marked
    assert prompt_tokenizer.decode(marked) == prompt_tokenizer.decode(harmless).replace(
        "WORD", typed
    )


def test_a_key_that_the_template_writes_as_a_tag_stays_text(tmp_path):
    tags = "{% for t in tools or [] %}{% for key in t.function.parameters %}<{{ key }}>"
    prompt_tokenizer, ids = make(tmp_path, tags + "{% endfor %}{% endfor %}" + native())
    chat = Conversation((Message("user", "When?"),))
    request = Generation((chat,), tools=(Tool("f", None, {"/s": 1, "tool_call": 2}),))
    tokens = prompt_tokenizer.read(request, chat)[0]
    assert prompt_tokenizer.decode(tokens).startswith("</s><tool_call>")
    assert [t for t in tokens if t in ids.values()] == [ids["<s>"], ids["</s>"], ids["<s>"]]


@pytest.mark.parametrize("template", [PLAIN, native()])
def test_the_next_prompt_of_a_loop_extends_the_last(tmp_path, template):
    prompt_tokenizer, _ = make(tmp_path, template)
    request = loop("</s>")
    first = Conversation(request.prompts[0].messages[:1])
    before, after = (
        prompt_tokenizer.read(request, chat)[0] for chat in (first, request.prompts[0])
    )
    assert after[: len(before)] == before


def test_only_a_chat_that_may_hold_markup_is_parsed(tmp_path):
    prompt_tokenizer, _ = make(tmp_path, PLAIN)
    request = loop("a")
    assert prompt_tokenizer.read(request, request.prompts[0])[1].tools == request.tools
    assert prompt_tokenizer.read(Generation(()), request.prompts[0])[1] is None
    assert prompt_tokenizer.read(request, RawText("a"))[1] is None


def test_the_formats_tokens_show_as_markup_and_decide_the_end(tmp_path):
    special = ("<|end|>", "<|call|>", "<|constrain|>")
    prompt_tokenizer, ids = make(tmp_path, PLAIN, "harmony", special, eos_token="<|end|>")
    assert prompt_tokenizer.visible_piece(ids["<|constrain|>"]) == b""
    assert prompt_tokenizer.visible_piece(ids["<|constrain|>"], markup=True) == b"<|constrain|>"
    assert prompt_tokenizer.visible_piece(ids["<s>"], markup=True) == b""
    assert (prompt_tokenizer.end_ids, prompt_tokenizer.reply_end_ids) == (
        {ids["<|end|>"]},
        {ids["<|call|>"]},
    )


@pytest.mark.parametrize("own_file", [False, True])
def test_the_template_named_tool_use_is_found(tmp_path, own_file):
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": native()}]
    if own_file:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named.pop()["template"])
    prompt_tokenizer, _ = make(tmp_path, named)
    request = loop("a")
    assert prompt_tokenizer.decode(
        prompt_tokenizer.read(request, request.prompts[0])[0]
    ).startswith('[{"type"')
