"""Streams with made-up stamps, from bytes to a level's figures."""

import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted_server import DONE, delta, event, usage
from tokenrig.loadtest.exchange import MS, Exchange, Fault, Sent
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.result import Counts, Settings
from tokenrig.store.records import Chunks

STOP = delta(finish="stop")
CUT = Fault("closed_early", "cut")


def exchange(*reads, status=200, fault=None, start=0, end=None):
    """Each read is a time in milliseconds since the start, and bytes."""
    body, stamps = b"", array("q")
    for time, data in reads:
        body += data
        stamps.extend([(start + time) * MS, len(body)])
    ended = (start + (reads[-1][0] if end is None else end)) * MS
    return Exchange(start * MS, ended, None, status, {}, body, stamps.tobytes(), fault)


def record_of(each, count_tokens=None, **settings):
    body = b'{"messages":[{"content":"one two"},{"content":[{"text":"three"}]}]}'
    sent = Sent(0, False, 0, 0, 0, 0, None, each.started, None, body, each)
    return RequestMeasurer(Settings(url="", model="m", **settings), count_tokens).measure(sent)


def sum_up(*exchanges, count_tokens=None, **settings):
    samples = Samples(record_of(each, count_tokens, **settings) for each in exchanges)
    return summarize(Settings(url="", model="m", **settings), 0, samples, ClientLoad())


def level_of(*reads, fault=None, **known):
    """Also checks that nothing depends on how the bytes were split."""
    level = sum_up(exchange(*reads, fault=fault), **known)
    bytewise = [(time, bytes([byte])) for time, data in reads for byte in data]
    assert sum_up(exchange(*bytewise, fault=fault), **known) == level
    return level


def words(text):
    return len(text.split())


@pytest.mark.parametrize(
    "early",
    [
        delta(None, role="assistant"),
        delta("", role="assistant"),
        event({"id": "", "choices": [], "prompt_filter_results": []}),
        b":\n\n: ping\n\n",
        b"data:\n\n",
        delta(tool_calls=[]),
        b"event: ping\ndata: 2026-01-01 10:00:00\n\n",
        b'event: ping\ndata: {"type": "ping"}\n\n',
    ],
)
def test_what_holds_no_text_is_not_timed(early):
    level = level_of((5, early), (300, delta("a")), (310, STOP + DONE))
    assert (level.ttft_ms.p50, level.chunks, level.latency_ms.p50) == (300, 1, 310)
    assert level.tpot_ms is level.chunk_gap_ms is None


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "hm"},
        {"reasoning_content": "hm"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
    ],
)
def test_reasoning_is_the_first_token_but_not_the_first_answer(fields):
    level = level_of((100, delta(**fields)), (900, delta("a") + DONE))
    assert (level.ttft_ms.p50, level.first_answer_ms.p50) == (100, 900)


def test_a_tool_call_is_an_answer():
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": ""}}
    assert level_of((70, delta(tool_calls=[call])), (90, DONE)).first_answer_ms.p50 == 70


def test_tpot_is_for_each_token_and_the_gap_for_each_chunk():
    four = delta(" w x y z")
    level = level_of((100, delta("a")), (140, four), (180, four), (200, usage(5, 9) + DONE))
    assert (level.tpot_ms.p50, level.chunk_gap_ms.p50) == (10, 40)
    assert (level.input_tokens, level.output_tokens, level.token_source) == (5, 9, "usage")
    assert level.cached_tokens is None


def test_a_first_chunk_known_to_hold_several_tokens_counts_as_them():
    rest = [(140, delta(" e f")), (150, usage(5, 6) + DONE)]
    assert level_of((100, delta("a b c d")), *rest, count_tokens=words).tpot_ms.p50 == 20
    running = event({"choices": [{"text": "a b c d"}], "usage": {"completion_tokens": 4}})
    assert level_of((100, running), *rest).tpot_ms.p50 == 20


@pytest.mark.parametrize("counts", [b"", usage(0, 0)])
def test_without_usage_the_tokenizer_counts_the_whole_text_or_else_chunks_are_counted(counts):
    reads = [(1, delta("a b")), (2, delta("b c d")), (3, counts + DONE)]
    level = level_of(*reads, count_tokens=words)
    assert (level.input_tokens, level.output_tokens, level.token_source) == (3, 4, "tokenizer")
    level = level_of(*reads)
    assert (level.input_tokens, level.output_tokens, level.token_source) == (None, 2, "chunks")


def test_a_level_names_its_least_sure_source_of_counts():
    cached = usage(5, 9, prompt_tokens_details={"cached_tokens": 4})
    level = sum_up(exchange((1, delta("a") + cached + DONE)), exchange((1, delta("a") + DONE)))
    assert (level.token_source, level.output_tokens) == ("chunks", 10)
    assert (level.input_tokens, level.cached_tokens) == (None, 4)


def test_a_chunk_is_timed_when_its_last_byte_comes():
    data = delta("a 满")
    for place in range(1, len(data)):
        reads = exchange((10, data[:place]), (20, data[place:] + DONE))
        level = sum_up(reads, count_tokens=len)
        assert (level.ttft_ms.p50, level.output_tokens) == (20, 3)


@pytest.mark.parametrize(
    "reads",
    [
        [(10, b"id: 1\ndata:" + delta("a")[6:]), (20, DONE)],
        [(10, delta("a")[6:-1]), (20, STOP[6:-2])],
        [(10, delta("a")), (20, STOP)],
        [(10, delta("a")), (20, b"data: [DONE]")],
    ],
)
def test_unusual_but_whole_streams_succeed(reads):
    level = level_of(*reads)
    assert (level.ttft_ms.p50, level.latency_ms.p50) == (10, 20)


def test_the_reply_ends_at_done_whatever_the_connection_does_next():
    level = sum_up(exchange((10, delta("a")), (20, DONE), end=900, fault=CUT))
    assert level.latency_ms.p50 == 20


@pytest.mark.parametrize(
    ("rest", "fault", "cause"),
    [
        (event({"error": {"message": "x"}}) + DONE, None, "stream_error"),
        (event({"error": "x"})[:-2], CUT, "stream_error"),
        (b'event: error\ndata: {"message": "x"}\n\n' + DONE, None, "stream_error"),
        (b"data: broke\nevent: error\n\n" + DONE, None, "stream_error"),
        (b'error: {"code": 500}\n\n' + DONE, None, "stream_error"),
        (delta(finish="abort") + DONE, None, "stream_error"),
        (delta(finish="content_filter") + DONE, None, "content_filter"),
        (b"data: oops\n\n" + DONE, None, "malformed_reply"),
        (delta("b"), None, "closed_early"),
        (delta("b")[:20], None, "closed_early"),
        (STOP, CUT, "closed_early"),
        (delta("b")[:20], Fault("stalled", ""), "stalled"),
    ],
)
def test_a_stream_that_goes_wrong_fails_by_name_and_enters_no_figure(rest, fault, cause):
    level = level_of((10, delta("a")), (20, rest), fault=fault)
    assert (level.requests, level.errors) == (Counts(failed=1), {cause: 1})
    assert level.ttft_ms is level.latency_ms is level.token_source is None
    assert level.output_tokens == level.chunks == level.output_tokens_per_s == 0


@pytest.mark.parametrize("body", [b"", DONE, b'{"status": "ok"}', b"hello"])
def test_a_reply_with_nothing_in_it_is_no_success(body):
    assert sum_up(exchange((10, body))).errors == {"empty_reply": 1}


def test_a_model_that_stops_at_once_succeeds_with_no_ttft():
    level = level_of((10, STOP + usage(5, 0) + DONE))
    assert (level.requests.ok, level.ttft_ms, level.token_source) == (1, None, "usage")


def test_a_cancelled_request_is_not_a_failure():
    level = level_of((10, delta("a")), fault=Fault("cancelled", ""))
    assert (level.requests, level.errors, level.ttft_ms) == (Counts(cancelled=1), {}, None)


def test_refusals_are_counted_by_status_and_take_time_but_have_no_latency():
    good = exchange((1000, delta("a") + usage(5, 10) + DONE))
    level = sum_up(*[good] * 8, *[exchange((5, b"{}"), status=429, start=1995)] * 2)
    assert (level.requests, level.errors) == (Counts(8, 2), {"http_429": 2})
    assert (level.latency_ms.min, level.duration_s) == (1000, 2)
    assert (level.requests_per_s, level.output_tokens_per_s) == (4, 40)


@pytest.mark.parametrize("stream", [True, False])
def test_a_whole_reply_has_a_latency_and_no_ttft(stream):
    body = {"choices": [{"message": {"content": "a b"}}], "usage": {"completion_tokens": 2}}
    data = json.dumps(body, indent=2).encode()
    level = level_of((40, data[:30]), (50, data[30:]), stream=stream)
    assert (level.latency_ms.p50, level.output_tokens) == (50, 2)
    assert level.ttft_ms is level.first_answer_ms is level.tpot_ms is None


def test_a_whole_reply_without_usage_has_no_token_count():
    level = level_of((50, b'{"choices": [{"text": "a b"}]}'), stream=False)
    assert level.output_tokens is level.output_tokens_per_s is level.chunks is None


def test_chunks_that_come_in_one_read_are_merged():
    level = level_of((10, delta("a")), (20, delta("b") + delta("c")), (30, delta("d") + DONE))
    assert level.client.merged_share == 0.25


def test_every_chunk_is_kept_even_of_a_request_that_failed():
    call = {"index": 0, "function": {"name": "f", "arguments": "{"}}
    reads = (10, delta(reasoning="hm")), (20, delta("a b")), (35, delta(tool_calls=[call]))
    record = record_of(exchange(*reads, fault=CUT), words)
    assert record.outcome == "closed_early"
    assert record.chunks == Chunks(
        [10_000, 20_000, 35_000], ["", "a b", ""], ["hm", "", ""], ["", "", "f{"], [1, 2, 1]
    )
    assert (record.longest_gap_ms, record.characters) == (15, 7)


def test_the_servers_timings_split_ttft():
    timings = event({"choices": [], "timings": {"queue_ms": 60, "prefill_ms": 30}})
    level = level_of((100, delta("a")), (110, timings + DONE))
    assert (level.queue_ms.p50, level.prefill_ms.p50, level.ttft_rest_ms.p50) == (60, 30, 10)


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (b'{"data": [{"embedding": [0.5, 1]}], "usage": {"prompt_tokens": 4}}', "ok"),
        (b'{"data": [{"embedding": "AACAPw=="}]}', "ok"),
        (b'{"data": []}', "empty_reply"),
        (b'{"data": [{"embedding": null}]}', "empty_reply"),
        (b'{"error": "no"}', "stream_error"),
        (b'{"data": [{"embedding": [0.5', "malformed_reply"),
    ],
)
def test_an_embedding_succeeds_only_with_a_vector(body, outcome):
    assert record_of(exchange((10, body)), endpoint="embeddings", stream=False).outcome == outcome


pieces = [
    delta("a"),
    delta(reasoning="r"),
    STOP,
    usage(1, 2),
    DONE,
    b"{",
    b"data: ",
    b"\n",
    b"\xff",
]


@given(st.lists(st.sampled_from(pieces), min_size=1), st.sampled_from([None, CUT]))
def test_any_reply_is_counted_once_and_has_no_negative_time(stream, fault):
    level = sum_up(exchange(*enumerate(stream, 1), fault=fault))
    assert level.requests.total == 1
    assert all(times.min >= 0 for times in (level.ttft_ms, level.tpot_ms) if times)


def test_groqs_usage_and_reasoning_counted_only_in_the_total_are_output():
    counts = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 107}
    for last in (event({"usage": counts}), event({"x_groq": {"usage": counts}})):
        level = level_of((10, delta("a")), (20, delta("b") + last + DONE))
        assert (level.input_tokens, level.output_tokens, level.reasoning_tokens) == (5, 102, 100)
        assert level.token_source == "usage"


def stopped_at(stop_ms, starts_ms, reads, **settings):
    """Requests that are all served alike, of which those not over at `stop_ms` are cancelled."""
    exchanges = []
    for start in starts_ms:
        came = [(time, data) for time, data in reads if start + time <= stop_ms]
        cut = {"fault": Fault("cancelled", ""), "end": stop_ms - start} if came != reads else {}
        exchanges.append(exchange(*came, start=start, status=200 if came else None, **cut))
    return sum_up(*exchanges, **settings)


@pytest.mark.parametrize("tokens_a_chunk", [1, 4])
def test_a_stopped_level_has_the_rate_at_which_the_server_worked(tokens_a_chunk):
    reads = [(100 * n, delta(" a" * tokens_a_chunk)) for n in range(1, 11)]
    reads.append((1000, usage(5, 10 * tokens_a_chunk) + DONE))
    level = stopped_at(2700, sorted([0, 1000, 2000] * 4), reads, slo=("latency_p50<2s",))
    assert (level.requests, level.output_tokens) == (Counts(8, 0, 4), 80 * tokens_a_chunk)
    assert level.output_tokens_per_s == pytest.approx(40 * tokens_a_chunk)
    assert level.requests_per_s == level.goodput_per_s == pytest.approx(4)


def test_a_level_stopped_before_any_reply_ended_has_the_tokens_that_came():
    level = stopped_at(500, [0, 0], [(100 * n, delta(" a")) for n in range(1, 11)])
    assert (level.output_tokens_per_s, level.requests_per_s) == (20, 0)


WHOLE = b'{"choices": [{"text": "a"}], "usage": {"completion_tokens": 10}}'


def test_unstreamed_requests_count_by_how_far_they_had_come():
    level = stopped_at(2700, sorted([0, 1000, 2000] * 4), [(1000, WHOLE)], stream=False)
    assert (level.requests_per_s, level.output_tokens_per_s) == pytest.approx((4, 40))


def test_unstreamed_requests_that_were_queued_or_stuck_count_for_nothing():
    def cancelled(start):
        return exchange(status=None, fault=Fault("cancelled", ""), start=start, end=2050 - start)

    # Eight users share a server that answers one request every 100 ms.
    starts = [0] * 8 + list(range(100, 2001, 100))
    served = [exchange((100 * n - s, WHOLE), start=s) for n, s in enumerate(starts[:20], 1)]
    level = sum_up(cancelled(0), *served, *map(cancelled, starts[20:]), stream=False)
    assert level.requests_per_s == pytest.approx(10)
