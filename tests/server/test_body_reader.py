import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.server.body_reader import count_items

TEXTS = st.text('"\\[]{},a', max_size=5)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)


def items_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(items_in, value.values()))
    return 1 + sum(map(items_in, value)) if isinstance(value, list) else isinstance(value, str)


@settings(max_examples=60)
@given(VALUES)
def test_items_are_counted_exactly_at_the_limit_whatever_the_strings_hold(value):
    document, count = json.dumps(value).encode(), items_in(value)
    assert count_items(document, count) == count
    assert count_items(document, count - 1) > count - 1
