import time
from email.utils import formatdate

import pytest

from tokenrig.loadtest.exchange import Exchange, Fault
from tokenrig.loadtest.sender.messages import LastingRefusal
from tokenrig.loadtest.sender.refusals import RefusalCheck, pause_after


def reply(status, **headers):
    named = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    return Exchange(0, 1, status=status, headers=named)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after": "2"}, 2),
        ({"retry_after": "2", "retry_after_ms": "1500"}, 1.5),
        ({"retry_after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry_after": nonsense}, 0.1) for nonsense in ("", "soon", "-1", "nan", "inf")),
    ],
)
def test_retry_after_is_read_in_each_of_its_forms(headers, seconds):
    assert pause_after(reply(429, **headers)) == seconds


def test_retry_after_may_be_a_date():
    date = formatdate(time.time() + 1000, usegmt=True)
    assert 900 < pause_after(reply(429, retry_after=date)) <= 1000


CLOSED = Exchange(0, 1, fault=Fault("closed_early", ""))
NO_MODEL = Exchange(0, 1, status=500, body=b"model m not found")
EMPTY = Exchange(0, 1, status=200, body=b'{"status": "ok"}')
GOOD = Exchange(0, 1, status=200, body=b'{"choices": [{"text": "a"}]}')
VECTOR = Exchange(0, 1, status=200, body=b'{"data": [{"embedding": [0.25]}]}')


@pytest.mark.parametrize(
    ("answers", "hopeless"),
    [
        ([401], True),
        ([404, 500], True),
        ([400, 400, 400], True),
        ([400, 400], False),
        ([404, 404, GOOD], False),
        ([GOOD, 401], False),
        ([429, 500, 503] * 99, False),
        ([NO_MODEL], True),
        ([CLOSED, EMPTY] * 12, False),
        ([CLOSED, EMPTY] * 13, True),
        ([VECTOR] * 99, False),
    ],
)
def test_a_run_is_doubted_only_if_nothing_under_way_is_accepted(answers, hopeless):
    told = []
    trial = RefusalCheck(told.append, passed=False)
    for number in range(len(answers)):
        trial.began(number)
    for number, answer in enumerate(answers):
        trial.ended(number, reply(answer) if isinstance(answer, int) else answer)
    assert sum(isinstance(message, LastingRefusal) for message in told) == hopeless


def test_the_doubt_does_not_wait_for_requests_sent_after_the_refusal():
    told = []
    trial = RefusalCheck(told.append, passed=False)
    trial.began(0)
    trial.began(1)
    trial.ended(0, reply(401))
    trial.began(2)
    assert told == []
    trial.ended(1, reply(401))
    assert told[0].refusal.cause == "http_401"
