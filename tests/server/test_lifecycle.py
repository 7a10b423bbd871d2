"""Starting, loading on demand, losing a worker, and stopping."""

import contextlib
import http.client
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.server import Server, answer_on, wait_until
from tests.support.smol import SMOL

CONFIG = f"""
[models.chat]
source = "{SMOL}"
aliases = ["gpt-4o-mini"]
context = 64
cache_tokens = 256
defaults = {{ temperature = 0, max_tokens = 3 }}

[models.broken]
source = "absent.gguf"
"""
FAULT = """
from tokenrig.core.errors import Unavailable
from tokenrig.inference.scheduler import Scheduler

def step(self):
    raise Unavailable("The device fell off the bus.")

Scheduler.step = step
"""
BRIEF = "[server]\ndrain_timeout = 0.5\n"
COUNT = {"model": "chat", "prompt": "one, two, three, four,"}
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def configured(smol):
    with Server(config=CONFIG, HOSTED_API_KEY="provider-secret") as server:
        yield server


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_configured_model_loads_once_on_its_first_requests(smol):
    with Server(config=CONFIG) as server:
        assert not server.client().models.retrieve("gpt-4o-mini").loaded
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: server.ask("/v1/completions", COUNT), range(4))
        assert [answer.status for answer in answers] == [200] * 4
        assert server.client().models.retrieve("chat").loaded
        assert server.log.count("chat: native") == 1


def test_an_alias_gets_the_model_and_its_defaults(configured):
    reply = configured.client().completions.create(**COUNT | {"model": "gpt-4o-mini"})
    assert (reply.model, reply.choices[0].text) == ("gpt-4o-mini", " five, six")


def test_max_length_is_cut_to_fit_the_context(configured):
    body = COUNT | {"max_length": 4096, "ignore_eos": True}
    reply = configured.ask("/v1/completions", body).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (64, "length")


def test_a_model_that_cannot_load_fails_only_its_own_requests(configured):
    answer = configured.ask("/v1/completions", COUNT | {"model": "broken"})
    assert answer.status == 503
    assert "absent.gguf" in answer.error["message"]
    wait_until(lambda: "broken could not be loaded" in configured.log)
    assert configured.ask("/v1/completions", COUNT).status == 200


def test_a_worker_holds_no_keys(configured):
    assert configured.ask("/v1/completions", COUNT).status == 200
    assert "provider-secret" in psutil.Process(configured.process.pid).environ().values()
    assert "provider-secret" not in configured.worker.environ().values()


def test_health_is_503_until_the_model_has_loaded(smol, tmp_path):
    # Loading blocks on this pipe until the template is written to it.
    os.mkfifo(template := tmp_path / "template")
    config = f'[models.m]\nsource = "{SMOL}"\nchat_template = "{template}"'
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    with contextlib.closing(Server("m", config=config, port=port)) as server:

        def health():
            with contextlib.suppress(ConnectionError):
                return server.ask("/health").status

        assert wait_until(health) == 503
        assert server.ask("/healthz").status == 200
        template.write_text("{{ messages[0].content }}{{ ending }}")
        wait_until(lambda: health() == 200)
        chat = {"messages": [{"role": "user", "content": "one, two, three,"}], "temperature": 0}
        options = {"chat_template_kwargs": {"ending": " four,"}, "max_tokens": 1}
        reply = server.ask("/v1/chat/completions", chat | options).json()
        assert reply["choices"][0]["message"]["content"] == " five"


def test_a_crashed_worker_fails_its_stream_and_is_replaced(smol):
    with Server(SMOL) as server:
        options = {"model": SMOL, "prompt": "a", "extra_body": ENDLESS}
        stream = server.client().completions.create(stream=True, **options)
        next(stream)
        server.worker.kill()
        with pytest.raises(openai.APIError, match="signal 9"):
            list(stream)
        assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200


def test_a_hung_worker_is_ended(smol):
    with Server("m", config=f'[models.m]\nsource = "{SMOL}"\nstep_timeout = 0.5') as server:
        worker = server.worker
        worker.suspend()
        answer = server.ask("/v1/completions", {"prompt": "a"})
        assert answer.status == 503
        assert "step_timeout" in answer.error["message"]
        wait_until(lambda: is_gone(worker))


def test_a_backends_failure_reaches_the_client_with_its_cause(smol, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    with Server(SMOL, PYTHONPATH=str(tmp_path)) as server:
        answer = server.ask("/v1/completions", {"prompt": "a"})
    assert answer.status == 503
    assert "The device fell off the bus." in answer.error["message"]


def test_a_server_that_was_suspended_does_not_blame_its_worker(smol):
    with Server("m", config=f'[models.m]\nsource = "{SMOL}"\nstep_timeout = 2') as server:
        connection = server.send("/v1/completions", ENDLESS | {"max_tokens": 300})
        response = connection.getresponse()
        server.process.send_signal(signal.SIGSTOP)
        # The passing of more than step_timeout is the very thing tested.
        time.sleep(2.5)
        server.process.send_signal(signal.SIGCONT)
        assert b'"finish_reason":"length"' in response.read()


def test_stopping_fails_requests_that_wait_for_a_load_or_never_end(smol, tmp_path):
    os.mkfifo(template := tmp_path / "never written")
    config = f'{BRIEF}[models.m]\nsource = "{SMOL}"\nchat_template = "{template}"'
    with Server(config=config) as server:
        unfinished = server.send("/v1/completions", b"{", {"content-length": "100"})
        waiting = server.send("/v1/completions", {"prompt": "a"})
        wait_until(psutil.Process(server.process.pid).children)
        server.process.terminate()
        assert "shutting down" in answer_on(waiting).error["message"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        unfinished.close()


def test_a_second_ctrl_c_stops_at_once(smol):
    with Server(SMOL) as server:
        worker = server.worker
        connection = server.send("/v1/completions", ENDLESS)
        response = connection.getresponse()
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert server.process.wait(60) == 130
        assert "Traceback" not in server.log
        wait_until(lambda: is_gone(worker))


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_stopping_ends_streams_with_an_error_and_leaves_no_worker(smol, stop, code):
    with Server(SMOL, config=BRIEF) as server:
        worker = server.worker
        connection = server.send("/v1/completions", ENDLESS)
        response = connection.getresponse()
        server.process.send_signal(stop)
        *_, error, done = response.read().decode().strip().split("\n\n")
        assert json.loads(error[6:])["error"]["code"] == "model_unavailable"
        assert done == "data: [DONE]"
        assert server.process.wait(60) == code
        assert is_gone(worker)
        assert "Traceback" not in server.log


def test_sigterm_lets_a_request_finish(smol):
    with Server(SMOL) as server:
        response = server.send("/v1/completions", ENDLESS | {"max_tokens": 100}).getresponse()
        server.process.terminate()
        assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(60) == 0


def test_a_busy_worker_dies_with_a_killed_server(smol):
    with Server(SMOL) as server:
        worker = server.worker
        connection = server.send("/v1/completions", ENDLESS)
        assert connection.getresponse().readline().startswith(b"data:")
        server.process.kill()
        wait_until(lambda: is_gone(worker))
