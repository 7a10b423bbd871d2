"""`response_format`."""

import json

import jsonschema
import openai
import pytest

from tests.conformance.features.calls import SCHEMAS
from tests.conformance.features.row import feature


@feature
def json_object(subject):
    """`response_format`: `json_object`"""
    (choice,) = subject.chat(response_format={"type": "json_object"}, max_tokens=30).choices
    assert choice.message.content.lstrip().startswith("{")
    assert choice.finish_reason == "length" or isinstance(json.loads(choice.message.content), dict)


@feature
def json_schema(subject):
    """`response_format`: `json_schema`"""
    for schema in (SCHEMAS["tide"], {"enum": ["yes", "no"]}):
        wanted = {"name": "answer", "schema": schema, "strict": True}
        reply = subject.chat(
            response_format={"type": "json_schema", "json_schema": wanted}, max_tokens=60
        )
        jsonschema.validate(json.loads(reply.choices[0].message.content), schema)


@feature
def guided_choice(subject):
    """`guided_choice`. Other servers' fields are honoured too, or refused by name"""
    choices = ["red", 'a "blue"/\\']
    guided = {"extra_body": {"guided_choice": choices}, "max_tokens": 20}
    assert subject.chat(**guided).choices[0].message.content in choices
    assert subject.complete(**guided).choices[0].text in choices
    assert subject.chat(extra_body={"n_predict": 2, "mirostat": 0}).usage.completion_tokens == 2
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        subject.chat(extra_body={"min_tokens": 3})
