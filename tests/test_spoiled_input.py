"""Short runs of the fuzz cases that benchmarks.harsh_readers and benchmarks.harsh_api use."""

import contextlib
import json
import random
from itertools import islice

import pytest

from tests.support.fuzzing.mutants import field_by_field
from tests.support.fuzzing.readers import datasets, streams, tool_calls
from tests.support.fuzzing.valid_bodies import BODIES
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.protocol.anthropic.request import MessagesRequest
from tokenrig.protocol.body import BodyDecoder
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.completions import CompletionRequest
from tokenrig.protocol.responses.request import ResponseRequest

SHAPES = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponseRequest,
    "/v1/messages": MessagesRequest,
}


@pytest.mark.parametrize(("reader", "count"), [(streams, 1000), (tool_calls, 300), (datasets, 300)])
def test_a_reader_fails_only_with_our_own_errors(reader, count):
    with contextlib.closing(reader(random.Random(0))) as cases:
        assert len([read() for read in islice(cases, count)]) == count


@pytest.mark.parametrize("path", SHAPES)
def test_a_body_with_one_odd_field_is_taken_or_refused_in_words(path):
    decoder, taken, refusals = BodyDecoder(64), 0, []
    for _, mutant in (m for route, body in BODIES if route == path for m in field_by_field(body)):
        try:
            body, extra = decoder.decode(json.dumps(mutant).encode(), SHAPES[path])
            body.generation(Limits(), extra)
            taken += 1
        except InvalidInput as refusal:
            refusals.append(refusal)
    assert taken
    assert refusals
    assert [r.message for r in refusals if not (r.param or "not valid JSON" in r.message)] == []
