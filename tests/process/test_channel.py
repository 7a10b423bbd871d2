import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.process.channel import Channel, FrameReader, frame


@given(st.lists(st.text("a满") | st.integers(0, 2**63) | st.none()), st.lists(st.integers(0, 60)))
def test_messages_survive_any_split(messages, cuts):
    data = b"".join(map(frame, messages))
    for edges in ([0, *sorted(cuts), None], range(len(data) + 1)):
        reader = FrameReader(str | int | None)
        pieces = (data[start:end] for start, end in itertools.pairwise(edges))
        assert [message for piece in pieces for message in reader.feed(piece)] == messages


def test_a_message_of_another_shape_is_refused():
    with pytest.raises(msgspec.ValidationError):
        FrameReader(int).feed(frame("text"))


def test_large_messages_from_several_threads_do_not_mix():
    messages = [letter * 2**20 for letter in "abcd"]
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(len(messages)) as threads, ours, theirs:
        ours.settimeout(60)
        threads.map(Channel(theirs).send, messages)
        received = itertools.islice(Channel(ours).receive(FrameReader(str)), len(messages))
        assert set(received) == set(messages)
