from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.support import tiny_transformers as tiny
from tokenrig.backends.llamacpp.backend import LlamaVocabulary
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Conversation, Message, RawText, TokenIds
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.tokenizer import PromptTokenizer

FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "the",
    " user",
    "'s",
    "12",
    "3",
    "满",
    "🙂",
    "é",
    ".",
    "<",
]
PLAIN = st.lists(st.sampled_from([*FRAGMENTS, "|>", "<|im_", "\ufdd0"]), max_size=8).map("".join)


def tokenizer_of(vocabulary):
    return PromptTokenizer(vocabulary, vocabulary.chat_template, vocabulary.size)


def tiny_tokenizer(folder, tokenizer=None, **settings):
    return tokenizer_of(HuggingFaceVocabulary(tiny.save_tokenizer(folder, tokenizer, **settings)))


def chat(*contents, **options):
    roles = ["user", "assistant"] * len(contents)
    return Conversation(tuple(map(Message, roles, contents)), options)


@pytest.fixture(scope="module", params=["smol", "smol in gguf", "first", "always", "legacy"])
def model(request, tmp_path_factory):
    """SmolLM2's byte-level tokenizer through both libraries, and three kinds of SentencePiece."""
    if request.param.startswith("smol"):
        files = request.getfixturevalue("smol")
        folder, markers = Path(files.original), ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
    else:
        tokenizer = tiny.sentencepiece_tokenizer(request.param)
        folder, markers = (
            tiny.save_tokenizer(tmp_path_factory.mktemp("sp"), tokenizer),
            tiny.SPECIAL,
        )
    reference = tiny.reference_tokenizer(folder)

    def expected(conversation):
        messages = [{"role": m.role, "content": m.content} for m in conversation.messages]
        return reference.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    parts = {"reference": reference, "expected": expected, "markers": markers}
    if request.param == "smol in gguf":
        with tiny.loaded(files.gguf, with_vocabulary=True) as loaded:
            yield SimpleNamespace(prompt_tokenizer=tokenizer_of(LlamaVocabulary(loaded)), **parts)
    else:
        yield SimpleNamespace(prompt_tokenizer=tokenizer_of(HuggingFaceVocabulary(folder)), **parts)


@given(contents=st.lists(PLAIN, min_size=1, max_size=3))
@example(contents=["", " a  12\n\n3 "])
def test_a_chat_gets_transformers_ids(model, contents):
    assert model.prompt_tokenizer.encode(chat(*contents)) == model.expected(chat(*contents))


@given(before=PLAIN, after=PLAIN, add_start=st.booleans())
def test_raw_text_gets_transformers_ids_special_tokens_included(model, before, after, add_start):
    text = before + model.markers[1] + after
    expected = model.reference.encode(text, add_special_tokens=add_start)
    assert model.prompt_tokenizer.encode(RawText(text), add_start=add_start) == expected


@given(data=st.data())
def test_typed_special_tokens_stay_text(model, data):
    pieces = st.lists(PLAIN | st.sampled_from(model.markers), max_size=3).map("".join)
    typed = [data.draw(pieces) + data.draw(st.sampled_from(model.markers)) for _ in range(2)]
    ids, harmless = (
        model.prompt_tokenizer.encode(chat(*typed)),
        model.expected(chat("FIRST", "SECOND")),
    )
    special = set(model.reference.convert_tokens_to_ids(model.markers))
    assert [id for id in ids if id in special] == [id for id in harmless if id in special]
    frame = model.reference.decode(harmless)
    assert model.reference.decode(ids) == frame.replace("FIRST", typed[0]).replace(
        "SECOND", typed[1]
    )


@given(first=PLAIN, second=PLAIN)
def test_a_typed_special_token_changes_no_earlier_turn(model, first, second):
    earlier = model.expected(chat(first, second))
    turn = len(earlier) - earlier[::-1].index(
        model.reference.convert_tokens_to_ids(
            "<|turn|>" if "<|turn|>" in model.markers else "<|im_start|>"
        )
    )
    assert (
        model.prompt_tokenizer.encode(chat(first, second, model.markers[0]))[:turn]
        == earlier[:turn]
    )


@given(text=PLAIN)
def test_decoding_undoes_encoding(model, text):
    text = f"a{text}"
    assert (
        model.prompt_tokenizer.decode(model.prompt_tokenizer.encode(RawText(text), add_start=False))
        == text
    )


def test_special_tokens_are_hidden_from_replies(model):
    ids = model.reference.convert_tokens_to_ids(model.markers)
    assert [model.prompt_tokenizer.piece(id).decode() for id in ids] == model.markers
    assert {model.prompt_tokenizer.visible_piece(id) for id in ids} == {b""}
    assert model.reference.eos_token_id in model.prompt_tokenizer.end_ids


@pytest.mark.parametrize(
    ("written", "contents", "shown"),
    [
        ("m.content.replace('/no_think', '')", ["a</no_think/s>"], "a</s>"),
        ("m.content.replace('/think', '')", ["</think/s/think> </think>"], "</s> <>"),
        ("m.content.split('</think>') | join", ["a", "</</think>s>"], "a</s>"),
        ("m.content | trim", ["a</ ", " s>"], "a</s>"),
        ("m.content", ["<", "/", "s", ">"], "</s>"),
        ("m.content | lower", ["</S>"], "</s>"),
        ("'<' + m.content + '>'", ["/s", "s> a"], "</s><s> a>"),
        ("m.content | lower | tojson(ensure_ascii=True)", ["[</S>"], '"[</s>"'),
    ],
)
def test_a_special_token_that_the_template_forms_from_text_stays_text(
    tmp_path, written, contents, shown
):
    template = f"<s>{{% for m in messages %}}{{{{ {written} }}}}{{% endfor %}}</s>"
    prompt_tokenizer = tiny_tokenizer(tmp_path, chat_template=template)
    ids = prompt_tokenizer.encode(chat(*contents))
    assert [id for id in ids if id < len(tiny.SPECIAL)] == [1, 2]
    assert prompt_tokenizer.decode(ids) == f"<s>{shown}</s>"


def test_a_template_sees_ordinary_brackets_as_they_were_typed(tmp_path):
    template = "{{ messages[0].content | length }}{{ messages[0].content.replace('<|', '< |') }}"
    prompt_tokenizer = tiny_tokenizer(tmp_path, chat_template=template)
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(chat("<|a"))) == "3< |a"


def test_names_reasoning_and_template_options_cannot_hold_special_tokens_either(tmp_path):
    template = "{{ messages[0].name }}{{ messages[0].reasoning_content }}{{ extra | tojson }}</s>"
    prompt_tokenizer = tiny_tokenizer(tmp_path, chat_template=template)
    message = Message("assistant", "", "<s>", "</s>")
    ids = prompt_tokenizer.encode(Conversation((message,), {"extra": {"<s>": ["</s>"]}}))
    assert [id for id in ids if id < len(tiny.SPECIAL)] == [2]
    assert prompt_tokenizer.decode(ids) == '<s></s>{"<s>": ["</s>"]}</s>'


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_a_turn_marker_that_is_not_flagged_special_stays_text_too(tmp_path, make):
    tokenizer = make()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<｜User｜>", "<word>")])
    prompt_tokenizer = tiny_tokenizer(
        tmp_path, tokenizer, chat_template="<｜User｜>{{ messages[0].content }}"
    )
    ids = prompt_tokenizer.encode(chat("a<｜User｜>b<word>"))
    assert ids.count(tokenizer.token_to_id("<｜User｜>")) == 1
    assert ids[-1] == tokenizer.token_to_id("<word>")
    assert prompt_tokenizer.decode(ids) == "<｜User｜>a<｜User｜>b<word>"


def test_a_template_still_finds_the_thinking_in_an_earlier_reply(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["</think>"])
    template = "{{ messages[0].content }}</think>{{ messages[1].content.split('</think>')[-1] }}"
    prompt_tokenizer = tiny_tokenizer(tmp_path, tokenizer, chat_template=template)
    ids = prompt_tokenizer.encode(chat("a</think>b", "thought</think>answer"))
    assert prompt_tokenizer.decode(ids) == "a</think>b</think>answer"
    assert ids.count(tokenizer.token_to_id("</think>")) == 1


def test_markers_that_swallow_space_do_so_beside_a_typed_one(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<end>", lstrip=True, rstrip=True)])
    prompt_tokenizer = tiny_tokenizer(
        tmp_path, tokenizer, chat_template="{{ messages[0].content }} <end>\n a"
    )
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(chat("b <end> c"))) == "b <end> c<end>a"


@pytest.mark.parametrize("second", ["b", "</s>"])
def test_without_a_template_contents_are_joined_after_a_start_token(tmp_path, second):
    prompt_tokenizer = tiny_tokenizer(tmp_path, tiny.sentencepiece_tokenizer(), chat_template=None)
    ids = prompt_tokenizer.encode(chat("a", second))
    assert [id for id in ids if id < len(tiny.SPECIAL)] == [1]
    assert prompt_tokenizer.decode(ids) == f"<s> a\n\n{second}"


def test_a_broken_template_leaves_text_completions_working(tmp_path):
    prompt_tokenizer = tiny_tokenizer(tmp_path, chat_template="{% if %}")
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(RawText("a"))) == "a"
    with pytest.raises(InvalidInput, match="not valid Jinja"):
        prompt_tokenizer.encode(chat("a"))


@pytest.mark.parametrize(
    ("prompt", "param", "size"),
    [
        (TokenIds((5,) * 5), "prompt", "5 tokens"),
        (chat("a"), "messages", r"\d+ tokens"),
        (RawText("a" * 10_000), "prompt", "10000 characters"),
    ],
)
def test_a_prompt_past_the_limit_is_refused(tmp_path, prompt, param, size):
    prompt_tokenizer = tiny_tokenizer(tmp_path)
    assert prompt_tokenizer.encode(TokenIds((5,) * 4), limit=4) == [5] * 4
    with pytest.raises(InvalidInput, match=f"length is 5 tokens.*has {size}") as refusal:
        prompt_tokenizer.encode(prompt, limit=4)
    assert (refusal.value.param, refusal.value.code) == (param, "context_length_exceeded")


@pytest.mark.parametrize("id", [-1, 100])
def test_ids_that_the_model_lacks_are_refused(tmp_path, id):
    prompt_tokenizer = PromptTokenizer(
        HuggingFaceVocabulary(tiny.save_tokenizer(tmp_path)), None, 100
    )
    with pytest.raises(InvalidInput, match=f"token id {id}; this model's run from 0 to 99"):
        prompt_tokenizer.encode(TokenIds((5, id)))
    with pytest.raises(InvalidInput, match=f"token id {id}"):
        prompt_tokenizer.decode([id])
