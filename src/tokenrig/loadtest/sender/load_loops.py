"""From a stage's orders to the load that one sender puts on the server."""

from collections.abc import Callable
from itertools import islice

import msgspec

from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.sender.load_loops_arrivals import arrivals
from tokenrig.loadtest.sender.load_loops_closed_loop import ClosedLoop
from tokenrig.loadtest.sender.load_loops_open_loop import OpenLoop
from tokenrig.loadtest.sender.load_loops_pace import Length, Thinking
from tokenrig.loadtest.sender.messages import Prepare, Setup
from tokenrig.loadtest.workload.bodies import Bodies
from tokenrig.loadtest.workload.conversation import Supply
from tokenrig.loadtest.workload.conversation_script import Script
from tokenrig.loadtest.workload.dataset_cache import Deck
from tokenrig.loadtest.workload.synthetic import SyntheticPrompts


def make_load(setup: Setup, stage: Prepare, open_deck: Callable[[], Deck]) -> ClosedLoop | OpenLoop:
    settings, share = msgspec.json.decode(stage.settings, type=Settings), stage.share
    # A trace's own prompts would warm the cache for its replay.
    replay = settings.trace is not None and not stage.warmup
    deck = open_deck() if replay or settings.dataset else None
    synthetic = SyntheticPrompts(setup.words, settings.seed, stage.most_levels)
    script = Script(settings, synthetic, deck, stage.level, stage.first_place, stage.first_row)
    supply = Supply(script, Bodies(settings, setup.route.address, stage.dialect), share.numbers())
    seed = f"{settings.seed}/{stage.level}/{stage.warmup}"
    thinking = Thinking(settings.think_time_s, f"{seed}/{share.sender}")
    if stage.warmup:
        length, ramp_s = Length(share.of(settings.warmup)), None
    else:
        requests = None if settings.requests is None else share.of(settings.requests)
        length = Length(requests, settings.requests_per_user, settings.duration_s)
        ramp_s = settings.ramp_s
    _, rate = settings.loads()[stage.level]
    if rate and settings.arrival:
        times = arrivals(rate, settings.arrival, settings.burstiness, ramp_s, seed)
    elif replay and deck:
        times = (time / (settings.trace_speed or 1) for time in deck.times_s)
    else:
        return ClosedLoop(share, length, supply, thinking, ramp_s, settings.timeout_s)
    # Every sender works out the whole schedule, so that together they keep its shape.
    return OpenLoop(islice(times, share.sender, None, share.senders), length, supply, thinking)
