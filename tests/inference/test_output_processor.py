import math

import numpy as np
import pytest

from tests.inference.rig import ListedVocabulary, fake_rig, words
from tokenrig.core.events import Finish, Logprobs, Text
from tokenrig.core.requests import Generation
from tokenrig.inference.output_processor import OutputProcessor
from tokenrig.models.tokenizer import PromptTokenizer
from tokenrig.models.vocabulary import AddedToken

END, MARKER = b"</s>", b"<marker>"


def run(pieces, *, limit=100, new_text=False, word=b"a", **options):
    """The events that each piece releases, and the number of tokens counted."""
    known = [END, MARKER, word, *pieces]
    added = {"<marker>": AddedToken(1, special=True)}
    tokenizer = PromptTokenizer(ListedVocabulary(known, {0}, added), None, len(known))
    output = OutputProcessor(
        0, Generation((), **options), tokenizer, limit=limit, new_text=new_text
    )
    logits = np.zeros(len(known), np.float32)
    steps = [output.add(known.index(piece), logits) for piece in pieces]
    assert output.finished == any(isinstance(event, Finish) for event in steps[-1])
    return steps, output.count


def texts(steps):
    return ["".join(e.text for e in events if isinstance(e, Text)) for events in steps]


@pytest.mark.parametrize(
    ("stop", "pieces", "released", "matched"),
    [
        ("\n", [b"ok", b"!\n"], ["ok", "!"], "\n"),
        ("Ann:", [b"Ann", b"!", END], ["", "Ann!", ""], None),
        ("END", [b"the ", b"EN", END], ["the ", "", "EN"], None),
        ("END", [b"the E", b"N", b"D of it"], ["the ", "", ""], "END"),
        ("满", [b"x\xe6\xbb", b"\xa1y"], ["x", ""], "满"),
    ],
)
def test_text_is_held_only_while_it_might_be_a_stop_string(stop, pieces, released, matched):
    steps, _ = run(pieces, stop=(stop,))
    assert texts(steps) == released
    assert steps[-1][-1] == Finish(0, "stop", matched)


def test_the_limit_releases_what_was_held():
    steps, _ = run([b"the ", b"EN"], stop=("END",), limit=2)
    assert steps[-1] == [Text(0, "EN"), Finish(0, "length")]


def test_a_stop_string_in_the_last_allowed_token_is_a_stop():
    steps, _ = run([b"x."], stop=(".",), limit=1)
    assert steps == [[Text(0, "x"), Finish(0, "stop", ".")]]


def test_a_character_split_between_tokens_arrives_whole():
    assert run([b"\xe6\xbb", b"\xa1", END]) == ([[], [Text(0, "满")], [Finish(0, "stop")]], 2)


def test_a_character_cut_off_by_the_limit_is_dropped():
    steps, _ = run([b"x", b"\xe6\xbb"], limit=2)
    assert steps[-1] == [Finish(0, "length")]


def test_bytes_that_are_no_character_are_replaced_and_the_rest_kept():
    assert texts(run([b"\xe6", b"x\xff", b"y"])[0]) == ["", "\ufffdx\ufffd", "y"]


def test_special_tokens_are_counted_but_not_shown():
    steps, count = run([MARKER, END, b"x"], ignore_eos=True)
    assert (steps, count) == ([[], [], [Text(0, "x")]], 3)


@pytest.mark.parametrize(
    ("word", "new_text", "expected"),
    [(b" a", True, "x y"), (b" a", False, " x y"), (b"a", True, " x y")],
)
def test_only_a_chat_reply_loses_sentencepieces_leading_space(word, new_text, expected):
    steps, _ = run([MARKER, b" x", b" y"], word=word, new_text=new_text)
    assert "".join(texts(steps)) == expected


def test_logprobs_give_the_bytes_of_half_a_character():
    [[entry]], _ = run([b"\xf0\x9f"], top_logprobs=0)
    assert list(entry.chosen.piece) == [240, 159]
    assert (entry.chosen.logprob, entry.top) == (pytest.approx(math.log(1 / 4)), ())


def test_each_counted_token_has_one_logprobs_entry_ahead_of_its_text():
    steps, count = run(["é!".encode(), b"EN", b"x", END], top_logprobs=2, stop=("END",))
    entries = [event for events in steps for event in events if isinstance(event, Logprobs)]
    assert entries == [events[0] for events in steps[:count]]
    assert [(entry.offset, len(entry.top)) for entry in entries] == [(0, 2), (2, 2), (4, 2)]


def test_logprobs_are_the_models_own_whatever_steers_the_choice():
    steered = fake_rig().answer(words(5, 0), 1, temperature=0.2, logit_bias={9: 99}, top_logprobs=1)
    [[logits]], [entry] = steered.logits, steered.reply.choices[0].logprobs
    own = logits - np.logaddexp.reduce(logits)
    assert entry.chosen.piece == b"9,"
    assert [entry.chosen.logprob, entry.top[0].logprob] == pytest.approx([own[9], own.max()], 1e-4)
