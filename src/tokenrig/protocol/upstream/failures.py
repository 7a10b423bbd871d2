"""Translates a remote's errors and headers into ours, and decides whether to retry."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenrig.core.errors import OF_THE_REQUEST, TokenrigError, error_with_status
from tokenrig.protocol.chunks import error_message
from tokenrig.protocol.secrets import Secrets, one_line

BAD_GATEWAY = 502
# Agents shorten their conversation when they get this code.
TOO_LONG = "context_length_exceeded"
# A remote that asks for a longer wait has its error passed on, with the wait.
LONGEST_WAIT = 60.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0
_LONGEST_MESSAGE = 2000
# OpenAI shows a wrong key's first and last characters.
_MASKED_KEY = re.compile(r"[\w-]*\*{4,}[\w-]*")
# How providers and servers say that a prompt doesn't fit the model's context.
_TOO_LONG = re.compile(
    "|".join(
        (
            # OpenAI, Azure, DeepSeek, OpenRouter, Mistral, vLLM and xAI.
            r"maximum (context|prompt) (length|size)",
            r"context.(length|window).exceed|exceed_context_size|model_max_prompt_tokens",
            # Anthropic, Bedrock, Ollama and Z.ai.
            r"(prompt|input).(is.)?too.long|prompt exceeds max",
            # llama-server, LM Studio, SGLang, Together, and vLLM's engine.
            r"(exceed(s|ed)?|(longer|greater|larger) than) (the |this )?(model.{0,2} )?"
            r"(available |max(imum)? )?(context (length|window|limit|size)|model length)",
            r"context (length|window|size) (of|is) only|maximum allowed (input )?length \(\d+ tok",
            r"cannot truncate prompt|n_keep.{0,20}>.{0,3}n_ctx",
            # Servers that give the prompt's count and then the limit. A quota is no such limit.
            r"((input|prompt) length( of)?|(input|prompt|messages?) (has|have|contains?)) \(?\d"
            r"(?=.{0,80}token)(?!.{0,120}\bper (min|hour|day)).{0,60}(exceed|context|maximum)",
            # Gemini and Copilot.
            r"(input|prompt) token count.{0,40} exceeds",
            # Groq, Cerebras and vLLM.
            r"reduce the length of the (input|messages|prompt)",
            # Moonshot, Alibaba, Cohere and TGI.
            r"exceeded model token limit|range of input length|too many tokens: ",
            r"inputs. tokens \+ .max_new_tokens|inputs. must have less than \d+ tokens",
        )
    ),
    re.I,
)
_QUOTED_MESSAGE = re.compile(r"""["']role\\*["']: ?\\*["']""")
_REQUEST_IDS = (
    "x-request-id",
    "request-id",
    "apim-request-id",
    "x-amzn-requestid",
    "mistral-correlation-id",
    "x-generation-id",
)
_RATE_LIMIT = re.compile(r"(x-|anthropic-)?ratelimit[a-z0-9-]{0,64}")
_MAX_HEADERS, _LONGEST_HEADER = 32, 256
_LASTING = (
    "insufficient_quota",
    "malformed_reply",
    "event_too_large",
    "untrusted_certificate",
    "upstream_redirect",
)
# For an error inside a reply of status 200, by its code or else its type.
_STATUSES = {
    "invalid_request_error": 400,
    TOO_LONG: 400,
    "content_filter": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "model_not_found": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "server_error": 500,
    "model_unavailable": 503,
    "overloaded_error": 503,
    "upstream_unreachable": 503,
    "upstream_timeout": 504,
}


def bad_reply(message: str, code: str = "malformed_reply") -> TokenrigError:
    return error_with_status(BAD_GATEWAY, message, code=code)


def read_error(
    status: int | None, body: bytes, secrets: Secrets, remedy: str = ""
) -> TokenrigError:
    """`status` is None for an error that came inside a reply."""
    detail = _detail(body)
    kind, code, param = (_word(detail.get(name), secrets) for name in ("type", "code", "param"))
    status = status or _status(detail, code, kind)
    message = secrets.quote(error_message(body) + _providers_cause(detail), _LONGEST_MESSAGE)
    said = f"{code} {kind} {'' if quotes_request(message) else message}"
    # Some servers report a long prompt with a 5xx status, but a retry would fail in the same way.
    if status in (*OF_THE_REQUEST, 500, BAD_GATEWAY) and _TOO_LONG.search(said):
        status, code = 400, TOO_LONG
    if status == 401:
        message = _MASKED_KEY.sub("****", message)
    message = message or f"The remote answered with status {status} and no text."
    error = error_with_status(status, f"{message} {remedy}".rstrip(), param=param, code=code)
    error.kind = kind
    return error


def quotes_request(message: str) -> bool:
    """Whether a refusal repeats the request, so that a word in it may be the client's own."""
    return bool(_QUOTED_MESSAGE.search(message))


def passed_headers(given: Mapping[str, str], secrets: Secrets) -> dict[str, str]:
    """The headers of a reply that are passed to our client: rate limits and the request's id."""
    headers = {name.lower(): value for name, value in given.items()}
    limits = [name for name in headers if _RATE_LIMIT.fullmatch(name)][:_MAX_HEADERS]
    passed = {name: headers[name] for name in limits}
    if id := next(filter(None, map(headers.get, _REQUEST_IDS)), None):
        passed["x-upstream-request-id"] = id
    return {
        name: secrets.hide_in_text(value.encode()).decode()
        for name, value in passed.items()
        if value.isascii() and value.isprintable() and len(value) <= _LONGEST_HEADER
    }


def is_retryable(error: TokenrigError, should_retry: str | None = None) -> bool:
    """Whether the same request may succeed later. `should_retry` is that header's value."""
    if should_retry in ("true", "false"):
        return should_retry == "true"
    if error.code in _LASTING:
        return False
    return error.status in (408, 409, 429) or (error.status >= 500 and error.status != 501)


def backoff(retry: int, asked: float | None, chance: float) -> float:
    """Seconds to wait before a retry, which is counted from 0.

    `asked` is the remote's Retry-After. `chance` is a random number from 0 to 1, for jitter.
    """
    if asked is not None:
        return asked + chance * min(asked / 10, 1)
    return min(_FIRST_BACKOFF * 2.0**retry, _LONGEST_BACKOFF) * (1 - chance / 2)


def _detail(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return {}
    # Gemini wraps its error in a list.
    value = value[0] if isinstance(value, list) and value else value
    while isinstance(value, dict) and isinstance(value.get("error"), dict):
        value = value["error"]
    return value if isinstance(value, dict) else {}


def _providers_cause(detail: dict[str, Any]) -> str:
    """OpenRouter's message says only that its provider failed, and this holds the reason."""
    metadata = detail.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    return f": {error_message(raw.encode(errors='replace'))}" if isinstance(raw, str) else ""


def _word(value: object, secrets: Secrets) -> str | None:
    """An error's type, code or param, with keys hidden.

    Programs match on these, so a placeholder key such as "token" is not hidden in them.
    """
    if not isinstance(value, str):
        return None
    return one_line(secrets.hide_in_text(value.encode(errors="replace")).decode()) or None


def _status(detail: dict[str, Any], code: str | None, kind: str | None) -> int:
    for name in ("code", "status", "status_code"):
        if re.fullmatch(r"[45][0-9][0-9]", given := str(detail.get(name))):
            return int(given)
    return _STATUSES.get(code or "") or _STATUSES.get(kind or "", BAD_GATEWAY)
