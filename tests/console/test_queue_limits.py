import json

from tests.support.queue import Queue
from tests.support.saved_tests import add_target
from tests.support.scripted_server import HANG, ScriptedServer, stream
from tests.support.server import Server, wait_until


def test_a_run_that_outgrows_its_memory_is_ended_and_the_next_starts(home):
    with (
        Server(config='[console]\nrun_memory = "400MiB"') as server,
        ScriptedServer(lambda _: stream(HANG)) as silent,
        ScriptedServer() as quick,
    ):
        queue = Queue(server, home)
        # Each request in flight holds its 4 MB, so this could come to 600 MB and no more.
        load = {"concurrency": None, "rate": 40, "requests": 150, "extra": {"a": "a" * 10**6}}
        large = queue.start(queue.test(silent, input_tokens=500_000, timeout="20s", **load))
        assert queue.ended(queue.start(queue.test(quick)))["status"] == "completed"
        result = queue.ended(large)
    assert result["status"] == "interrupted"
    assert "run_memory" in result["error"]


def test_the_console_logs_in_the_servers_format(home):
    with Server("--log-format", "json") as server, ScriptedServer() as endpoint:
        queue = Queue(server, home)
        webhook = {"name": "w", "kind": "feishu", "url": endpoint.url}
        webhooks = [queue.admin.api("POST", "/webhooks", webhook)["id"]]
        target = add_target(queue.admin, endpoint.url, "m")
        test = {"name": "t", "target": target, "webhooks": webhooks}
        queue.start(queue.admin.api("POST", "/tests", test)["id"])
        wait_until(lambda: "missed the end" in server.log)
        lines = list(map(json.loads, server.log.splitlines()))
    assert [line["level"] for line in lines if "missed" in line["message"]] == ["warning"] * 2
