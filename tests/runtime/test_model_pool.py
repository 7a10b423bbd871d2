import pytest

from tests.runtime.rig import CLOSE_S, DRAIN_S, LOAD_S, MIB, REQUEST
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.runtime import model_pool


def test_requests_that_arrive_together_load_once_even_if_the_first_leaves(make):
    rig = make({"a": 10})
    first, *_ = [rig.ask("a") for _ in range(5)]
    first.cancel()
    rig.loop.advance(LOAD_S)
    assert (rig.started, len(rig.engine("a").streams)) == (["a"], 4)


def test_a_failed_load_is_a_503_for_all_and_is_tried_again(make):
    rig = make({"a": 10})
    rig.broken["a"] = InvalidInput("No such file.")
    tasks = [rig.ask("a"), rig.ask("a", wait=LOAD_S + CLOSE_S)]
    assert [(t.exception().status, "No such file" in str(t.exception())) for t in tasks] == [
        (503, True)
    ] * 2
    assert rig.runtime.status("a").history.error == "No such file."
    rig.broken.clear()
    rig.use("a")
    assert rig.runtime.status("a").history.error is None


def test_a_bug_in_a_load_fails_its_requests_instead_of_leaving_them_waiting(make):
    rig = make({"a": 10})
    rig.broken["a"] = KeyError("oops")
    assert "oops" in rig.ask("a", wait=LOAD_S + CLOSE_S).exception().message


def test_idleness_counts_from_the_end_of_the_last_request(make):
    rig = make({"a": 10, "kept": ModelSettings("10", idle_unload="1h")}, idle=60)
    rig.use("kept")
    rig.ask("a", wait=600)
    rig.engine("a").finish()
    rig.loop.advance(59)
    assert rig.state("a") == "loaded"
    rig.loop.advance(1 + CLOSE_S)
    assert (rig.state("a"), rig.state("kept")) == ("unloaded", "loaded")


def test_a_request_during_an_idle_unload_is_served_after_a_reload(make):
    rig = make({"a": 10}, idle=60)
    rig.do(rig.runtime.load("a"), wait=LOAD_S + 60 + CLOSE_S / 2)
    assert rig.state("a") == "unloading"
    rig.use("a")
    assert rig.started == ["a", "a"]


def test_unloading_lets_requests_finish(make):
    rig = make({"a": 10})
    task = rig.ask("a", wait=LOAD_S)
    unloading = rig.do(rig.runtime.unload("a"), wait=DRAIN_S - 1)
    assert not unloading.done()
    rig.engine("a").finish()
    rig.loop.advance(CLOSE_S)
    assert (task.result(), unloading.result(), rig.engines) == ("a", True, [])
    assert rig.do(rig.runtime.unload("a")).result() is False


def test_a_request_that_outlasts_the_drain_gets_an_error(make):
    rig = make({"a": 10})
    task = rig.ask("a", wait=LOAD_S)
    assert rig.do(rig.runtime.unload("a"), wait=DRAIN_S + CLOSE_S).result()
    assert isinstance(task.exception(), Unavailable)


def test_unloading_ends_a_load_that_no_request_waits_for(make):
    rig = make({"a": 10})
    loading = rig.do(rig.runtime.load("a"))
    assert rig.do(rig.runtime.unload("a"), wait=CLOSE_S).result()
    assert "unloaded" in loading.exception().message


def test_a_lost_engine_is_replaced_by_the_next_request_and_others_carry_on(make):
    rig = make({"a": 10, "b": 10})
    lost, other = rig.ask("a"), rig.ask("b", wait=LOAD_S)
    rig.engine("a").crash()
    rig.use("a")
    assert "crashed" in lost.exception().message
    assert not other.done()
    assert rig.runtime.status("a").history.unloads == {"lost": 1}


def test_the_least_recently_used_model_makes_room(make):
    rig = make({"a": 40, "b": 40, "c": 40}, limit=100)
    for name in "abac":
        rig.use(name)
    assert [rig.state(name) for name in "abc"] == ["loaded", "unloaded", "loaded"]


def test_a_model_in_use_is_waited_for_and_not_evicted(make):
    rig = make({"a": 80, "b": 80}, limit=100)
    first = rig.ask("a", wait=LOAD_S)
    rig.ask("b", wait=DRAIN_S - 1)
    rig.engine("a").finish()
    rig.loop.advance(CLOSE_S + LOAD_S)
    assert (first.result(), len(rig.engine("b").streams), rig.cut) == ("a", 1, [])


def test_a_reply_that_is_made_but_unread_holds_no_model_and_is_not_lost(make):
    rig = make({"a": 80, "b": 80}, limit=100)
    unread = rig.do(rig.runtime.generate("a", REQUEST), LOAD_S).result()
    rig.engine("a").finish()
    rig.use("b")
    assert rig.do(unread.__anext__()).result()[0].text == "a"


def test_the_wait_for_room_ends_with_the_numbers(make):
    rig = make({"a": 80, "b": 60}, limit=100)
    rig.ask("a", wait=LOAD_S)
    error = rig.ask("b", wait=DRAIN_S + CLOSE_S).exception()
    assert (error.status, error.code) == (503, "insufficient_memory")
    assert all(figure in error.message for figure in ("30 MiB", "100 MiB", "a 80 MiB"))


def test_a_model_that_can_never_fit_evicts_nothing(make):
    rig = make({"a": 10, "huge": 400}, limit=100)
    rig.use("a")
    error = rig.ask("huge", wait=CLOSE_S).exception()
    assert "needs at least 200 MiB, and memory_limit is 100 MiB" in error.message
    assert rig.state("a") == "loaded"


def test_two_loads_that_fit_only_by_halves_take_turns(make):
    rig = make({"a": 80, "b": 80}, limit=100)
    tasks = [rig.ask("a"), rig.ask("b")]
    for name in "ab":
        rig.loop.advance(2 * LOAD_S + CLOSE_S)
        rig.engine(name).finish()
    rig.loop.advance()
    assert [task.result() for task in tasks] == ["a", "b"]


def test_a_model_that_has_grown_counts_as_it_is(make):
    rig = make({"a": 10, "b": 40}, limit=100)
    rig.use("a")
    rig.engine("a").size = 90 * MIB
    rig.use("b")
    assert rig.state("a") == "unloaded"


def test_a_configured_size_replaces_the_estimate(make):
    rig = make({"a": ModelSettings("400", memory="50MiB")}, limit=100)
    rig.use("a")
    assert rig.runtime.status("a").memory == 50 * MIB


def test_the_cores_are_shared_by_the_models_that_are_busy(make, monkeypatch):
    monkeypatch.setattr(model_pool, "usable_cores", lambda: 8)
    rig = make({"a": 10, "b": 10, "idle": 10})
    rig.use("idle")
    rig.ask("a", wait=LOAD_S)
    assert rig.engine("a").threads == 8
    rig.ask("b", wait=LOAD_S)
    assert (rig.engine("a").threads, rig.engine("b").threads) == (4, 4)
    rig.engine("b").finish()
    rig.loop.advance()
    assert rig.engine("a").threads == 8


@pytest.mark.parametrize("drain", [True, False])
def test_closing_refuses_new_requests_and_drains_if_asked(make, drain):
    rig = make({"a": 10})
    task = rig.ask("a", wait=LOAD_S)
    closing = rig.do(rig.runtime.close(drain=drain), wait=5)
    assert "shutting down" in rig.ask("a").exception().message
    assert (task.done(), closing.done()) == (not drain, not drain)
