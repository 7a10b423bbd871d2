import pytest

from tokenrig.chat_format.argument_types import ANY, argument_kinds

DEFINITIONS = {"a/b": {"type": "object"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        ({"type": "integer"}, {"number"}),
        ({"type": "string", "nullable": True}, {"string", "null"}),
        ({"enum": ["1", 1]}, {"string", "number"}),
        ({"const": None}, {"null"}),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, {"array", "null"}),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {}]}, {"object"}),
        ({"$ref": "#/$defs/loop"}, ANY),
        ({"$ref": "other.json"}, ANY),
        ({"type": [{}], "enum": 3, "anyOf": "x"}, ANY),
        (True, ANY),
    ],
)
def test_the_kinds_of_a_property(schema, kinds):
    assert argument_kinds({"$defs": DEFINITIONS, "properties": {"k": schema}}, "k") == kinds


def test_a_property_is_found_in_alternatives_and_by_reference():
    inner = {"properties": {"k": {"type": "string"}}}
    assert argument_kinds({"oneOf": [inner, {"properties": {}}]}, "k") == {"string"}
    assert argument_kinds({"$ref": "#/$defs/in", "$defs": {"in": inner}}, "k") == {"string"}
    assert argument_kinds({"additionalProperties": {"type": "boolean"}}, "k") == {"boolean"}
    assert argument_kinds(None, "k") == ANY
