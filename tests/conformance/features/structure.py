"""`response_format`."""

import json

import jsonschema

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
