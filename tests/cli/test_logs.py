import json
import logging

import pytest

from tests.support.server import wait_until
from tests.support.smol import SMOL
from tokenrig.cli.logs import server_log

FORGED = "a\nstatus=200\r\x0b\x0c\x1b[2J\x1c\x7f\x85\u2028\u2029\u202e\ud800 日本"


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_each_record_of_any_logger_is_one_printable_line(capfd, log_format):
    with server_log(log_format, ()):
        logging.getLogger("a.library").warning("It said %s", FORGED)
        logging.getLogger("tokenrig").error("It failed", exc_info=ValueError(FORGED))
        logging.getLogger("tokenrig.requests").warning(FORGED, extra={"fields": {"path": FORGED}})
    lines = capfd.readouterr().err.splitlines()
    assert [line.isprintable() and r"a\nstatus=200\r" in line for line in lines] == [True] * 3
    if log_format == "json":
        assert json.loads(lines[0])["message"] == f"It said {FORGED}"
    else:
        assert lines[0].endswith(r"\u2028\u2029\u202e\ud800 日本")


def test_a_requests_value_in_a_warning_forges_no_line(server):
    assert server.ask("/v1/models/start", {"model": SMOL, "x\nforged": 1}).status == 200
    wait_until(lambda: server.log.count("forged") == 2)
    assert "\nforged" not in server.log
