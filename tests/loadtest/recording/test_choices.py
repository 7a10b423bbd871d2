"""Several choices in one stream, each made at one token every 20 ms."""

import pytest

from tests.loadtest.recording.test_measurement import exchange, record_of, words
from tests.support.scripted_server import DONE, event, usage
from tokenrig.loadtest.recording.reply_reader import Reply


def streamed(lengths, *, together, ending):
    """With `together`, the choices of a step share an event."""
    reads = []
    for step in range(max(lengths)):
        choices = [
            {
                "index": index,
                "delta": {"content": f" w{index}"},
                "finish_reason": "stop" if step == length - 1 else None,
            }
            for index, length in enumerate(lengths)
            if step < length
        ]
        groups = [choices] if together else [[choice] for choice in choices]
        reads += [
            (20 * (step + 1) + i, event({"choices": group})) for i, group in enumerate(groups)
        ]
    return exchange(*reads, (reads[-1][0], ending + DONE))


@pytest.mark.parametrize("count_tokens", [None, words])
@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("lengths", [(10, 10, 10, 10), (30, 5, 1)])
def test_tpot_is_that_of_one_choice(lengths, together, counted, count_tokens):
    ending = usage(5, sum(lengths)) if counted else b""
    record = record_of(streamed(lengths, together=together, ending=ending), count_tokens)
    assert record.tpot_ms == pytest.approx(20)


def test_the_choices_texts_are_kept_apart():
    choices = Reply(streamed((2, 3), together=False, ending=b"")).choices()
    texts = ["".join(chunk.text for chunk in choice.chunks) for choice in choices]
    assert texts == [" w0 w0", " w1 w1 w1"]
