import msgspec
import pytest

from tokenrig.core.requests import Conversation
from tokenrig.core.validation import locate, suggest


@pytest.mark.parametrize(
    ("document", "place", "problem"),
    [
        (5, "", "expected `object`, got `int`"),
        ({}, "messages", "a value is required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "a value is required"),
        ({"messages": [{"role": "Bot"}]}, "messages[0].role", "invalid enum value 'Bot'"),
    ],
)
def test_a_complaint_is_parted_into_place_and_problem(document, place, problem):
    with pytest.raises(msgspec.ValidationError) as complaint:
        msgspec.convert(document, Conversation)
    assert locate(complaint.value) == (place, problem)


def test_the_nearest_word_is_suggested_or_else_all():
    assert suggest("slot", ["slots", "threads"]) == "Did you mean 'slots'?"
    assert suggest("zzz", ["slots", "threads"]) == "Use one of: slots, threads."
