"""Rows of OpenAI's batch API, each of which wraps a whole request."""

from typing import Any

from tokenrig.loadtest.datasets.columns import FIELDS, LIMITS, Layout, plain
from tokenrig.loadtest.datasets.fields import unpacked
from tokenrig.loadtest.datasets.findings import Flaw, listed, shown
from tokenrig.loadtest.rows import CONVERSING, Endpoint

_PATHS = {"chat/completions": "chat", "completions": "completions", "embeddings": "embeddings"}
_PROMPTS = ("messages", "prompt", "input")
_TAKEN_APART = {*_PROMPTS, *LIMITS, "system", "model", "stream", "streamoptions"}


def unwrapped(
    record: dict[str, Any], layout: Layout, endpoint: Endpoint
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row as a flat record, and those fields of its body that are sent as they are."""
    key = layout.keys["body"]
    body = unpacked(key, record[key], dict)
    if url := record.get(layout.keys.get("url", "url")):
        _check_url(str(url), endpoint)
    if not any(plain(name) in _PROMPTS for name in body):
        raise Flaw(f"{key!r} has no prompt (found {listed(body)}). Add messages, prompt or input.")
    flat = {name: value for name, value in record.items() if name != key}
    fields = {}
    for name, value in body.items():
        quoted_number = isinstance(value, str) and FIELDS.get(name) in (int, float, bool)
        if quoted_number or plain(name) in _TAKEN_APART:
            flat[name] = value
        elif value is not None:
            fields[name] = value
    return flat, fields


def _check_url(url: str, endpoint: Endpoint) -> None:
    path = url.partition("?")[0].strip().rstrip("/").lower()
    meant = next((name for end, name in _PATHS.items() if path.endswith(end)), None)
    if meant is None:
        raise Flaw(f"the row is for {shown(url)}. Use rows for chat, completions or embeddings.")
    if meant != endpoint and not (meant == "chat" and endpoint in CONVERSING):
        raise Flaw(
            f"the row is for {shown(url)}, but the run is of {endpoint}. "
            f"Use --endpoint {meant}, or remove the row."
        )
