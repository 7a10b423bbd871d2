import asyncio
import json
import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.managed import answer, asking, rest, until
from tests.support.server import Server, wait_until
from tokenrig.core.errors import TokenrigError, Unavailable
from tokenrig.core.events import Text
from tokenrig.engines.managed import supervisor

ONE = Text(0, "one")


def kill(stand_in, number=signal.SIGKILL):
    os.kill(stand_in.last["pid"], number)


async def waiting(engine):
    stream = await engine.generate(asking("wait"))
    assert await anext(stream) == [ONE]
    return stream


async def test_a_failed_start_logs_the_last_lines_and_the_cause_before_them(stand_in, caplog):
    stand_in.set("broken")
    with pytest.raises(Unavailable) as raised:
        await stand_in.start()
    what = "The vllm of m exited with code 3 before it was ready."
    assert raised.value.message == f"{what} The log of tokenrig has its last lines."
    first, *lines = (message.removeprefix("  | ") for message in caplog.messages)
    assert first == f"{what} Its last lines:"
    assert lines == ["ValueError: the root cause", "...", *(f"frame {i}" for i in range(20, 30))]
    assert (len(stand_in.read("starts")), stand_in.losses) == (1, [])


async def test_a_start_that_takes_too_long_is_ended(stand_in):
    stand_in.set("slow")
    with pytest.raises(Unavailable, match=r"not ready in 0\.3 s.*start_timeout.*pass on"):
        await stand_in.start(start_timeout=0.3)


@pytest.mark.parametrize("route", ["health", "props"])
async def test_a_program_that_lacks_a_route_fails_its_load_at_once(stand_in, route):
    stand_in.set(f"404-{route}")
    with pytest.raises(TokenrigError, match=f"llama-server of m has no route /{route}"):
        await stand_in.start("llama-server", start_timeout=20)


async def test_a_request_names_the_route_that_the_program_lacks(stand_in):
    stand_in.set("200-health", "404-v1-completions", "200-detokenize")
    async with stand_in.running(start_timeout=20) as engine:
        with pytest.raises(TokenrigError, match="has no route /v1/completions"):
            await answer(engine)
        stand_in.set("404-tokenize")
        with pytest.raises(TokenrigError, match="has no route /tokenize") as raised:
            await answer(engine)
        with pytest.raises(TokenrigError, match="did not answer as expected"):
            await engine.detokenize((104,))
    assert (raised.value.status, len(stand_in.read("starts"))) == (502, 1)


async def test_a_cancelled_start_leaves_nothing(stand_in):
    stand_in.set("slow", "family")
    before = psutil.Process().children(recursive=True)
    starting = asyncio.create_task(stand_in.start())
    await until(lambda: stand_in.read("starts"))
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize("program", ["vllm", "llama-server"])
async def test_only_our_own_user_can_reach_the_program(stand_in, program, monkeypatch, tmp_path):
    (too_long := tmp_path / ("a" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long))
    async with stand_in.running(program) as engine:
        assert ONE in await answer(engine)
        folder = Path(stand_in.last["socket"]).parent
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
        assert psutil.Process(stand_in.last["pid"]).net_connections("inet") == []
    assert not folder.exists()


async def test_more_questions_at_once_than_the_sockets_backlog_are_all_answered(stand_in):
    async with stand_in.running() as engine:
        texts = await asyncio.gather(*(engine.detokenize((104,)) for _ in range(300)))
    assert texts == ["h"] * 300


async def test_a_crash_logs_clean_last_lines_and_the_next_request_waits(stand_in, caplog):
    secrets = {"args": ("--hf-token", "hf_first-secret"), "env": {"MY_TOKEN": "second-secret"}}
    async with stand_in.running(**secrets) as engine:
        stream = await waiting(engine)
        stand_in.set("slow")
        kill(stand_in)
        with pytest.raises(Unavailable) as raised:
            await rest(stream)
        assert raised.value.message.startswith("The vllm of m was ended by signal 9")
        assert "loading" not in raised.value.message
        (line,) = (text[4:] for text in caplog.messages if text.startswith("  | "))
        assert line == f"loading with {'*' * 48} {'*' * 15}? {'*' * 13}"

        following = asyncio.create_task(answer(engine))
        await until(lambda: len(stand_in.read("starts")) == 2)
        assert not following.done()
        stand_in.set("slow", on=False)
        assert ONE in await following
    first, second = (start["environment"]["VLLM_API_KEY"] for start in stand_in.read("starts"))
    assert (first != second, stand_in.losses) == (True, [])


async def test_an_error_restarts_only_a_program_that_is_no_longer_healthy(stand_in, caplog):
    async with stand_in.running() as engine:
        with pytest.raises(TokenrigError, match="failed on this request") as raised:
            await answer(engine, "fail")
        assert ("see above" in raised.value.message, "see above" in caplog.text) == (False, True)
        assert len(stand_in.read("starts")) == 1
        with pytest.raises(Unavailable, match=r"stopped serving and was ended\. The log"):
            await answer(engine, "die")
        assert ONE in await answer(engine)
        assert len(stand_in.read("starts")) == 2


async def test_a_request_that_is_first_to_find_the_program_gone_waits_for_the_next(stand_in):
    async with stand_in.running() as engine:
        kill(stand_in)
        assert ONE in await answer(engine)


async def test_a_request_that_was_still_queued_outlives_a_crash(stand_in):
    async with stand_in.running(slots=1) as engine:
        running, queued = await waiting(engine), await engine.generate(asking())
        kill(stand_in)
        with pytest.raises(Unavailable):
            await rest(running)
        assert ONE in await rest(queued)


async def test_the_wait_for_a_restart_is_bounded(stand_in):
    async with stand_in.running(start_timeout=2) as engine:
        stand_in.set("slow")
        kill(stand_in)
        await until(lambda: len(stand_in.read("starts")) == 2)
        with pytest.raises(Unavailable, match="still being restarted"):
            await answer(engine)


async def test_it_is_given_up_after_failures_in_a_row(stand_in, caplog):
    async with stand_in.running() as engine:
        stand_in.set("broken")
        kill(stand_in)
        await until(lambda: len(stand_in.read("starts")) > 1)
        with pytest.raises(Unavailable, match="failed 3 times in a row") as raised:
            await answer(engine)
    assert stand_in.losses == [raised.value.message]
    assert ("root cause" in raised.value.message, "root cause" in caplog.text) == (False, True)
    waits = [message for message in caplog.messages if "again in" in message]
    assert waits == [f"Starting the vllm of m again in {pause} s." for pause in (0.01, 0.02)]


@pytest.mark.parametrize(("steady_s", "given_up"), [(0, False), (60, True)])
async def test_only_a_steady_run_begins_the_count_again(stand_in, monkeypatch, steady_s, given_up):
    monkeypatch.setattr(supervisor, "STEADY_S", steady_s)
    async with stand_in.running() as engine:
        for _ in range(3):
            stream = await waiting(engine)
            kill(stand_in)
            with pytest.raises(Unavailable):
                await rest(stream)
        await until(lambda: stand_in.losses or len(stand_in.read("starts")) == 4)
    assert bool(stand_in.losses) == given_up


async def test_a_frozen_program_is_replaced_even_when_idle(stand_in):
    async with stand_in.running(step_timeout=0.5) as engine:
        frozen = stand_in.last["pid"]
        kill(stand_in, signal.SIGSTOP)
        await until(lambda: stand_in.last["pid"] != frozen)
        assert frozen not in stand_in.survivors()
        assert ONE in await answer(engine)


async def test_a_program_that_is_healthy_and_does_no_work_is_hung(stand_in):
    async with stand_in.running(step_timeout=0.5) as engine:
        with pytest.raises(Unavailable, match=r"made no progress for 0\.5 s"):
            await answer(engine, "wait")
        assert ONE in await answer(engine)


async def test_requests_that_time_out_one_after_another_add_up_to_a_hang(stand_in):
    async with stand_in.running(step_timeout=1, idle_timeout=0.4) as engine:
        stand_in.set("mute")
        statuses = []
        while 503 not in statuses:
            with pytest.raises(TokenrigError) as raised:
                await answer(engine)
            statuses.append(raised.value.status)
    assert statuses[0] == 504


async def test_llama_server_is_hung_only_when_its_steps_stop(stand_in):
    async with stand_in.running("llama-server", step_timeout=1) as engine:
        reading = asyncio.create_task(rest(await waiting(engine)))
        await until(lambda: len(stand_in.read("steps")) > 25)
        assert not reading.done()
        stand_in.set("stuck")
        with pytest.raises(Unavailable, match="made no progress"):
            await reading


async def test_closing_fails_requests_and_ends_even_those_deaf_to_sigterm(stand_in):
    stand_in.set("family", "escapee")
    async with stand_in.running() as engine:
        stream = await waiting(engine)
        sizes = [psutil.Process(pid).memory_info().rss for pid in stand_in.survivors()]
        assert len(sizes) == 3
        assert engine.resident_bytes() == pytest.approx(sum(sizes), rel=0.1)
        await engine.close()
        assert (stand_in.survivors(), engine.resident_bytes()) == ([], 0)
        for late in (rest(stream), answer(engine)):
            with pytest.raises(Unavailable, match="m was unloaded"):
                await late
    assert (stand_in.read("terms"), stand_in.losses) == ([{}], [])


async def test_the_orphans_of_a_crash_are_ended_before_the_restart(stand_in):
    stand_in.set("family")
    async with stand_in.running():
        (orphan,) = stand_in.last["children"]
        kill(stand_in)
        await until(lambda: len(stand_in.read("starts")) == 2)
        assert orphan not in stand_in.survivors()


def test_a_server_keeps_the_last_lines_from_clients_and_leaves_nothing_when_killed(stand_in):
    stand_in.set("family")
    config = f"""[models.m]
    engine = "vllm"
    source = "{stand_in.folder}/model"
    command = {json.dumps(stand_in.command)}
    """
    with Server(config=config, http_proxy="http://127.0.0.1:1", no_proxy="") as server:
        reply = server.ask("/v1/completions", {"model": "m", "prompt": "hi"}).json()
        failed = server.ask("/v1/completions", {"model": "m", "prompt": "die"})
        assert (failed.status, b"loading" in failed.body) == (503, False)
        server.wait_for_log("loading with")
        assert server.ask("/v1/completions", {"model": "m", "prompt": "hi"}).status == 200
        assert reply["choices"][0]["text"] == "one two three"
        assert stand_in.last["environment"]["VLLM_API_KEY"] not in server.log
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) == 3
        server.process.kill()
        wait_until(lambda: not stand_in.survivors(), timeout=20)
    shutil.rmtree(Path(stand_in.last["socket"]).parent, ignore_errors=True)
