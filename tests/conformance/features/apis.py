"""The other APIs, and prompt scoring."""

import math

import pytest

from tests.conformance.features.generation import COUNTING, FIVE, FIVE_CHANCE
from tests.conformance.features.row import feature
from tests.conformance.subjects import QUESTION, QUESTION_TOKENS


@feature
def responses(subject):
    """`/v1/responses`, whatever effort it asks for"""
    asked = {"model": "chat", "input": QUESTION, "temperature": 0, "max_output_tokens": 4}
    whole = subject.client.responses.create(**asked, reasoning={"effort": "high"})
    assert whole.output_text == subject.chat(max_tokens=4).choices[0].message.content
    assert (whole.status, whole.reasoning.effort) == ("incomplete", None)
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (QUESTION_TOKENS, 4)
    *_, last = subject.client.responses.create(**asked, stream=True)
    assert last.response.output_text == whole.output_text


@feature
def messages(subject):
    """`/v1/messages`, with thinking"""
    turns = [{"role": "user", "content": QUESTION}]
    options = {"max_tokens": 24, "extra_body": {"temperature": 0}}
    with subject.server.anthropic().messages.stream(model="think", messages=turns, **options) as s:
        thinking, text = s.get_final_message().content
    said = subject.chat(model="think", max_tokens=24).choices[0].message
    assert (thinking.thinking, text.text) == (said.reasoning_content, said.content)


@feature
def scoring(subject):
    """`echo` with logprobs, and `max_tokens: 0`"""
    text = "one, two, three, four, five"
    for prompt, limit in ((text, 0), ([*COUNTING, FIVE], 1), (text, 1)):
        (choice,) = subject.complete(prompt, echo=True, logprobs=1, max_tokens=limit).choices
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == text + "," * limit
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert math.exp(scores.token_logprobs[8]) == pytest.approx(FIVE_CHANCE, abs=0.05)
        assert (scores.tokens[8], scores.text_offset[8]) == (" five", text.index(" five"))
