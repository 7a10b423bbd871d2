"""Short runs of the soak and overload tests, and replies that outgrow their memory limit."""

import contextlib
import json
import random
import sys

import pytest

from tests.support.faults.overload import overload
from tests.support.faults.resource_usage import ResourceUsage, busy_count, cap_memory
from tests.support.faults.soak import OPTIONS, Soak, narrow_socket, soak
from tests.support.faults.strict_replies import PATHS, Fault, read_reply
from tests.support.faults.traffic import body_for
from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import write_tiny_gguf

CAPACITY = 8 + 24
CONFIG = "limits = { waiting_requests = 24, request_memory = 16_000_000 }"
ENDLESS = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = write_tiny_gguf(tmp_path_factory.mktemp("models") / "tiny.gguf", "plain")
    with Server(model, *OPTIONS, config=CONFIG) as server:
        if sys.platform == "linux":
            cap_memory(server, 1024)
        yield server


def test_a_short_soak_finds_no_fault(served):
    result = soak(served, seconds=2, kill_every=1)
    assert result["faults"] == []
    assert result["kills"] == 3
    assert result["outcomes"]["reply"] > 0


def test_the_soak_would_notice_a_strangers_reply_or_a_cut_one(served):
    trial, chance, seen = Soak(served), random.Random(1), {}
    while len(seen) < 5:
        # Twins: the same kind, API and form, with other markers, letters or prompts.
        one, other = (trial.traffic.draw(chance) for _ in range(2))
        alike = all(one.body.get(key) == other.body.get(key) for key in ("n", "stream"))
        if one[:2] == other[:2] and alike and one.kind not in ("free", "too long", *seen):
            seen |= {one.kind: (one, other)} if one.body != other.body else {}
    for one, other in seen.values():
        body = served.ask(PATHS[one.api], one.body).body
        assert trial.judge(one, 200, body, 0) == "reply"
        for request, given in ((other, body), (one, body[:-3])):
            with pytest.raises(Fault):
                trial.judge(request, 200, given, 0)


def test_the_soak_would_notice_a_leak():
    before = ResourceUsage(50, 300, 20, 3, 1, 0)
    assert before.leaks(before) == []
    assert len(ResourceUsage(90, 500, 21, 6, 2, 1).leaks(before)) == len(before)


@pytest.mark.parametrize(
    ("shape", "most"), [("small", 5 * CAPACITY), ("large", CAPACITY - 1), ("choices", CAPACITY - 1)]
)
def test_ten_times_capacity_gets_429s_and_the_server_recovers(served, shape, most):
    """Memory holds 15 of the heavy ones at once, and each that ends makes room for another. The
    queue alone would let in at least `CAPACITY`."""
    result = overload(served, shape, CAPACITY, 2**18)
    assert result["faults"] == []
    assert 0 < result["statuses"][200] <= most


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems count freed pages differently.")
def test_waiting_choices_take_little_and_a_worker_gives_back_what_they_took(tmp_path):
    with Server(write_tiny_gguf(tmp_path / "tiny.gguf", "plain"), *OPTIONS) as server:
        body = body_for("completions", "a", 2000, n=128, stream=True, ignore_eos=True)
        server.ask(PATHS["completions"], body_for("completions", "a", 1))
        worker = server.worker
        before = worker.memory_info().rss
        with contextlib.ExitStack() as waiting:
            for _ in range(800):
                waiting.callback(server.send(PATHS["completions"], body).close)
            wait_until(lambda: busy_count(server) > 790 * 128)
            growth = worker.memory_info().rss - before
        assert growth < 800 * 128 * 1024
        wait_until(lambda: worker.memory_info().rss < before + 0.75 * growth, 30)


def test_a_whole_reply_that_outgrows_its_allowance_is_refused(served):
    refused = served.ask(PATHS["completions"], ENDLESS | {"n": 1})
    assert refused.status == 413
    assert "request_memory" in refused.error["message"]
    wait_until(lambda: not busy_count(served))


def test_each_choice_is_charged_for_its_copy_of_a_grammar(served):
    schema = {"type": "json_schema", "schema": {"enum": ["a" * 100_000]}}
    refused = served.ask(PATHS["chat"], body_for("chat", "a", 1, n=128, response_format=schema))
    assert refused.status == 413
    assert "fewer choices" in refused.error["message"]


def test_a_stream_that_piles_up_unread_ends_with_an_error_and_frees_its_slots(served):
    connection = served.connect()
    connection.sock = narrow_socket(connection.port)
    with contextlib.closing(connection):
        connection.request("POST", PATHS["completions"], json.dumps(ENDLESS | {"stream": True}))
        response = connection.getresponse()
        wait_until(lambda: not busy_count(served), 60)
        reply = read_reply("completions", response.status, response.read(), streamed=True)
    assert "request_memory" in reply.error
