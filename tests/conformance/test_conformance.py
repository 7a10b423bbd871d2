import json
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from tests.conformance.features import FEATURES
from tests.conformance.features.row import Missing, reported
from tests.conformance.table import DIFFERENCES, PAGE, Absent, PassedOn, Refused, with_table


def assert_conforms(subject, check, difference):
    match difference:
        case None:
            check(subject)
        case Refused(words):
            with pytest.raises(openai.BadRequestError) as raised:
                check(subject)
            assert words in raised.value.body["message"]
        case PassedOn(words):
            # The model behind the provider refuses it, and that refusal must come back.
            with pytest.raises(openai.BadRequestError) as raised:
                check(subject)
            assert raised.value.code == "unsupported_parameter"
            assert words in json.dumps(subject.provider.requests[-1].body)
        case Absent(words):
            with pytest.raises(Missing) as raised:
                check(subject)
            assert str(raised.value) == words
        case other:
            pytest.skip(other.__doc__)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("check", FEATURES, ids=lambda check: check.__name__)
def test_an_engine_does_what_the_table_says(engine, subject, check):
    assert_conforms(subject, check, DIFFERENCES[engine].get(check.__name__))


@pytest.mark.parametrize(
    ("field", "failure"),
    [("present", pytest.fail.Exception), ("also_absent", AssertionError), ("typo", AttributeError)],
)
def test_a_row_marked_absent_fails_unless_that_very_field_is_missing(field, failure):
    reply = SimpleNamespace(present=1, absent=None, also_absent=None)
    assert_conforms(reply, partial(reported, field="absent"), Absent("absent"))
    with pytest.raises(failure):
        assert_conforms(reply, partial(reported, field=field), Absent("absent"))


def test_the_docs_hold_the_table():
    page = PAGE.read_text()
    assert page == with_table(page), "Run: python -m tests.conformance.table"


def test_every_difference_is_of_a_feature():
    named = {name for differences in DIFFERENCES.values() for name in differences}
    assert named <= {check.__name__ for check in FEATURES}
