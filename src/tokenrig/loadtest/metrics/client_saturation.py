"""Detects that the tester, and not the server, was the bottleneck of a level.

Merged chunks alone prove nothing, because servers and proxies batch them too. They count against
the tester only when its own loop was late enough to have merged them. Likewise a late start counts
only as far as it was not spent waiting for the server to take a connection.
"""

from tokenrig.loadtest.result import Client, Distribution, Level

# Timers on a machine that is merely in use are this late now and then.
_HARMLESS_RARE_LAG_MS = 10
_HARMLESS_FREQUENT_LAG_MS = 5
_TOLERATED_ERROR = 0.1
_FULL_CORE = 0.9


def tolerated_delay_ms(level: Level) -> float:
    """How late the tester may be before it distorts the level's times."""
    first_response = level.ttft_ms or level.latency_ms
    return max(
        _HARMLESS_RARE_LAG_MS, _TOLERATED_ERROR * first_response.p50 if first_response else 0
    )


def fell_short(client: Client) -> bool:
    """Whether an open loop sent fewer requests a second than were due."""
    asked, sent = client.scheduled_per_s, client.sent_per_s
    return bool(asked and sent and sent < (1 - _TOLERATED_ERROR) * asked)


def saturation_reason(level: Level, own_delay: Distribution | None) -> str | None:
    """What held the tester back, if anything did."""
    client = level.client
    if "client_resources" in level.errors:
        return "it ran out of files, ports or memory"
    tolerated_ms = tolerated_delay_ms(level)
    if own_delay and own_delay.p99 > tolerated_ms:
        late = f"it started requests up to {own_delay.max:.0f} ms late"
        asked, sent = client.scheduled_per_s, client.sent_per_s
        if fell_short(client):
            return f"{late}, and sent {sent:,.1f} a second of the {asked:,.1f} asked"
        return late
    if client.cpu_share is not None and client.cpu_share > _FULL_CORE:
        return f"a sender used {client.cpu_share:.0%} of a core"
    lag, gap, merged = client.lag_ms, level.chunk_gap_ms, client.merged_share
    if lag is None or level.latency_ms is None:
        return None
    if lag.p99 > tolerated_ms:
        return f"it was up to {lag.max:.0f} ms late in reading"
    often_late = gap is not None and lag.p90 > max(_HARMLESS_FREQUENT_LAG_MS, gap.mean / 2)
    if often_late and merged is not None and merged > _TOLERATED_ERROR:
        return f"it read late, so that {merged:.0%} of the chunks came merged"
    return None
