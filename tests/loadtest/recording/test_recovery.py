import pytest

from tokenrig.loadtest.recording.recovery import _with_last_levels
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.records import Chunks, Record


@pytest.mark.parametrize("stream", [True, False])
def test_a_killed_runs_rates_hold_the_work_on_requests_that_left_no_record(stream):
    """Ten users join a tenth of a second apart. A request takes 2 s, and has 100 tokens."""
    killed_s, chunks = 7.55, Chunks([20_000 * n for n in range(1, 101)], ["a"] * 100)
    starts = sorted(user / 10 + 2 * turn for user in range(10) for turn in range(4))
    records = [
        Record(
            level=0,
            number=number,
            start_s=start,
            elapsed_ms=2000,
            output_tokens=100,
            token_source="usage",
            characters=100,
            chunk_count=100 if stream else None,
            chunks=chunks,
        )
        for number, start in enumerate(starts)
        if start + 2 <= killed_s
    ]
    settings = Settings(url="", model="m", concurrency=(10,), stream=stream)
    result = Result(id="r", status="running", started_at="", settings=settings)
    (level,) = _with_last_levels(result, lambda _: records).levels
    assert (level.requests.ok, level.output_tokens) == (30, 3000)
    # Until 4.9 s, the users were at work for 44.5 s in all.
    assert level.output_tokens_per_s == pytest.approx(44.5 * 50 / 4.9, rel=0.01)
    assert level.requests_per_s == pytest.approx(44.5 / 2 / 4.9, rel=0.01)
