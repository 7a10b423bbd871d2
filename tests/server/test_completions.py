import functools

import openai
import pytest
from openai.types import Completion

from tests.support.smol import SMOL

COUNTING, DAYS = "one, two, three, four,", "Monday, Tuesday, Wednesday,"


@pytest.fixture(scope="module")
def complete(server):
    return functools.partial(server.client().completions.create, model=SMOL, temperature=0)


@pytest.fixture(scope="module")
def tokenize(server):
    return lambda text: server.ask("/tokenize", {"prompt": text}).json()["tokens"]


def test_a_text_is_continued_for_sixteen_tokens(complete):
    reply = complete(prompt=COUNTING)
    assert reply.choices[0].text.startswith(" five, six")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_every_shape_of_prompt_is_read(complete, tokenize):
    def texts(prompt, **options):
        return [choice.text for choice in complete(prompt=prompt, max_tokens=1, **options).choices]

    assert texts(tokenize(COUNTING)) == [" five"]
    assert texts([tokenize(DAYS), tokenize(COUNTING)]) == [" Thursday", " five"]
    assert texts([COUNTING, DAYS], n=2) == [" five", " five", " Thursday", " Thursday"]


def test_usage_comes_last_and_only_when_asked_for(complete, tokenize):
    options = {"prompt": tokenize(COUNTING)[:3], "max_tokens": 2, "stream": True}
    assert all(len(chunk.choices) == 1 and not chunk.usage for chunk in complete(**options))
    *chunks, last = complete(stream_options={"include_usage": True}, **options)
    assert all(len(chunk.choices) == 1 and not chunk.usage for chunk in chunks)
    assert last.choices == []
    usage = last.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 2, 5)


def test_a_stream_joins_to_the_whole_reply(complete):
    options = {"prompt": COUNTING, "stop": "seven"}
    streamed = "".join(chunk.choices[0].text for chunk in complete(stream=True, **options))
    assert streamed == complete(**options).choices[0].text == " five, six, "


def test_logprobs_have_the_legacy_shape(server):
    body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 3, "logprobs": 2}
    reply = Completion.model_validate(server.ask("/v1/completions", body).json(), strict=True)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens == [" five", ",", " six"]
    assert logprobs.text_offset == [0, 5, 6]
    assert [len(top) for top in logprobs.top_logprobs] == [2, 2, 2]
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


@pytest.mark.parametrize("option", [{"prompt": [1, 49152]}, {"logit_bias": {49152: 1}}])
def test_a_token_that_the_model_lacks_is_refused(complete, option):
    with pytest.raises(openai.BadRequestError, match="0 to 49151") as refusal:
        complete(**{"prompt": "a"} | option)
    assert [refusal.value.param] == list(option)


def test_an_empty_prompt_is_refused(complete):
    with pytest.raises(openai.BadRequestError, match="empty"):
        complete(prompt="")
