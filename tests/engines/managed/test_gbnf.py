"""Outlines, judged by llama.cpp's own grammar sampler."""

import ctypes
import math
import random

import pytest

from tests.support.tiny_gguf import TOKENS, write_tiny_gguf
from tokenrig.chat_format.expected_reply import expect
from tokenrig.chat_format.grammar.reply import rules_for
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.errors import TokenrigError
from tokenrig.core.requests import Generation, Tool
from tokenrig.engines.managed.gbnf import gbnf, remainder
from tokenrig.engines.managed.grammar_tree import Json, reply_tree
from tokenrig.engines.managed.llama_server import LlamaServer

llama = pytest.importorskip("llama_cpp")

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
# As llama-server might make it of that schema.
ARGUMENTS = 'root ::= "{\\"port\\": \\"" name-1{1,9} "\\"}"\nname-1 ::= [a-zA-Z]'
CALL = ("tide", {"port": "Cork"})
EVERY = [version for versions in VERSIONS.values() for version in versions]


@pytest.fixture(scope="module")
def matches(tmp_path_factory):
    path = write_tiny_gguf(tmp_path_factory.mktemp("gbnf") / "model.gguf", "plain")
    model = llama.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama.llama_model_get_vocab(model.model)

    def allows(sampler, token):
        one = llama.llama_token_data(token, 0, 0)
        candidates = llama.llama_token_data_array(ctypes.pointer(one), 1, -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
        return math.isfinite(one.logit)

    def matches(grammar, text):
        sampler = llama.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
        assert sampler
        try:
            for token in (TOKENS.index(f"<0x{byte:02X}>") for byte in text.encode()):
                if not allows(sampler, token):
                    return False
                llama.llama_sampler_accept(sampler, token)
            return allows(sampler, model.token_eos())
        finally:
            llama.llama_sampler_free(sampler)

    yield matches
    model.close()


@pytest.fixture(scope="module")
def accepts(matches):
    chance = random.Random(0)

    def accepts(format, text, prompt="", *, schema=SCHEMA, strict=None, **options):
        """A text that it accepts must also be accepted in two parts."""
        request = Generation((), tools=(Tool("tide", None, schema, strict),), **options)
        rules = rules_for(request, expect(format, request, prompt), prompt, reasons=True)
        grammar = gbnf(reply_tree(rules, LlamaServer.schema_support.narrowed), lambda _: ARGUMENTS)
        accepted, cut = matches(grammar, text), chance.randint(0, len(text))
        assert not accepted or matches(remainder(grammar, text[:cut]), text[cut:])
        return accepted

    return accepts


@pytest.mark.parametrize("format", EVERY, ids=lambda format: format.name)
def test_a_required_call_must_come_and_name_a_tool(accepts, format):
    good, bad = (write_calls(format.calls[0], [c]) + format.closing for c in (CALL, ("moon", {})))
    thought = format.thoughts[0]
    after = f"{bad}{thought.close}{format.next_section}"
    assert accepts(format, good, tool_choice="required")
    assert accepts(format, after + good, thought.open, tool_choice="required")
    assert not any(accepts(format, text, tool_choice="required") for text in ("", "hi", bad))


def test_a_strict_call_with_no_marker_is_held_to_its_schema(accepts):
    format = any_version("llama")
    good, bad = (write_calls(format.calls[0], [c]) for c in (CALL, ("tide", {"port": 1})))
    verdicts = [accepts(format, text, strict=True) for text in ('{"a": 1}', good, bad)]
    assert verdicts == [True, True, False]


def test_tagged_values_keep_to_their_choices_and_their_json(accepts):
    format = any_version("qwen-xml")
    schema = {"properties": {"port": {"enum": ["Cork"]}, "to": SCHEMA}, "required": ["port"]}
    tried = ({"port": "Cork", "to": CALL[1]}, {"port": "Oslo"}, {"port": "Cork", "to": "x"}, {})
    texts = (write_calls(format.calls[0], [("tide", arguments)]) for arguments in tried)
    assert [accepts(format, text, schema=schema) for text in texts] == [True, False, False, False]


def test_under_auto_text_is_free_and_a_call_that_has_begun_is_not(accepts):
    hermes = any_version("hermes")
    good, bad = (write_calls(hermes.calls[0], [c]) for c in (CALL, ("tide", {"port": 1})))
    assert all(accepts(hermes, text) for text in ("", 'a <tool "]^-\\ é', f"<{good}\n{good} b"))
    assert not any(accepts(hermes, text) for text in (bad, f"<tool_<{bad}", good + bad))
    assert not accepts(hermes, good + good, parallel_tool_calls=False)


# Every construct that llama-server uses for a schema.
LIST = r"""root ::= "[" space item ("," space item){1,2} "]" tail?
char ::= [^"\\\x7F\x00-\x1F] | [\\] (["\\bfnrt] | "u" [0-9a-fA-F]{4})
item ::= ("\"" char* "\"") | "-"? [1-9] [0-9]{0,2} | root | "\u00e9\t"
space ::= | " " | "\n"{1,2} [ \t]{0,20}
tail ::= [a-]+ . "::="{2,}
"""


def test_the_remainder_of_a_grammar_accepts_just_what_completes_a_text(matches):
    grammar, chance = gbnf(Json(None), lambda _: LIST), random.Random(1)
    texts = ['[ "a\\"\\u00aF🙂",\n\n \t-120,[1,é\t]]a-é::=::=', "[1,2]", '["",999,3]-]::=::=::=']
    assert all(matches(grammar, text) for text in texts)
    verdicts = []
    for text in texts:
        for cut in range(len(text) + 1):
            rest, at = remainder(grammar, text[:cut]), chance.randint(cut, len(text))
            spoilt = text[cut:at] + chance.choice(["", "1", ",1", '"', " "]) + text[at + 1 :]
            assert matches(rest, text[cut:])
            verdicts.append(matches(grammar, text[:cut] + spoilt))
            assert matches(rest, spoilt) == verdicts[-1]
    assert set(verdicts) == {True, False}
    with pytest.raises(TokenrigError, match="did not keep to a grammar"):
        remainder(grammar, "[1,2,3,")


def test_a_remainder_keeps_a_count_that_is_near_llama_cpps_limit(matches):
    grammar = gbnf(Json(None), lambda _: 'root ::= "[" [0-9] ("," [0-9]){0,1500} "]"')
    assert [matches(remainder(grammar, "[1,2"), text) for text in (",3]", "3]")] == [True, False]
