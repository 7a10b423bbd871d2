"""Every sender here has a clock that is far from ours, and can't open our files: see site/."""

import json
import os
import signal
import ssl
import threading

import pytest
import trustme

import tokenrig
from tests.support.bench import finished, started, stored
from tests.support.queue import Queue
from tests.support.scripted_server import HANG, ScriptedServer, answer, delta, stream
from tests.support.server import Server, wait_until

KEY = "sk-never-in-a-log-of-rays-0123456789"
SENDER = "loadtest.sender"


def senders(cluster):
    return [len(node.children(SENDER)) for node in (cluster.head, cluster.second)]


def test_senders_share_one_schedule_and_need_none_of_our_files(cluster, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (tmp_path / "ca.pem").write_bytes("# Autorité\n".encode() + authority.cert_pem.bytes())
    prompts = [f"{row} {'word ' * 2000}" for row in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
    monkeypatch.setenv("THE_KEY", KEY)
    spread = []

    def script(request):
        if request.number == 0:
            spread.extend(senders(cluster))
        return stream(0.03, delta("a"), delta("b", "stop"))

    with ScriptedServer(script, tls=tls) as server:
        result = tokenrig.bench(
            server.url,
            ray=cluster.address,
            processes=3,
            rate=40,
            arrival="constant",
            requests=20,
            dataset=tmp_path / "rows.jsonl",
            ca_file=tmp_path / "ca.pem",
            api_key_env="THE_KEY",
        )
    assert (result.status, result.levels[0].requests.ok) == ("completed", 20)
    assert (result.settings.processes, result.settings.nodes, sorted(spread)) == (3, 2, [1, 2])
    assert sorted(r.body["messages"][0]["content"] for r in server.requests) == sorted(prompts)
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    assert any("is a loopback address" in warning for warning in result.warnings)

    # One schedule on our clock, which each request reached the server soon after.
    records = stored()[1]
    due = [r.start_s - r.start_delay_ms / 1000 - r.number / 40 for r in records]
    assert due == pytest.approx([due[0]] * 20, abs=1e-6)
    arrived = {int(r.body["messages"][0]["content"].split()[0]): r.time for r in server.requests}
    lags = [arrived[record.number] - record.start_s for record in records]
    assert max(lags) - min(lags) < 10
    assert all(30 <= record.ttft_ms <= record.elapsed_ms < 60_000 for record in records)
    assert result.levels[0].ttft_ms.max == max(record.ttft_ms for record in records)
    assert 0 <= result.levels[0].client.recording_lag_s < 100

    logs = [path for path in cluster.head.logs.rglob("*") if path.is_file()]
    assert logs
    assert not any(KEY.encode() in path.read_bytes() for path in logs)
    wait_until(lambda: senders(cluster) == [0, 0])


def test_ctrl_c_stops_a_search_and_keeps_what_was_in_flight(cluster, tmp_path):
    with ScriptedServer(lambda _: stream(delta("a"), HANG)) as server:
        options = f"--ray {cluster.address} --slo ttft_p50<1m --processes 1"
        with started(server.url, options, tmp_path, verb="capacity", process_group=0) as process:
            wait_until(lambda: server.hanging or process.poll() is not None)
            os.killpg(process.pid, signal.SIGINT)
            ran = finished(process)
    assert (ran.code, ran.result["status"]) == (130, "stopped"), ran.err
    assert ran.level["requests"] == {"ok": 0, "failed": 0, "cancelled": 1}
    assert (ran.result["settings"]["nodes"], "loopback" in ran.warnings) == (1, False)


def test_the_console_sends_from_its_cluster_within_the_cap_on_tokens(cluster, tmp_path, home):
    (config := tmp_path / "c.toml").write_text(f'[cluster]\nray_address = "{cluster.address}"')
    with Server("--config", config) as server, ScriptedServer() as endpoint:
        queue = Queue(server, home)
        limits = {"requests": 1000, "max_total_tokens": 400, "max_tokens": 3}
        test = queue.test(endpoint, concurrency=2, prompt="hi", **limits)
        result = queue.ended(queue.start(test))
    assert result["status"] == "completed", result["error"]
    assert (result["settings"]["ray"], result["settings"]["processes"]) == (cluster.address, 2)
    (level,) = result["levels"]
    assert level["requests"]["ok"] == len(endpoint.requests)
    assert 200 < level["input_tokens"] + level["output_tokens"] <= 400


def test_a_lost_node_costs_its_part_of_one_level_and_no_more(cluster, home):
    lost, first_round, last_level = threading.Event(), threading.Barrier(2), threading.Barrier(3)

    def script(request):
        """Each of two users gets one reply, and the node is lost while they wait for the next."""
        if request.number < 2:
            first_round.wait(120)
        elif request.number < 4:
            lost.wait(120)
        elif request.number >= 5:
            last_level.wait(120)
        return answer()

    with ScriptedServer(script) as server:
        options = f"--ray {cluster.address} --concurrency 2,3 --requests-per-user 3"
        with started(server.url, options, home) as process:
            wait_until(lambda: len(server.requests) == 4 or process.poll() is not None)
            wait_until(lambda: len(stored()[1]) == 2)
            node = cluster.second.id[:8]
            cluster.kill_second()
            lost.set()
            ran = finished(process)
    assert (ran.code, ran.result["status"]) == (0, "completed"), ran.err
    short, whole = ran.result["levels"]
    assert (short["requests"]["ok"], short["client"]["limited"]) == (1 + 3, True)
    assert "a sender was lost" in short["client"]["reason"]
    assert (whole["requests"]["ok"], whole["client"]["peak_in_flight"]) == (9, 3)
    assert "At 2 users, a sender was lost." in ran.warnings
    assert f"lost with Ray's node 127.0.0.1 ({node})" in ran.warnings
