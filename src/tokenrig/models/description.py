"""What the small files beside a safetensors model say about its prompts and end tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenrig.core.textfile import read_json_object, read_text


@dataclass(frozen=True)
class Description:
    chat_template: str | None
    named_tokens: dict[str, str]
    other_special_tokens: list[str]
    # tokenizer_config.json's list, by id. It can be longer than tokenizer.json's.
    added_tokens: list[dict[str, Any]]
    end_ids: frozenset[int]


def read_description(folder: Path) -> Description:
    def optional(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    settings = optional("tokenizer_config.json")
    tokens = optional("special_tokens_map.json") | {k: v for k, v in settings.items() if v}
    named = {key: _content(value) for key, value in tokens.items() if key.endswith("_token")}
    others = tokens.get("extra_special_tokens") or tokens.get("additional_special_tokens") or []
    if isinstance(others, dict):
        named |= {key: _content(value) for key, value in others.items()}
        others = []
    added = settings.get("added_tokens_decoder") or {}

    end_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids = optional(name).get("eos_token_id")
        end_ids.update(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))

    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    else:
        template = (optional("chat_template.json") | settings).get("chat_template") or ""
    if isinstance(template, list):
        template = next((t["template"] for t in template if t.get("name") == "default"), "")

    return Description(
        chat_template=template or None,
        named_tokens={key: text for key, text in named.items() if text},
        other_special_tokens=[text for text in map(_content, others) if text],
        added_tokens=[added[i] for i in sorted(added, key=int)],
        end_ids=frozenset(end_ids),
    )


def _content(token: object) -> str:
    """A token is written as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
