"""Reasoning, on a model whose template opens it."""

import json

from tests.conformance.features.row import feature, refusal


def think(subject, **options):
    return subject.chat(model="think", max_tokens=30, **options)


@feature
def reasoning_content(subject):
    """`reasoning_content`, with its token count"""
    reply = think(subject, stop="know")
    message, usage = reply.choices[0].message, reply.usage
    assert (message.reasoning_content, message.content) == ("I know this.", "Paris")
    assert 4 <= usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    deltas = [chunk.choices[0].delta for chunk in think(subject, stream=True)]
    assert "".join(getattr(d, "reasoning_content", None) or "" for d in deltas) == "I know this."
    assert "".join(delta.content or "" for delta in deltas) == "Paris"


@feature
def reasoning_first(subject):
    """Free reasoning before constrained output"""
    wanted = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    reply = think(subject, response_format={"type": "json_schema", "json_schema": wanted})
    assert reply.choices[0].message.reasoning_content
    assert json.loads(reply.choices[0].message.content) in ("yes", "no")
    message = think(subject, extra_body={"guided_choice": ["yes", "no"]}).choices[0].message
    assert message.reasoning_content
    assert message.content in ("yes", "no")


@feature
def reasoning_effort(subject):
    """`reasoning_effort`, and a 400 if the template has no switch"""
    off, on = (think(subject, reasoning_effort=e).choices[0].message for e in ("none", "high"))
    assert (bool(off.content), getattr(off, "reasoning_content", None)) == (True, None)
    assert on.reasoning_content
    assert "reasoning_effort" in refusal(subject.chat, reasoning_effort="high").message
