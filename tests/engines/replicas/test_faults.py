"""Replicas in a runtime, over workers that fail exactly when a test says."""

import contextlib

import pytest

from tests.runtime.rig import CLOSE_S, DRAIN_S, LOAD_S, MIB, REQUEST, FakeEngine, Rig
from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, Overloaded, Unavailable
from tokenrig.core.events import Finish, Text, Usage
from tokenrig.core.requests import Generation, RawText
from tokenrig.engines.engine import load_or_close
from tokenrig.engines.replicas import engine as replicas
from tokenrig.runtime import model_pool

ONE, TWO = "m (replica 1)", "m (replica 2)"


class Worker(FakeEngine):
    activity = Activity(1, 2, 3, 4, 5)
    node = None

    def finish(self):
        self.streams.pop(0).put([Text(0, "m"), Finish(0, "stop"), Usage(1, 1)])


class Fleet(Rig):
    async def _start(self, launch):
        return await replicas.start(launch, self._start_one)

    async def _start_one(self, launch):
        worker = Worker(self, launch)
        worker.info = EngineInfo("fake", "generate", 100, launch.settings.slots, cache_tokens=9000)
        self.engines.append(worker)
        self.started.append((launch.name, self.loop.now))
        await load_or_close(worker.load(), worker)
        return worker

    def holder(self):
        (worker,) = (worker for worker in self.engines if worker.streams)
        return worker

    def loads(self):
        return [tally.load for tally in self.runtime.status("m").replicas]


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(model_pool, "usable_cores", lambda: 12)
    with contextlib.ExitStack() as stack:

        def make(replicas=2, *, load=True, limit=None, waiting=9, others=(), **settings):
            models = {"m": ModelSettings("10", replicas=replicas, **settings), **dict(others)}
            rig = Fleet(models, limit=limit, waiting=waiting)
            stack.callback(rig.close)
            if load:
                rig.do(rig.runtime.load("m"), wait=LOAD_S).result()
            return rig

        yield make


def test_threads_are_divided_and_all_else_is_summed(make):
    rig = make(3, slots=2, waiting=1)
    assert [worker.threads for worker in rig.engines] == [4, 4, 4]
    status = rig.runtime.status("m")
    assert (status.memory, status.resident, status.info.slots) == (30 * MIB, 30 * MIB, 6)
    assert status.activity == Activity(3, 6, 9, 12, 15)
    *taken, refused = (rig.ask("m") for _ in range(8))
    assert isinstance(refused.exception(), Overloaded)
    assert (any(task.done() for task in taken), rig.loads()) == (False, [3, 2, 2])


def test_another_busy_model_takes_its_cores_from_all_replicas(make):
    rig = make(others={"other": ModelSettings("1", replicas=2, threads=3)})
    rig.ask("m")
    rig.ask("other", wait=LOAD_S)
    assert (rig.engine(ONE).threads, rig.engine(TWO).threads) == (3, 3)


@pytest.mark.parametrize("settings", [{}, {"memory": "10MiB"}])
def test_a_model_is_refused_unless_all_of_its_replicas_fit(make, settings):
    rig = make(3, load=False, limit=25, **settings)
    error = rig.ask("m", wait=LOAD_S + CLOSE_S).exception()
    assert "30 MiB for 3 replicas" in error.message
    assert rig.engines == []


def test_a_popular_prompt_spills_over_and_each_conversation_stays_where_it_is(make):
    def ask(user):
        rig.ask("m", request=Generation((RawText("s" * 8000 + user * 2000),)))

    rig = make()
    for user in "abcde":
        ask(user)
    assert rig.loads() == [5, 0]
    for user in "fghij":
        ask(user)
    assert rig.loads() == [5, 5]
    ask("f")
    ask("g")
    assert rig.loads() == [5, 7]


def test_a_request_with_no_token_moves_and_one_with_tokens_fails(make):
    rig = make()
    begun, _, queued = (rig.ask("m") for _ in range(3))
    rig.engine(ONE).streams[0].put([Text(0, "m")])
    rig.engine(ONE).crash()
    assert isinstance(begun.exception(), Unavailable)
    assert (rig.state("m"), rig.loads()) == ("loaded", [0, 2])
    assert rig.runtime.status("m").activity == Activity(1, 2, 3, 8, 10)
    for _ in range(2):
        rig.engine(TWO).finish()
    rig.loop.advance(CLOSE_S + LOAD_S)
    assert queued.result() == "m"
    first = rig.runtime.status("m").replicas[0]
    assert (first.serving, first.losses, first.moved) == (True, 1, 1)


def test_a_request_that_loses_its_worker_avoids_that_node(make):
    rig = make(3)
    for worker, node in zip(rig.engines, "aab", strict=True):
        worker.node = node
    rig.ask("m")
    rig.engine(ONE).crash()
    assert rig.loads() == [0, 0, 1]


def test_a_request_that_kills_workers_gets_only_three(make):
    rig = make()
    task = rig.ask("m")
    for _ in range(3):
        rig.holder().crash()
        rig.loop.advance(CLOSE_S + LOAD_S)
    assert "may be the cause" in task.exception().message
    rig.loop.advance(10)
    assert [tally.serving for tally in rig.runtime.status("m").replicas] == [True, True]


def test_a_client_that_leaves_after_a_move_frees_its_place(make):
    rig = make()
    task = rig.ask("m")
    rig.holder().crash()
    worker = rig.holder()
    task.cancel()
    rig.loop.advance()
    assert (worker.streams, rig.loads()) == ([], [0, 0])


def test_starts_that_fail_are_ever_further_apart_while_the_other_serves(make):
    rig = make()
    rig.broken[ONE] = Unavailable("No room.")
    rig.engine(ONE).crash()
    rig.loop.advance(30)
    times = [when for name, when in rig.started if name == ONE][1:]
    assert [times[n + 1] - times[n] - LOAD_S - CLOSE_S for n in range(4)] == [1, 2, 4, 8]
    task = rig.ask("m")
    rig.engine(TWO).finish()
    del rig.broken[ONE]
    rig.loop.advance(30)
    assert (task.result(), rig.engine(ONE).serving) == ("m", True)


def test_with_none_left_a_request_waits_for_one_start_and_for_no_pause(make):
    rig = make(1)
    for _ in range(5):
        rig.engine(ONE).crash()
        task = rig.ask("m", wait=CLOSE_S + LOAD_S)
        rig.engine(ONE).finish()
        rig.loop.advance()
        assert task.result() == "m"
    rig.broken[ONE] = Unavailable("No room.")
    rig.engine(ONE).crash()
    error = rig.ask("m", wait=2 * CLOSE_S + LOAD_S).exception()
    assert error.message == "No replica of m is left, and none could be started. No room."
    assert (rig.state("m"), rig.engines) == ("unloaded", [])


@pytest.mark.parametrize(
    ("error", "state"), [(Unavailable("No room."), "loaded"), (CannotRun("No."), "unloaded")]
)
def test_a_load_survives_one_workers_bad_luck_but_not_a_refusal(make, error, state):
    rig = make(load=False)
    rig.broken[TWO] = error
    rig.do(rig.runtime.load("m"), wait=LOAD_S + 2 * CLOSE_S)
    assert rig.state("m") == state


def test_unloading_drains_a_moved_request_and_ends_a_replacement_that_is_loading(make):
    rig = make()
    task = rig.ask("m")
    unloading = rig.do(rig.runtime.unload("m"))
    rig.holder().crash()
    rig.loop.advance(CLOSE_S + LOAD_S / 2)
    rig.holder().finish()
    rig.loop.advance(CLOSE_S)
    assert (task.result(), unloading.result(), rig.engines) == ("m", True, [])


def test_a_request_that_outlasts_the_drain_is_not_moved(make):
    rig = make()
    task = rig.ask("m", request=REQUEST)
    rig.do(rig.runtime.unload("m"), wait=DRAIN_S + CLOSE_S)
    assert "unloaded" in task.exception().message
    assert (len(rig.started), rig.engines) == (2, [])
