"""Clients that leave, wait or are turned away, against a real server with a single slot."""

import json

import pytest

from tests.support.server import Server, answer_on, wait_until
from tests.support.smol import SMOL

CONFIG = f"""
[server]
keepalive = 0.2

[limits]
waiting_requests = 1

[models.solo]
source = "{SMOL}"
slots = 1
"""
# Minutes of work, which leave this prompt in the cache.
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "n": 128}


@pytest.fixture(scope="module")
def solo(smol):
    with Server("solo", config=CONFIG) as server:
        yield server


def begin(server, prompt, **options):
    """Returns once the server has accepted the request."""
    connection = server.send("/v1/completions", {"prompt": prompt, "stream": True} | options)
    response = connection.getresponse()
    assert response.status == 200
    return connection, response


def occupy(server):
    connection, response = wait_until(lambda: try_to_begin(server))
    while not response.readline().startswith(b"data:"):
        pass
    return connection


def try_to_begin(server):
    connection = server.send("/v1/completions", {"prompt": "a", "stream": True} | ENDLESS)
    response = connection.getresponse()
    return (connection, response) if response.status == 200 else connection.close()


def cached_tokens(server, prompt):
    """Runs `prompt` to its end, which shows that the slot is free."""
    body = {"prompt": prompt, "max_tokens": 1}
    answer = wait_until(lambda: (a := server.ask("/v1/completions", body)).status != 429 and a)
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_streaming_client_that_leaves_frees_its_slot(solo):
    occupy(solo).close()
    assert cached_tokens(solo, "Herons wade") == 0
    assert "Traceback" not in solo.log


def test_an_unstreamed_client_that_leaves_frees_its_slot_for_the_next(solo):
    prompt = "Otters hold hands while they sleep"
    spent = solo.worker.cpu_times().user
    leaver = solo.send("/v1/completions", {"prompt": prompt} | ENDLESS)
    wait_until(lambda: solo.worker.cpu_times().user > spent + 0.5)
    _, waiter = begin(solo, "one, two, three, four,", max_tokens=1, temperature=0)
    leaver.close()
    assert b'" five"' in waiter.read()
    assert cached_tokens(solo, prompt) > 3


def test_a_queued_client_that_leaves_never_starts(solo):
    prompt = "Puffins carry many fish at once"
    running = occupy(solo)
    queued, _ = begin(solo, prompt)
    queued.close()
    # Its place in the queue is free again, so the server has seen it go.
    wait_until(lambda: try_to_begin(solo))[0].close()
    running.close()
    assert cached_tokens(solo, prompt) == 0


def test_a_full_queue_answers_429_and_the_queued_are_still_served(solo):
    running = occupy(solo)
    _, queued = begin(solo, "Wrens sing", max_tokens=2)
    refused = answer_on(solo.send("/v1/completions", {"prompt": "a"}))
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert "waiting_requests" in refused.error["message"]
    running.close()
    assert queued.read().endswith(b"data: [DONE]\n\n")


def test_a_silent_stream_gets_comments_and_its_wait_is_reported(solo):
    running = occupy(solo)
    _, queued = begin(solo, "Owls wait", max_tokens=1)
    assert [queued.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    running.close()
    last = [line for line in queued.read().splitlines() if line.startswith(b"data: {")][-1]
    assert json.loads(last[6:])["timings"]["queue_ms"] > 200
