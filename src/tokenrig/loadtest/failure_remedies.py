"""The advice that is shown to the user when requests fail or the tester is overloaded."""

from tokenrig.loadtest.recording.reply_reader import Failed
from tokenrig.loadtest.result import Level
from tokenrig.protocol.upstream.failures import quotes_request
from tokenrig.protocol.upstream.refusal_fixes import LIMIT_OUT_OF_RANGE

LOST_SENDER = "a sender was lost, with its part of the load"
_CHECK_KEY = "Name the variable that holds a valid key with --api-key-env."
_CHECK_PROXY = "Check HTTPS_PROXY and HTTP_PROXY, or add the host to NO_PROXY."
_CHECK_REQUEST = "Check --model and the request options. Fields in --extra are never changed."
_LESS_LOAD = "Lower the load, or raise the quota."
_FELL_BACK = "The server's log says why it fell back. To measure the fallback, give it as --model."
_FROM_THE_START = {
    "connect": "Check the URL, and that the server is running.",
    "tls": "Check that the URL should be https://. To trust a private CA, give --ca-file.",
    "proxy": _CHECK_PROXY,
    "malformed_reply": "Check the URL's scheme, port and path.",
    "empty_reply": "Check the URL's path.",
    "closed_early": "Check the server's log, and whether the URL should be https://.",
    "compressed_reply": "Compression holds chunks back. Switch it off in the server or the proxy.",
    "stream_error": "Check --model and the key.",
    "other_model": _FELL_BACK,
    "http_400": _CHECK_REQUEST,
    "http_401": _CHECK_KEY,
    "http_403": _CHECK_KEY,
    "http_404": "Check --model and the URL's path.",
    "http_405": "Check the URL's path.",
    "http_407": _CHECK_PROXY,
    "http_422": _CHECK_REQUEST,
    "http_429": _LESS_LOAD,
}
_UNDER_LOAD = {"http_401": "The key or token may have expired.", "http_429": _LESS_LOAD}
# Advice for each field that a server may name when it refuses a request.
_BY_FIELD = {
    "ignore_eos": "If the server doesn't know ignore_eos, leave --ignore-eos out.",
    **dict.fromkeys(
        ("thinking", "chat_template_kwargs", "reasoning_effort", "reasoning.effort"),
        "Leave --thinking out, or switch thinking in the server's own words with --extra.",
    ),
    "temperature": "Leave --temperature out, or give --reasoning-model.",
    "max_completion_tokens": "For a reasoning model, give --reasoning-model.",
    "stream_options": "If the server doesn't know stream_options, give --no-usage.",
}


def explain(failure: Failed) -> str:
    """The cause and its remedy, for a run in which nothing succeeded.

    The failure's detail must already be safe to show.
    """
    remedy = _FROM_THE_START.get(failure.cause)
    if failure.cause.startswith("http_3"):
        remedy = "Give the URL that answers."
    elif failure.cause in ("http_400", "http_422") and not quotes_request(failure.detail):
        remedy = next((r for field, r in _BY_FIELD.items() if field in failure.detail), remedy)
        if LIMIT_OUT_OF_RANGE.match(failure.detail):
            remedy = "Give a --max-tokens that the server allows beside the prompt."
    said = f"{failure.cause}: {failure.detail}"
    return f"{said}\n{remedy}" if remedy else said


def remedy_under_load(cause: str) -> str | None:
    """The remedy for a failure in a run where other requests succeeded."""
    return _UNDER_LOAD.get(cause)


def remedy_for_saturation(level: Level) -> str:
    if level.client.reason == LOST_SENDER:
        return "Run that level again."
    if "client_resources" in level.errors:
        return "Raise the open-file limit (ulimit -Hn), give more --processes, or lower the load."
    return "Give the tester cores of its own, with as many --processes, or lower the load."
