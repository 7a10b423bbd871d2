"""A server's queue, watched through its database, so that looking changes nothing."""

import contextlib
import json
import sqlite3

import psutil

from tests.support.console import Visitor
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import HANG, answer, delta, stream
from tests.support.server import wait_until


def two_then_hang(request):
    return answer() if request.number < 2 else stream(delta("a"), HANG)


class Queue:
    def __init__(self, server, home):
        self.server, self.home, self.admin = server, home, Visitor(server)

    def test(self, endpoint, **options):
        target = add_target(self.admin, endpoint.url, "m", name=endpoint.url)
        return add_test(self.admin, target, **{"concurrency": 1, "requests": 3} | options)

    def start(self, test_id, visitor=None):
        result = (visitor or self.admin).api("POST", f"/tests/{test_id}/runs")
        assert result["status"] == "queued"
        return result["id"]

    def hanging(self, endpoint, **options):
        """A run with two requests stored and one in flight, given `two_then_hang`."""
        run_id = self.start(self.test(endpoint, **options))
        count = "SELECT count(*) FROM requests WHERE run_id = ?"
        wait_until(lambda: endpoint.hanging and self.rows(count, run_id) == [(2,)])
        return run_id

    def rows(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.home / "tokenrig.db", 30)) as database:
            return database.execute(sql, values).fetchall()

    def result(self, run_id):
        return json.loads(self.rows("SELECT document FROM runs WHERE id = ?", run_id)[0][0])

    def ended(self, run_id):
        wait_until(lambda: self.result(run_id)["status"] not in ("queued", "running"))
        wait_until(lambda: not (self.home / "spool" / run_id).exists())
        return self.result(run_id)

    def process(self, entry):
        def find():
            for child in psutil.Process(self.server.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if entry in " ".join(child.cmdline()):
                        return child
            return None

        return wait_until(find)
