import json

import pytest

from tokenrig.core.errors import error_with_status
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.failures import (
    backoff,
    is_retryable,
    passed_headers,
    read_error,
)


def test_waits_double_up_to_a_limit_and_are_never_less_than_asked():
    assert [backoff(retry, None, 0) for retry in (0, 1, 2, 19)] == [0.5, 1, 2, 8]
    assert backoff(1, None, 1) == 0.5
    assert [backoff(5, 2, chance) for chance in (0, 1)] == [2, 2.2]


def test_which_errors_may_pass():
    statuses = (400, 401, 403, 404, 408, 409, 413, 422, 429, 500, 501, 502, 503, 504, 529)
    passing = [status for status in statuses if is_retryable(error_with_status(status, ""))]
    assert passing == [408, 409, 429, 500, 502, 503, 504, 529]
    assert not is_retryable(error_with_status(429, "", code="insufficient_quota"))
    assert not is_retryable(error_with_status(500, ""), "false")
    assert is_retryable(error_with_status(400, ""), "true")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'[{"error": {"message": "listed"}}]', "listed"),
        (b'{"detail": "plain"}', "plain"),
        (b"<h1>Bad\n\x1b[2Jgateway</h1>", "<h1>Bad ?[2Jgateway</h1>"),
        (b'{"error": {"message": "\\ud800", "code": "\\ud800", "type": 3}}', "?"),
        (b"", "The remote answered with status 418 and no text."),
    ],
)
def test_an_error_of_any_shape_keeps_its_status(body, message):
    error = read_error(418, body, Secrets())
    assert (error.status, error.message) == (418, message)


def test_no_part_of_a_key_is_repeated():
    key = "sk-abc123456789"
    said = {"message": f"{key} or sk-ab*****6789 is wrong", "param": key}
    error = read_error(401, json.dumps({"error": said}).encode(), Secrets.of([f"Bearer {key}"]))
    assert error.message == "**** or **** is wrong"
    assert set(error.param) == {"*"}


@pytest.mark.parametrize(
    "said",
    [
        "This model's maximum context length is 512 tokens. However, you requested 900 tokens",
        "Your input exceeds the context window of this model.",
        "prompt is too long: 213462 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000",
        "Input is too long for requested model.",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "The input (900 tokens) is longer than the model's context length (512 tokens).",
        "The decoder prompt (length 900) is longer than the maximum model length of 512.",
        "request (900 tokens) exceeds the available context size (512 tokens), try increasing it",
        "tokens to keep from the initial prompt is greater than the context length",
        "prompt too long; exceeded max context length by 388 tokens",
        "Invalid request: Your request exceeded model token limit: 262144 (requested: 265424)",
        "Range of input length should be [1, 30720]",
        "invalid params, context window exceeds limit",
        "`inputs` tokens + `max_new_tokens` must be <= 512. Given: 900 `inputs` tokens",
        "You passed 700 input tokens and requested 32000 output tokens. However, the model's "
        "context length is only 8192 tokens, resulting in a maximum input length of 0 tokens.",
        "Please reduce the length of the input prompt.",
        "Input length 9000 exceeds the maximum allowed input length of 4096 tokens",
        "Input length 9000 exceeds maximum allowed token size 512",
        "Cannot truncate prompt with n_keep (9000) >= n_ctx (4096)",
        "Messages have 39388 tokens, which exceeds the max limit of 16384 tokens",
        "prompt has 9,000 tokens, but the configured context size is 4,096 tokens",
    ],
)
@pytest.mark.parametrize("status", [400, 422, 500, None])
def test_a_prompt_that_is_too_long_gets_the_code_that_agents_look_for(said, status):
    error = read_error(status, json.dumps({"error": {"message": said}}).encode(), Secrets())
    assert (error.status, error.code, error.message) == (400, "context_length_exceeded", said)


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (429, "Too many tokens: reduce the length of the prompt, or wait."),
        (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000"),
        (400, "max_tokens exceeds the limit of 8192"),
        (400, "Invalid: {'role': 'usr', 'content': 'What is your maximum context length?'}"),
        (400, "Input length 300 exceeds the maximum batch size of 256"),
        (400, "The prompt has 9000 tokens, which exceeds your 6000 tokens per minute"),
        (500, "Context size has been exceeded."),
    ],
)
def test_other_limits_are_not_taken_for_that(status, said):
    error = read_error(status, json.dumps({"error": said}).encode(), Secrets())
    assert error.status == status
    assert error.code != "context_length_exceeded"


def test_the_cause_that_a_router_wraps_is_read():
    raw = json.dumps({"error": {"message": "prompt is too long"}})
    body = {"error": {"message": "Provider returned error", "metadata": {"raw": raw}}}
    error = read_error(400, json.dumps(body).encode(), Secrets())
    assert error.message == "Provider returned error: prompt is too long"
    assert error.code == "context_length_exceeded"


def test_only_rate_limits_and_the_id_are_passed_on_and_never_a_key():
    key = "sk-abc123456789"
    given = {"X-RateLimit-Reset": "1s", "apim-request-id": key, "set-cookie": "a", "ratelimit": "é"}
    assert passed_headers(given, Secrets.of([key])) == {
        "x-ratelimit-reset": "1s",
        "x-upstream-request-id": "*" * len(key),
    }
