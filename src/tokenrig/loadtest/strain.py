"""Whether the tester itself distorted a level.

Merged chunks alone prove nothing, because servers and proxies batch them too. They count against
the tester only when its own loop was late enough to have merged them.
"""

from tokenrig.loadtest.result import Level

# Timers on a machine that is merely in use are this late now and then.
_HARMLESS_RARE_LAG_MS = 10
_HARMLESS_FREQUENT_LAG_MS = 5
_TOLERATED_ERROR = 0.1
_FULL_CORE = 0.9
_SHORTEST_CPU_SAMPLE_S = 0.5


def strain(level: Level, cpu_s: float, wall_s: float) -> str | None:
    """What held the tester back, if anything did."""
    if "client_resources" in level.errors:
        return "it ran out of files, ports or memory"
    if wall_s >= _SHORTEST_CPU_SAMPLE_S and cpu_s > _FULL_CORE * wall_s:
        return f"it used {cpu_s / wall_s:.0%} of a core"
    lag, gap, merged = level.client.lag_ms, level.chunk_gap_ms, level.client.merged_share
    first_sign = level.ttft_ms or level.latency_ms
    if lag is None or first_sign is None:
        return None
    if lag.p99 > max(_HARMLESS_RARE_LAG_MS, _TOLERATED_ERROR * first_sign.p50):
        return f"it was up to {lag.max:.0f} ms late in reading"
    often_late = gap is not None and lag.p90 > max(_HARMLESS_FREQUENT_LAG_MS, gap.mean / 2)
    if often_late and merged is not None and merged > _TOLERATED_ERROR:
        return f"it read late, so that {merged:.0%} of the chunks came merged"
    return None
