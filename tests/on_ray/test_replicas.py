from pathlib import Path

import pytest

import tokenrig
from tests.support.fake_hub import FakeHub
from tests.support.replicas import SHORT, begin_endless_stream, error_at_the_end, metric, text_on
from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.core.errors import InvalidInput

WORKER = "worker:run"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return Path(write_tiny_gguf(tmp_path_factory.mktemp("models") / "m.gguf", "plain"))


def test_a_replica_goes_to_its_gpu_and_that_node_gets_the_files(cluster, gguf, tmp_path, request):
    hub = FakeHub()
    request.addfinalizer(hub.stop)
    hub.repositories["o/m-GGUF"] = {"m.gguf": gguf.read_bytes()}
    # Only this node knows of the hub.
    theirs = hub.variables(tmp_path / "hub") | {"TOKENRIG_CACHE": str(tmp_path / "cache")}
    cluster.replace_second(**theirs, HF_TOKEN="secret")
    (template := tmp_path / "chat.jinja").write_text("{{ raise_exception('It is mine.') }}")
    model = {"source": "o/m-GGUF", "replicas": 1, "gpus": 1, "chat_template": template}
    config = {"cluster": {"ray_address": cluster.address}, "models": {"m": model}}
    with tokenrig.Client(config=config) as client:
        with pytest.raises(InvalidInput, match="It is mine"):
            client.chat("m", "a")
        assert len(hub.downloads) == 1
        (worker,) = cluster.second.children(WORKER)
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        assert "HF_TOKEN" not in worker.environ()
    wait_until(lambda: cluster.second.children() == [])


def test_replicas_are_spread_and_outlive_a_node(cluster, gguf):
    config = f"""
        cluster.ray_address = "{cluster.address}"
        server.memory_limit = "1MiB"
        models.m = {{ source = "{gguf}", slots = 1, replicas = 2 }}
        """
    with Server("m", config=config) as server:
        (kept,), (doomed,) = cluster.head.children(WORKER), cluster.second.children(WORKER)
        assert metric(server, "model_memory_bytes", "m") == [0]
        expected = text_on(server.send("/v1/completions", SHORT | {"model": "m"}))
        streams = [begin_endless_stream(server, "m") for _ in range(2)]
        for worker in (kept, doomed):
            worker.suspend()
        queued = [server.send("/v1/completions", SHORT | {"model": "m"}) for _ in range(2)]
        wait_until(lambda: metric(server, "replica_sequences", "m") == [129, 129])

        cluster.kill_second()
        wait_until(lambda: sum(metric(server, "replica_moves_total", "m")) == 1)
        lost = metric(server, "replica_losses_total", "m").index(1)
        assert "was lost with Ray's node" in error_at_the_end(streams.pop(lost))["message"]
        streams.pop().close()
        kept.resume()
        assert [text_on(connection) for connection in queued] == [expected, expected]
        wait_until(lambda: metric(server, "replica_up", "m") == [1, 1])
        assert len(cluster.head.children(WORKER)) == 2
    wait_until(lambda: cluster.head.children() == [])
