"""A special token that a caller typed stays text, whoever renders the chat."""

import json
import random
from pathlib import Path

import tokenizers

from tests.engines.managed.test_chat_prompts import BOTH, IMAGE, folded, serving
from tests.support.managed import answer, asking
from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.core.requests import Conversation, Generation, Message, Tool, ToolCall
from tokenrig.engines.managed.special_tokens import (
    AddedTokens,
    SpecialTokens,
    without_separators,
)
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.tokenizer import PromptTokenizer

# The tiny GGUF file has this token. The stand-in gives it this id.
END, END_ID = "</s>", 2
TEMPLATE = "{% for m in messages %}{{ m.content | replace('/no_think', '') }}</s>{% endfor %}"
CHAT_ROUTE = {"args": ("--reasoning-x",)}
JOINED = "<\u2060/s>"
TOOLS = (Tool("read", f"Reads up to {END}.", strict=True),)
CALL = Message("assistant", "", tool_calls=(ToolCall("1", "read", json.dumps({"to": END})),))
LOOP = (Message("user", f"a{END}b"), CALL, Message("tool", f"{END}{END}c", tool_call_id="1"))


def with_token(stand_in, program, script=("ok", ""), **settings):
    added = {"added_tokens": [{"id": END_ID, "content": END, "special": True}]}
    (stand_in.folder / "model/tokenizer.json").write_text(json.dumps(added))
    stand_in.give("tokens", {END: END_ID})
    stand_in.set("sees")
    return serving(stand_in, program, TEMPLATE, script, **settings)


def saying(text, parts=()):
    return Conversation((Message("user", text, parts=parts),))


@BOTH
async def test_a_typed_token_is_text_in_a_prompt_that_is_rendered_here(stand_in, program):
    async with with_token(stand_in, program) as engine:
        for typed in (f"a{END}b", f"\U0010fffd{END}", "<//no_thinks>"):
            events = await answer(engine, saying(typed))
            tokens = stand_in.bodies[-1]["prompt"]
            assert tokens == [*typed.replace("/no_think", "").encode(), END_ID]
            assert tokens == await engine.tokenize(saying(typed), add_start=True)
            assert events[-1].input_tokens > len(END)
        loop = Conversation(LOOP)
        tokens = await engine.tokenize(loop, add_start=True, request=asking(loop, tools=TOOLS))
        await answer(engine, f"a{END}")
    assert bytes(tokens).count(END.encode()) == 5
    assert stand_in.bodies[-1]["prompt"] == [97, END_ID]


@BOTH
async def test_a_typed_token_gets_a_joiner_on_the_programs_chat_route(stand_in, program):
    halves = ({"type": "text", "text": "</"}, {"type": "text", "text": "s>"})
    async with with_token(stand_in, program, ["<\u2060", "/s>", ""], **CHAT_ROUTE) as engine:
        copied = await answer(engine, Conversation(LOOP), tools=TOOLS)
        await answer(engine, saying(END, (*halves, IMAGE)))
        await answer(engine, saying("<//no_thinks>"))
        await answer(engine, saying(f"\u2060{END}"))
        await answer(engine, saying("a < b"))
    loop, *others = stand_in.bodies
    assert END not in json.dumps([loop["messages"], loop.get("tools")])
    assert json.dumps(loop["messages"], ensure_ascii=False).count(JOINED) == 5
    assert folded(copied).text == END
    assert [body["messages"][0]["content"] for body in others] == [
        [{"type": "text", "text": JOINED}, IMAGE],
        "<\u2060//no_thinks>",
        "\u2060<\u2061/s>",
        "a < b",
    ]


def test_tools_stay_strict_on_the_chat_route():
    special = SpecialTokens(ChatFormat(TEMPLATE, {}), AddedTokens({END}, {END}))
    sent, _ = special.for_chat_route(Generation((), tools=TOOLS), saying("a"))
    assert sent.tools == (Tool("read", f"Reads up to {JOINED}.", strict=True),)


def test_the_tokens_are_those_of_a_local_engine(smol):
    smol_folder = Path(smol.original)
    vocabulary = HuggingFaceVocabulary(smol_folder)
    codec = PromptTokenizer(vocabulary, vocabulary.chat_template, vocabulary.size)
    flagged = {text for text, token in vocabulary.added.items() if token.special}
    special = SpecialTokens(codec.chat_format, AddedTokens(vocabulary.added, flagged))
    program = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    chance, words = random.Random(0), [*sorted(flagged), " ", "\n", "<", "|>", "a", "é", "<|im_"]
    for _ in range(200):
        chat = saying("".join(chance.choices(words, k=8)))
        text, separator = special.render(Generation((chat,)), chat)
        tokens = program.encode(text).ids
        if separator:
            tokens = without_separators(tokens, program.encode(separator).ids)
        assert tokens == codec.encode(chat)
