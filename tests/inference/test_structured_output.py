"""Grammars in the sampler, the scheduler and the worker's intake, over the fake backend."""

import json
import queue
import random
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.inference.rig import ListedVocabulary, fake_rig, words
from tokenrig.core.events import Finish, Reasoning, Text
from tokenrig.core.requests import Conversation, Generation, Message, Sampling, TokenIds
from tokenrig.inference import structured_output as compiling
from tokenrig.inference.input_processor import InputProcessor
from tokenrig.inference.messages import Answer, Cancel, Submit
from tokenrig.inference.sampling import Sampler
from tokenrig.inference.sequence import create_sequences
from tokenrig.inference.structured_output import GrammarCompiler, GrammarVocabulary
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.tokenizer import PromptTokenizer
from tokenrig.models.vocabulary import AddedToken

ENDS = [b"</s>", b"<eot>"]
MARKERS = [b"<think>", b"</think>", b"<hidden>"]
PIECES = [*ENDS, *MARKERS, *(bytes([b]) for b in b'{}[]",:0123456789 abchiknt<>/'), b"12", b"ab"]
PIECES += [b""] * (64 - len(PIECES))
DIGITS = {"type": "array", "items": {"enum": [1, 2, 12]}, "minItems": 6, "maxItems": 8}


def new_tokenizer(template=None):
    added = {p.decode(): AddedToken(PIECES.index(p), special=True) for p in ENDS + MARKERS}
    vocabulary = ListedVocabulary(PIECES, {0, 1}, added)
    vocabulary.encode = lambda text, add_start: [PIECES.index(b"a")]
    return PromptTokenizer(vocabulary, template, len(PIECES))


def asking(schema, prompt=None, **options):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    return Generation((prompt or TokenIds((5, 6)),), response_format=format, **options)


def constrained(rig, request):
    record = rig.submit(request)
    first, count = record.sequences[0], len(record.sequences)
    matchers = GrammarCompiler(rig.tokenizer).matchers(
        first.rules, count, ignore_eos=request.ignore_eos
    )
    for sequence, grammar_matcher in zip(record.sequences, matchers, strict=True):
        sequence.sampler.grammar_matcher = grammar_matcher
    return record


def new_rig(**options):
    rig = fake_rig(**options)
    rig.tokenizer = new_tokenizer()
    return rig


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": Sampling(temperature=0)},
        {"sampling": Sampling(top_k=1)},
        {"sampling": Sampling(top_k=200, top_p=0.2, min_p=0.5)},
        {"sampling": Sampling(repetition_penalty=5, frequency_penalty=2, presence_penalty=2)},
        {"logit_bias": {0: 100, 4: 100, 63: 100, PIECES.index(b"]"): -100}},
        {"ignore_eos": True},
    ],
)
def test_no_option_breaks_the_format(options):
    rig = new_rig()
    record = constrained(rig, asking(DIGITS, n=3, seed=1, **options))
    rig.finish()
    for choice in record.reply.choices:
        assert choice.finish.reason == "stop"
        assert 6 <= len(json.loads(choice.text)) <= 8
    # No step was spent on an end token.
    assert sum(map(len, record.logits)) == record.reply.usage.output_tokens


def test_preemption_changes_no_constrained_reply():
    texts, long = [], DIGITS | {"minItems": 20, "maxItems": 20}
    for capacity in (1024, 96):
        rig = new_rig(capacity=capacity)
        records = [
            constrained(rig, asking(long, TokenIds(tuple(words(6, i))), seed=i)) for i in range(4)
        ]
        rig.finish()
        assert bool(rig.preempted) == (capacity == 96)
        texts.append([record.texts for record in records])
    assert texts[0] == texts[1]


@pytest.mark.parametrize("end", [0, 1])
def test_any_end_token_ends_a_reply_that_could_go_on(end):
    rig = new_rig()
    # With a seed, since JSON may also open with a space.
    record = constrained(
        rig, asking({"type": "integer", "minimum": 1}, logit_bias={end: 100}, seed=1)
    )
    rig.finish()
    assert record.tokens[3:] == [end]
    assert json.loads(record.texts[0]) >= 1


def test_a_grammar_that_cannot_go_on_fails_its_own_request_alone():
    rig = new_rig()
    unspeakable = {
        "type": "array",
        "prefixItems": [{"enum": [1, 2]}, {"const": "z"}],
        "minItems": 2,
    }
    failing, sound = constrained(rig, asking(unspeakable, n=2)), constrained(rig, asking(DIGITS))
    rig.finish()
    assert (failing.failure.status, failing.failure.code) == (400, "grammar_failed")
    assert len(json.loads(sound.texts[0])) >= 6


def test_checking_the_drawn_token_first_keeps_the_odds_of_a_mask():
    tokenizer = new_tokenizer()
    (sequence,) = create_sequences(1, asking({"enum": [3, 4]}), tokenizer, 64)
    logits = np.full(len(PIECES), -30, np.float32)
    logits[[PIECES.index(piece) for piece in (b"3", b"4", b"a")]] = np.log([0.3, 0.1, 0.6])
    chance, counts = random.Random(0), Counter()
    for grammar_matcher in GrammarCompiler(tokenizer).matchers(
        sequence.rules, 2000, ignore_eos=False
    ):
        sampler = Sampler(Sampling(), {}, [], chance)
        sampler.grammar_matcher = grammar_matcher
        counts[PIECES[sampler.choose(logits)]] += 1
    assert counts.keys() == {b"3", b"4"}
    assert counts[b"3"] / 2000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("verbatim", [False, True])
def test_reasoning_is_parsed_and_counted_unless_the_caller_wants_it_verbatim(verbatim):
    tokenizer = new_tokenizer("{{ messages[0].content }}<think>")
    chat = Conversation((Message("user", "a"),))
    (sequence,) = create_sequences(1, Generation((chat,), verbatim=verbatim), tokenizer, 64)
    logits = np.zeros(len(PIECES), np.float32)
    pieces = (b"a", b"</think>", b"b", b"</s>")
    events = [e for piece in pieces for e in sequence.output.add(PIECES.index(piece), logits)]
    assert events == [(Text if verbatim else Reasoning)(0, "a"), Text(0, "b"), Finish(0, "stop")]
    assert sequence.output.reasoning_count == (None if verbatim else 2)


def test_a_marker_that_the_model_did_not_want_comes_as_its_own_token():
    tokenizer = new_tokenizer("{{ messages[0].content }}{# <think></think> #}")
    request = asking({"type": "array"}, Conversation((Message("user", "a"),)))
    (sequence,) = create_sequences(1, request, tokenizer, 64)
    (grammar_matcher,) = GrammarCompiler(tokenizer).matchers(sequence.rules, 1, ignore_eos=False)
    assert {PIECES[token] for token in grammar_matcher.allowed()} == {b" ", b"[", b"<think>"}
    assert grammar_matcher.allows(PIECES.index(b"<"))


def test_forced_text_is_split_as_the_models_tokenizer_splits_it(smol):
    vocabulary = HuggingFaceVocabulary(Path(smol.original))
    grammar_vocabulary = GrammarVocabulary(
        list(map(vocabulary.piece, range(vocabulary.size))), vocabulary.end_ids, ()
    )
    for text in ('<tool_call>\n{"name": "get_current_weather", "arguments":', "température 满"):
        assert grammar_vocabulary(text.encode()) == vocabulary.encode(text, add_start=False)


def test_others_go_ahead_of_a_slow_grammar_and_cancelling_drops_it(monkeypatch):
    compile_rules, began, release = compiling.compile_rules, threading.Event(), threading.Event()

    def slowly(rules, grammar_vocabulary, wanted):
        if rules.content.schema == DIGITS:
            began.set()
            assert release.wait(30)
        return compile_rules(rules, grammar_vocabulary, wanted)

    monkeypatch.setattr(compiling, "compile_rules", slowly)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    sent = queue.SimpleQueue()
    input_processor = InputProcessor(new_tokenizer(), 64, sent.put)
    input_processor.take(Submit(1, asking(DIGITS)))
    assert began.wait(30)
    input_processor.take(Submit(2, asking({"type": "array"})))
    assert sent.get(timeout=30) == Answer(2, input_tokens=2)
    (sequence,) = input_processor.inbox.get_nowait()
    assert sequence.group.id == 2
    assert sequence.sampler.grammar_matcher is not None
    input_processor.take(Cancel(1))
    assert input_processor.inbox.get_nowait() == Cancel(1)
    release.set()
    assert sent.get(timeout=30).id == 1
    assert input_processor.inbox.empty()


def test_compiling_ends_with_its_request(monkeypatch):
    sent, checked, compiles = queue.SimpleQueue(), [], compiling._compiles
    input_processor = InputProcessor(new_tokenizer(), 64, sent.put)

    def cancel_at_the_third_check(value):
        checked.append(value)
        if len(checked) == 3:
            input_processor.take(Cancel(1))
        return compiles(value)

    monkeypatch.setattr(compiling, "_compiles", cancel_at_the_third_check)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    parts = [{"pattern": "^(?!a)"}, *({"const": number} for number in range(100))]
    input_processor.take(Submit(1, asking({"prefixItems": parts})))
    assert sent.get(timeout=30).id == 1
    assert len(checked) == 3
    assert input_processor.inbox.get_nowait() == Cancel(1)
    assert input_processor.inbox.empty()
