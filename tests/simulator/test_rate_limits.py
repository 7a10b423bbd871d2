import openai
import pytest

from tests.support.simulator import Simulator
from tokenrig.simulator.rate_limits import Quota


def test_the_sdk_sees_a_rate_limit_once_the_requests_are_used_up():
    with Simulator("--ttft", 0, "--rpm", 2, "--tpm", 100) as simulator:
        create = simulator.client().completions.with_raw_response.create
        request = {"model": "m", "prompt": "a b c", "max_tokens": 2}
        first, second = create(**request), create(**request, stream=True)
        with pytest.raises(openai.RateLimitError, match="2 requests per minute") as refusal:
            create(**request)
        stats = simulator.stats()
    assert first.headers["x-ratelimit-remaining-tokens"] == "95"
    assert second.headers["x-ratelimit-remaining-requests"] == "0"
    headers = refusal.value.response.headers
    assert refusal.value.code == "rate_limit_exceeded"
    assert 0 < int(headers["retry-after-ms"]) <= int(headers["retry-after"]) * 1000 <= 60_000
    assert (stats["requests_started"], stats["requests_refused"]) == (2, 1)


def test_the_wait_ends_exactly_when_enough_charges_have_lapsed():
    quota = Quota(None, 100)
    assert not any(quota.charge(30, now).refusal for now in (0, 10, 20))
    headers, refusal = quota.charge(60, 25.5)
    assert "100 tokens per minute" in refusal.message
    assert (headers["retry-after"], headers["retry-after-ms"]) == ("45", "44500")
    assert quota.charge(60, 69.9).refusal
    assert quota.charge(60, 70).headers["x-ratelimit-remaining-tokens"] == "10"


def test_a_refusal_costs_nothing():
    quota = Quota(1, 100)
    assert "more than the whole quota" in quota.charge(101, 0).refusal.message
    assert quota.charge(100, 0).refusal is None


def test_without_a_quota_there_are_no_headers():
    assert Quota(None, None).charge(10**9, 0) == ({}, None)
