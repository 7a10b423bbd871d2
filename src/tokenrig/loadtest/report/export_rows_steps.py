"""The log of one request, worked out from its times."""

import msgspec

from tokenrig.store.records import Record


class Step(msgspec.Struct, frozen=True, gc=False):
    step: str
    # Since the request's start, so what led up to it is negative.
    at_ms: float


def steps(record: Record) -> list[Step]:
    """Only those that the request reached, in order."""
    times = record.chunks.times_us if record.chunk_count is not None else []
    moments = {
        "due": None if record.start_delay_ms is None else -record.start_delay_ms,
        "waiting_for_connection": -record.wait_ms if record.wait_ms else None,
        # A request that never had a connection took no time.
        "sent": 0 if record.elapsed_ms else None,
        "first_byte": record.first_byte_ms,
        "first_chunk": times[0] / 1000 if times else None,
        "first_answer": record.first_answer_ms,
        "last_chunk": times[-1] / 1000 if times else None,
        "end": record.elapsed_ms,
    }
    return [Step(name, _whole_microseconds(at)) for name, at in moments.items() if at is not None]


def _whole_microseconds(milliseconds: float) -> float:
    """Cut as the chunks' times are, so that no step seems to come before an earlier one."""
    return int(round(milliseconds * 1000, 3)) / 1000
