import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.protocol.sse import KEEPALIVE, EventDecoder, EventTooLarge, encode_event


def decode(pieces, **options):
    decoder = EventDecoder(**options)
    return [event for piece in pieces for event in decoder.feed(piece)] + decoder.finish()


def cut(data, places):
    bounds = [0, *sorted(places), len(data)]
    return [data[bounds[i] : bounds[i + 1]] for i in range(len(bounds) - 1)]


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\n\ndata: b\n\n", [b"a", b"b"]),
        (b"data: a\r\n\r\ndata: b\r\rdata: c\n\r\n", [b"a", b"b", b"c"]),
        (b'id: 1\ndata:{"a":1}\n\n', [b'{"a":1}']),
        (b"event: message\nretry: 5\ndata: a\n\n", [b"a"]),
        (b":\n\n: ping\n\n" + KEEPALIVE + b"data: a\n\n", [b"a"]),
        (b"data: a\r\n: between\r\ndata\r\ndata: b\r\n\r\n", [b"a\n\nb"]),
        (b"data:  two spaces \n\n", [b" two spaces "]),
        (b"\xef\xbb\xbfdata: a\n\n", [b"a"]),
        ("data: a\u2028b\x85c\x0bd\x0c满\n\n".encode(), ["a\u2028b\x85c\x0bd\x0c满".encode()]),
        (b"database: a\n\n", []),
        (b'{"a":1}\n{"a":2}', [b'{"a":1}', b'{"a":2}']),
        (b"data: a\n\ndata: [DONE]", [b"a", b"[DONE]"]),
    ],
)
def test_a_stream_gives_the_same_events_wherever_it_is_split(stream, events):
    assert decode(cut(stream, range(len(stream)))) == events
    for place in range(len(stream) + 1):
        assert decode(cut(stream, [place])) == events


def test_an_event_is_given_as_soon_as_it_ends():
    decoder = EventDecoder()
    assert decoder.feed(b"data: a\r") == []
    assert decoder.feed(b"\r") == [b"a"]


@pytest.mark.parametrize("stream", [b"data: " + b"x" * 99, b"data: x\n" * 20, b"{" * 99 + b"\n"])
def test_an_oversized_event_is_refused_before_it_ends(stream):
    with pytest.raises(EventTooLarge):
        EventDecoder(limit=50).feed(stream)


def test_the_limit_is_for_each_event_not_for_the_stream():
    assert len(decode([b"data: x\n\n" * 100], limit=50)) == 100


places = st.lists(st.integers(0, 80), max_size=8)
fragments = [b"data", b":", b" ", b"\r", b"\n", b"{", b"x", b"\xef\xbb\xbf", b"data: a\n\n"]
fragments += [b"event: ping\n", b"event:", b"error"]


@given(st.lists(st.sampled_from(fragments), max_size=30).map(b"".join), places)
def test_splitting_never_changes_what_any_bytes_mean(stream, places):
    assert decode(cut(stream, places)) == decode([stream])


@given(st.lists(st.binary(max_size=9).map(lambda b: b.translate(None, b"\r\n"))), places)
def test_what_is_encoded_is_decoded(events, places):
    assert decode(cut(b"".join(map(encode_event, events)), places)) == events
