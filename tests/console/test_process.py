import os
import signal
import sqlite3
import sys
from contextlib import closing
from http.client import IncompleteRead

import psutil
import pytest

from tests.support.console import Visitor
from tests.support.saved_tests import add_target, add_test, add_upload
from tests.support.server import Server, answer_on, wait_until
from tests.support.simulator import Simulator
from tokenrig.store.database import Database

HALF_AN_UPLOAD = ("/api/uploads?name=rows.txt&kind=dataset", b"Hello", {"content-length": "10"})


def status_of(home, run_id):
    """Not through the console, which a request would start."""
    with closing(sqlite3.connect(home / "tokenrig.db")) as database:
        return database.execute("SELECT status FROM runs WHERE id = ?", [run_id]).fetchone()[0]


def test_a_burst_during_the_start_is_answered_by_one_console_and_not_logged():
    with Server() as server:
        assert server.ask("/v1/models").status == 200
        assert server.consoles == []
        waiting = [server.send("/api/me") for _ in range(400)]
        assert {answer_on(connection).status for connection in waiting} == {200}
        (console,) = server.consoles
        assert server.ask("/api/absent").status == 404
        wait_until(lambda: "/api/absent" in server.log)
        assert "/api/me" not in server.log
        assert b"absent" not in server.ask("/metrics").body
        assert server.ask("/api/users", b" " * (2**25 + 1)).status == 413
    assert not console.is_running()


def test_a_download_survives_neither_side_and_harms_nothing():
    with Server() as server:
        rows = (b'{"prompt": "%b"}\n' % (b"word " * 2000)) * 3000
        path = f"/api/uploads/{add_upload(Visitor(server), 'rows.jsonl', rows)}/content"
        (console,) = server.consoles

        def sockets():
            return len(console.net_connections("unix"))

        before = sockets()
        with closing(server.send(path)) as left:
            left.getresponse().read(10)
        wait_until(lambda: sockets() <= before)
        with closing(server.send(path)) as cut:
            response = cut.getresponse()
            console.kill()
            with pytest.raises(IncompleteRead):
                response.read()
        wait_until(lambda: "The console was ended by signal 9" in server.log)
        assert server.ask(path).body == rows
        assert "Traceback" not in server.log


def test_an_upload_that_stalls_gets_408_and_leaves_no_file(home):
    with Server(config="limits.client_seconds = 0.4") as server:
        refused = server.ask(*HALF_AN_UPLOAD)
        assert (refused.status, refused.error["code"]) == (408, "request_timeout")
        assert not list(home.glob("scratch/*"))


def test_what_a_killed_console_was_receiving_goes_with_the_next_upload(home):
    with Server() as server:
        with closing(server.send(*HALF_AN_UPLOAD)):
            wait_until(lambda: list(home.glob("scratch/*/rows.txt")))
            server.consoles[0].kill()
            wait_until(lambda: "The console was ended by signal 9" in server.log)
        assert list(home.glob("scratch/*"))
        add_upload(Visitor(server), "rows.txt", b"Hello\n")
        assert not list(home.glob("scratch/*"))


def test_a_console_that_cannot_start_says_why_until_it_can(home):
    def set_revision(change):
        with closing(sqlite3.connect(home / "tokenrig.db")) as database, database:
            database.execute(f"UPDATE alembic_version SET version_num = {change}")

    Database(home).close()
    set_revision("'9' || version_num")
    with Server() as server:
        page, call = server.ask("/"), server.ask("/api/me")
        assert (page.status, page.headers.get_content_type()) == (503, "text/html")
        assert "newer tokenrig" in page.body.decode()
        assert "newer tokenrig" in call.error["message"]
        assert "/v1/models" in server.ask("/openapi.json").json()["paths"]
        set_revision("substr(version_num, 2)")
        wait_until(lambda: server.ask("/api/me").status == 200)


def test_an_unreadable_database_closes_the_server(home):
    (home / "tokenrig.db").write_text("not a database" * 100)
    with Server() as server:
        answer = server.ask("/v1/models")
        assert (answer.status, answer.error["code"]) == (503, "database_unavailable")
        outside = server.ask("/v1/models", headers={"via": "1.1 proxy", "host": "rig.example"})
        assert outside.status == 503
        assert [str(home) in one.error["message"] for one in (answer, outside)] == [True, False]
        assert server.ask("/health").status == 200


def test_queued_runs_bring_the_console_back_and_keep_their_priority(home):
    with Simulator("--ttft", "1ms", "--gap", "1ms") as simulator, Server() as server:
        visitor = Visitor(server)
        target = add_target(visitor, simulator.url)
        long, short = (
            add_test(visitor, target, prompt="Hello", max_tokens=2, **length)
            for length in ({"duration": "5m", "think_time": "1s"}, {"requests": 1})
        )
        _, queued = (visitor.api("POST", f"/tests/{test}/runs")["id"] for test in (long, short))
        (console,) = server.consoles
        (runner,) = wait_until(console.children)
        own = psutil.Process().nice()
        assert runner.nice() == own
        if sys.platform == "linux" and own < 5:
            assert max(os.getpriority(os.PRIO_PROCESS, t.id) for t in console.threads()) == 5
            wait_until(lambda: os.getsid(runner.pid) != os.getsid(console.pid))
        console.send_signal(signal.SIGKILL)
        wait_until(lambda: status_of(home, queued) == "completed")
