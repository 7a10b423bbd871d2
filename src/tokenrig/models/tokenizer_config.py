"""Reads a safetensors model's chat templates, special tokens and end tokens from its configs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenrig.core.textfile import read_json_object, read_text
from tokenrig.core.validation import shaped

S = TypeVar("S", bound=msgspec.Struct)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class ListedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[int, ListedToken] | None = None
    additional_special_tokens: list[str | ListedToken] | None = None
    extra_special_tokens: list[str | ListedToken] | dict[str, str | ListedToken] | None = None


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class TokenizerDescription:
    chat_template: str | None
    named_tokens: dict[str, str]
    other_special_tokens: list[str]
    # tokenizer_config.json's list, by id. It can be longer than tokenizer.json's.
    added_tokens: list[ListedToken]
    end_ids: frozenset[int]
    # The chat template named tool_use, if there is one.
    tool_template: str | None = None


def read_description(folder: Path) -> TokenizerDescription:
    named: dict[str, str] = {}
    others: list[str] = []
    added: dict[int, ListedToken] = {}
    template: str | list[_NamedTemplate] = ""
    # A later file overrides an earlier one.
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        raw, config = _read(folder / name, _TokenizerConfig)
        extra = config.extra_special_tokens or []
        by_name = {key: token for key, token in raw.items() if key.endswith("_token")}
        if isinstance(extra, dict):
            by_name, extra = by_name | extra, []
        named |= {key: text for key, token in by_name.items() if (text := _content(token))}
        others += filter(None, map(_content, [*(config.additional_special_tokens or ()), *extra]))
        added = config.added_tokens_decoder or added
        template = config.chat_template or template

    listed = template if isinstance(template, list) else []
    for_tools = next((t.template for t in listed if t.name == "tool_use"), None)
    if (folder / TOOL_TEMPLATE).exists():
        for_tools = read_text(folder / TOOL_TEMPLATE)
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = next((t for t in template if t.name == "default"), template[0]).template

    end_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids = _read(folder / name, _EndTokens)[1].eos_token_id
        end_ids.update([ids] if isinstance(ids, int) else ids or ())

    return TokenizerDescription(
        chat_template=template or None,
        named_tokens=named,
        other_special_tokens=others,
        added_tokens=[added[id] for id in sorted(added)],
        end_ids=frozenset(id for id in end_ids if id >= 0),
        tool_template=for_tools or None,
    )


def _read(path: Path, shape: type[S]) -> tuple[dict[str, Any], S]:
    raw = read_json_object(path) if path.exists() else {}
    return raw, shaped(raw, shape, path)


def _content(token: object) -> str:
    """A token is written as its text, or as an object that holds it."""
    if isinstance(token, ListedToken):
        return token.content
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
