"""Any order of requests, departures, loads, unloads, crashes and waits."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.runtime.rig import DRAIN_S, MIB, Rig
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import TokenrigError, Unavailable

LIMIT, IDLE_S = 100, 60
MODELS = {"a": 30, "b": 50, "c": ModelSettings("80", fallback=("a",)), "d": 70, "huge": 120}
NAMES = st.sampled_from(list(MODELS))
PICK = st.integers(0, 99)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rig = Rig(MODELS, limit=LIMIT, idle=IDLE_S)
        self.tasks, self.unloads = [], set()

    def serving(self):
        return [engine for engine in self.rig.engines if engine.serving]

    def busy(self):
        return [engine for engine in self.rig.engines if engine.streams]

    @rule(name=NAMES, wait=st.sampled_from([0, 1, 3]))
    def ask(self, name, wait):
        self.tasks.append(self.rig.ask(name, wait))

    @rule(name=NAMES)
    def load(self, name):
        self.tasks.append(self.rig.do(self.rig.runtime.load(name)))

    @rule(name=NAMES)
    def unload(self, name):
        self.unloads.add((name, self.rig.loop.now + DRAIN_S))
        self.tasks.append(self.rig.do(self.rig.runtime.unload(name)))

    @precondition(lambda self: self.tasks)
    @rule(pick=PICK, settle=st.booleans())
    def leave(self, pick, settle):
        self.tasks[pick % len(self.tasks)].cancel()
        if settle:
            self.rig.loop.advance()

    @precondition(busy)
    @rule(pick=PICK)
    def finish(self, pick):
        self.busy()[pick % len(self.busy())].finish()

    @precondition(serving)
    @rule(pick=PICK)
    def crash(self, pick):
        self.serving()[pick % len(self.serving())].crash()

    @rule(name=NAMES)
    def break_or_mend(self, name):
        if self.rig.broken.pop(name, None) is None:
            self.rig.broken[name] = Unavailable("Broken.")

    @rule(seconds=st.sampled_from([0, 0.5, 1, 2, DRAIN_S, IDLE_S]))
    def wait(self, seconds):
        self.rig.loop.advance(seconds)

    @invariant()
    def memory_loaded_models_under_the_limit(self):
        assert sum(engine.size for engine in self.rig.engines) <= LIMIT * MIB

    @invariant()
    def no_model_is_in_memory_twice(self):
        assert len({engine.name for engine in self.rig.engines}) == len(self.rig.engines)

    @invariant()
    def only_an_unload_whose_drain_ran_out_cuts_a_request(self):
        assert set(self.rig.cut) <= self.unloads

    def teardown(self):
        """If engines answer, everything ends, and then everything is unloaded."""
        for _ in range(4 * DRAIN_S):
            while self.busy():
                self.busy()[0].finish()
            self.rig.loop.advance(1)
        assert all(task.done() for task in self.tasks)
        errors = [task.exception() for task in self.tasks if not task.cancelled()]
        assert all(error is None or isinstance(error, TokenrigError) for error in errors)
        self.rig.loop.advance(IDLE_S + 5)
        assert {self.rig.state(name) for name in MODELS} == {"unloaded"}
        self.rig.close()


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(
    max_examples=200, stateful_step_count=40, report_multiple_bugs=False
)
