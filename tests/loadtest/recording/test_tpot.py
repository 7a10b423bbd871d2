"""Every stream here is made at one token every 20 ms, whatever it shows of them."""

import random

import pytest

from tests.loadtest.recording.test_measurement import exchange, level_of, record_of, words
from tests.support.scripted_server import DONE, delta, event, usage

WORD, BLANK, SILENT = delta(" word"), delta(""), b""
LENGTH, STOP = delta(finish="length"), delta(finish="stop")
THOUGHT = delta(reasoning=" hmm")
SUMMARY = "I weigh both of the options"


def tpot(steps, *ending, late_ms=0, count_tokens=None, **settings):
    """Each step takes one token's time. The ending comes with the last, or `late_ms` after it."""
    reads = [(20 * place, data) for place, data in enumerate(steps, 1) if data]
    reads.append((20 * len(steps) + late_ms, b"".join(ending)))
    record = record_of(exchange(*reads), count_tokens, **settings)
    assert record.outcome == "ok"
    return record.tpot_ms


def reasoned(output, reasoning):
    return usage(5, output, completion_tokens_details={"reasoning_tokens": reasoning})


@pytest.mark.parametrize("late_ms", [0, 900])
@pytest.mark.parametrize("count_tokens", [None, words])
@pytest.mark.parametrize(
    "steps",
    [
        [WORD] * 10 + [BLANK] * 30,
        [BLANK] * 30 + [WORD] * 10,
        [WORD, BLANK, BLANK, BLANK] * 10,
        [WORD] * 10 + [SILENT] * 30,
        [SILENT] * 60 + [WORD] * 10,
        [WORD] * 10 + [delta(None)] * 30,
        [WORD] * 10 + [delta("", role="assistant")] * 30,
        [WORD] * 10 + [event({"choices": [{"text": ""}]})] * 30,
        [WORD] * 10 + [SILENT],
        [WORD] + [SILENT, SILENT, delta(" w x y")] * 10,
    ],
)
def test_tokens_that_show_no_text_do_not_shorten_it(steps, count_tokens, late_ms):
    ending = STOP, usage(5, len(steps)), DONE
    assert tpot(steps, *ending, late_ms=late_ms, count_tokens=count_tokens) == pytest.approx(20)


def test_any_mix_of_text_and_empty_chunks_gives_the_pace():
    chance = random.Random(0)
    for _ in range(200):
        steps = [WORD, *chance.choices([WORD, BLANK], [chance.random(), 0.5], k=30)]
        chance.shuffle(steps)
        assert tpot(steps, LENGTH, usage(5, 31), DONE) == pytest.approx(20)


@pytest.mark.parametrize("counts", [usage(5, 10), b""])
def test_empty_chunks_that_the_usage_has_no_tokens_for_are_keep_alives(counts):
    assert tpot([BLANK] * 9 + [WORD] * 10 + [BLANK] * 30, STOP, counts, DONE) == 20


def test_chunks_of_several_tokens_and_no_spaces_go_by_the_usage():
    steps = [delta("", role="assistant"), delta("满")] + [SILENT, SILENT, delta("满满满")] * 10
    assert tpot(steps, LENGTH, usage(5, 31), DONE) == 20


@pytest.mark.parametrize("text", ["你好世界你好世界你好", "3141592653", "x[i]+=f(j)", "qZx7Kp0vRw"])
def test_a_first_chunk_without_spaces_has_its_share_of_the_usage(text):
    assert tpot(([SILENT] * 9 + [delta(text)]) * 3, STOP, usage(5, 30), DONE) == 20


@pytest.mark.parametrize(
    "thinking",
    [[SILENT] * 30, ([SILENT] * 32 + [delta(reasoning=SUMMARY)]) * 3],
    ids=["hidden", "summarized"],
)
def test_reasoning_with_no_count_is_noticed_by_the_words_that_are_shown(thinking):
    steps = thinking + [delta(" something")] * 10
    assert tpot(steps, STOP, usage(5, len(steps)), DONE) == 20


def test_there_is_none_if_neither_the_usage_nor_the_words_can_count_the_chunks():
    steps = [SILENT] * 200 + ([SILENT] * 9 + [delta("满" * 10)]) * 3
    assert tpot(steps, STOP, usage(5, 230), DONE) is None


def test_tokens_that_came_with_the_first_chunk_were_not_timed():
    assert tpot([WORD * 10] + [WORD] * 10, LENGTH, usage(5, 20), DONE) == 20
    assert level_of((200, WORD * 10), (201, LENGTH + usage(5, 10) + DONE)).tpot_ms is None
    assert tpot([delta("满" * 40), BLANK], LENGTH, usage(5, 40), DONE) is None


@pytest.mark.parametrize(
    "thinking",
    [
        [SILENT] * 200,
        [BLANK] * 200,
        [THOUGHT] * 200,
        [SILENT] * 150 + [delta(reasoning=SUMMARY)] * 2 + [SILENT] * 48,
        [SILENT] * 198 + [delta(f"<thought>{SUMMARY}"), delta("</thought>")],
    ],
)
@pytest.mark.parametrize(
    "counts",
    [
        reasoned(210, 200),
        reasoned(10, 200),
        usage(5, 10, total_tokens=215),
        event(
            {
                "x_groq": {
                    "usage": {"prompt_tokens": 5, "completion_tokens": 10, "total_tokens": 215}
                }
            }
        ),
    ],
)
def test_reasoning_counts_only_if_it_was_streamed_whole(thinking, counts):
    assert tpot(thinking + [WORD] * 10, STOP, counts, DONE) == pytest.approx(20)


def test_a_reply_of_reasoning_alone_has_one_unless_that_is_a_summary():
    ending = LENGTH, reasoned(100, 100), DONE
    assert tpot([THOUGHT] * 100, *ending) == 20
    assert tpot([THOUGHT] + [SILENT, SILENT, delta(reasoning="满满满")] * 33, *ending) == 20
    assert tpot([SILENT] * 98 + [delta(reasoning=SUMMARY)] * 2, *ending) is None


def typed(kind, **fields):
    return event({"type": kind, **fields})


def responses(thinking_tokens):
    counts = {"output_tokens": 110, "output_tokens_details": {"reasoning_tokens": thinking_tokens}}
    summary = typed("response.reasoning_summary_text.delta", delta=SUMMARY)
    steps = [summary] * 5 + [SILENT] + [typed("response.output_text.delta", delta=" word")] * 10
    return steps, typed("response.completed", response={"usage": counts})


def messages(thinking_tokens):
    def part(**fields):
        return typed("content_block_delta", delta=fields)

    counts = {"output_tokens": 110, "output_tokens_details": {"thinking_tokens": thinking_tokens}}
    steps = (
        [part(thinking=SUMMARY)] * 5 + [part(type="signature_delta")] + [part(text=" word")] * 10
    )
    end = typed("message_delta", delta={"stop_reason": "end_turn"}, usage=counts)
    return steps, end + typed("message_stop")


@pytest.mark.parametrize("api", [responses, messages])
def test_beside_a_summary_the_answer_needs_a_count_from_the_server_or_a_tokenizer(api):
    endpoint = api.__name__
    assert tpot(*api(100), endpoint=endpoint) == 20
    assert tpot(*api(None), endpoint=endpoint, count_tokens=words) == 20
    assert tpot(*api(None), endpoint=endpoint) is None
