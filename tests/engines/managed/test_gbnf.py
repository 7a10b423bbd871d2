"""Outlines, judged by llama.cpp's own grammar sampler."""

import ctypes
import math

import pytest

from tests.support.tiny_gguf import TOKENS, write_tiny_gguf
from tokenrig.core.requests import Generation, Tool
from tokenrig.dialects.expected import expect
from tokenrig.dialects.formats import VERSIONS, any_version
from tokenrig.dialects.grammar.reply import rules_for
from tokenrig.dialects.writer import write_calls
from tokenrig.engines.managed.gbnf import gbnf
from tokenrig.engines.managed.llama_server import LlamaServer
from tokenrig.engines.managed.outline import outline_of

llama = pytest.importorskip("llama_cpp")

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
# As llama-server might make it of that schema.
ARGUMENTS = 'root ::= "{\\"port\\": \\"" name-1{1,9} "\\"}"\nname-1 ::= [a-zA-Z]'
CALL = ("tide", {"port": "Cork"})
EVERY = [version for versions in VERSIONS.values() for version in versions]


@pytest.fixture(scope="module")
def accepts(tmp_path_factory):
    path = write_tiny_gguf(tmp_path_factory.mktemp("gbnf") / "model.gguf", "plain")
    model = llama.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama.llama_model_get_vocab(model.model)

    def allows(sampler, token):
        one = llama.llama_token_data(token, 0, 0)
        candidates = llama.llama_token_data_array(ctypes.pointer(one), 1, -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
        return math.isfinite(one.logit)

    def accepts(format, text, prompt="", *, schema=SCHEMA, strict=None, **options):
        request = Generation((), tools=(Tool("tide", None, schema, strict),), **options)
        rules = rules_for(request, expect(format, request, prompt), prompt, reasons=True)
        grammar = gbnf(outline_of(rules, LlamaServer.enforcer.narrowed), lambda _: ARGUMENTS)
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

    yield accepts
    model.close()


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
