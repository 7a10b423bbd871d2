"""Real workers. A request is held before its first token by suspending its worker."""

import psutil
import pytest

from tests.support.cortex import Admin
from tests.support.replicas import SHORT, begin_endless_stream, error_at_the_end, metric, text_on
from tests.support.server import Server, answer_on, wait_until
from tests.support.tiny_gguf import write_tiny_encoder, write_tiny_gguf


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    config = f"""
        models.m = {{ source = "{write_tiny_gguf(folder / "m.gguf", "plain")}", slots = 1 }}
        models.e = {{ source = "{write_tiny_encoder(folder / "e.gguf")}", step_timeout = 1 }}
        """
    with Server("--replicas", 2, config=config) as server:
        yield Admin(server)


def test_a_killed_replicas_requests_move_or_fail_and_it_is_replaced(admin):
    server = admin.server
    expected = text_on(server.send("/v1/completions", SHORT | {"model": "m"}))
    assert admin.ask("GET", "/activity").json()["models"][0]["slots"] == 2
    workers = admin.workers()
    resident = sum(worker.memory_info().rss for worker in workers)
    assert metric(server, "model_resident_bytes", "m") == [pytest.approx(resident, rel=0.1)]

    streams = [begin_endless_stream(server, "m") for _ in workers]
    assert metric(server, "replica_sequences", "m") == [128, 128]
    victim, survivor = workers
    for worker in workers:
        worker.suspend()
    queued = [server.send("/v1/completions", SHORT | {"model": "m"}) for _ in workers]
    wait_until(lambda: metric(server, "replica_sequences", "m") == [129, 129])
    victim.kill()
    wait_until(lambda: sum(metric(server, "replica_moves_total", "m")) == 1)
    lost = metric(server, "replica_losses_total", "m").index(1)
    # The streams went to the replicas in order, since the first one held the prompt.
    assert "signal 9" in error_at_the_end(streams.pop(lost))["message"]
    streams.pop().close()
    survivor.resume()
    assert [text_on(connection) for connection in queued] == [expected, expected]

    wait_until(lambda: metric(server, "replica_up", "m") == [1, 1])
    assert survivor in admin.workers()
    assert metric(server, "replica_sequences", "m") == [0, 0]
    assert admin.post("stop", model="m").status == 200
    assert psutil.Process(server.process.pid).children() == server.consoles


def test_embeddings_and_tokens_come_from_the_other_replica_when_one_hangs(admin):
    server, body = admin.server, {"model": "e", "input": "a"}
    expected = server.ask("/v1/embeddings", body).json()
    # The two requests below may share a batch, which changes a vector's last bits.
    (item,) = expected["data"]
    item["embedding"] = pytest.approx(item["embedding"], abs=1e-5)
    hung, _ = admin.workers()
    hung.suspend()
    embedding = [server.send("/v1/embeddings", body) for _ in range(2)]
    tokenizing = [server.send("/tokenize", {"model": "e", "prompt": "a"}) for _ in range(2)]
    assert [answer_on(connection).json() for connection in embedding] == [expected, expected]
    assert [answer_on(connection).status for connection in tokenizing] == [200, 200]
    assert sum(metric(server, "replica_moves_total", "e")) >= 1
    # Its replacement is loading now.
    assert admin.post("stop", model="e").status == 200
    assert psutil.Process(server.process.pid).children() == server.consoles
