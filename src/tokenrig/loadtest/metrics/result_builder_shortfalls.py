"""Where a level's load was not the one asked for, through no fault of the tester."""

from collections.abc import Iterator

from tokenrig.loadtest.metrics.client_saturation import bearable_delay_ms
from tokenrig.loadtest.result import Level, Settings

_MOST = 0.8


def shortfalls(settings: Settings, level: Level, *, cut_short: bool) -> Iterator[str]:
    """`cut_short` is for a level that the run's end broke off, which explains its length."""
    at, took_s, sent = f"At {level.label}", level.duration_s, level.requests.total
    if not (level.requests.ok and took_s):
        return
    client, delay = level.client, level.start_delay_ms
    if delay and delay.p99 > 2 * bearable_delay_ms(level) and not client.limited:
        achieved = ""
        if client.sent_per_s and client.scheduled_per_s:
            achieved = (
                f" It got {client.sent_per_s:,.1f} a second of {client.scheduled_per_s:,.1f}."
            )
        yield (
            f"{at}, requests waited up to {delay.max:,.0f} ms for the server to take a connection."
            f"{achieved} That wait is in start_delay_ms and the SLOs, but not in TTFT or latency."
        )
    if cut_short:
        return
    if (level.concurrency or 0) > sent:
        yield f"{at}, there were fewer requests than users, so not all of them took part."
    if settings.ramp_s and not settings.duration_s and took_s < settings.ramp_s:
        yield f"{at}, the requests ran out before the ramp reached that load. Give --duration."
    if settings.rate and sent < (settings.requests or 0):
        yield f"{at}, conversations ended early: {sent} of {settings.requests} requests were sent."
    asked_s = settings.duration_s
    if asked_s and took_s < _MOST * asked_s and not settings.trace:
        yield (
            f"{at}, the last request ended after {took_s:.3g} s of the {asked_s:g} s asked, and no "
            "other was due in time. Rates are over that shorter time: over the whole, it would be "
            f"{level.requests.ok / asked_s:,.3g} requests a second."
        )
