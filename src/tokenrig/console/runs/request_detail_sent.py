"""A request's body as people read it. A dataset may have put anything in it."""

import json
import re
from collections.abc import Iterator

import msgspec

_INLINE_DATA = re.compile(r"(data:[\w.+/\\-]{1,100};base64,)[A-Za-z0-9+/\\=]{200,}")
_PICTURE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
# Of all the pictures of one request, in characters.
_ROOM_FOR_PICTURES = 2**21


class Message(msgspec.Struct, frozen=True):
    role: str
    text: str
    # `data:` URLs. Any other picture is only named in the text, so that none is fetched.
    pictures: list[str]


def abridged(body: str) -> str:
    """Indented, and with the size of each inline file in its place."""
    body = _without_data(body)
    try:
        return msgspec.json.format(body, indent=2)
    except (ValueError, RecursionError):
        return body


def messages(body: str) -> list[Message]:
    try:
        fields = msgspec.json.decode(body, type=dict[str, object])
    except (ValueError, RecursionError):
        # A hidden key can fall on an escape.
        return []
    found, room = [], _ROOM_FOR_PICTURES
    for role, parts in _turns(fields):
        texts, pictures = [], []
        for part in parts:
            match _with_image_url(part):
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case {"image_url": {"url": str(url)}} | {"image_url": str(url)}:
                    if len(url) <= room and _PICTURE.fullmatch(url):
                        pictures.append(url)
                        room -= len(url)
                    else:
                        texts.append(f"[picture: {url}]")
                case _:
                    texts.append(json.dumps(part, ensure_ascii=False))
        found.append(Message(role, _without_data("\n".join(texts)), pictures))
    return found


def _with_image_url(part: object) -> object:
    """An image of Messages, as chat has it."""
    match part:
        case {"source": {"media_type": str(kind), "data": str(data)}}:
            return {"image_url": f"data:{kind};base64,{data}"}
        case {"source": {"url": str(url)}}:
            return {"image_url": url}
    return part


def _turns(fields: dict[str, object]) -> Iterator[tuple[str, list[object]]]:
    conversation = _parts(fields.get("messages"))
    for name in ("system", "instructions", "prompt", "input"):
        match fields.get(name):
            case [{"role": _}, *_] as items:
                conversation = [*items, *conversation]
            case [int(), *_] as token_ids:
                yield name, [token_ids]
            case given if given:
                yield name, _parts(given)
    for message in conversation:
        if isinstance(message, dict):
            parts = [*_parts(message.get("content")), *_parts(message.get("tool_calls"))]
            if "call_id" in message:
                parts = [message]
            yield str(message.get("role", "message")), parts


def _parts(content: object) -> list[object]:
    return content if isinstance(content, list) else [] if content is None else [content]


def _without_data(text: str) -> str:
    def size(found: re.Match[str]) -> str:
        return f"{found[1]}… ({(found.end() - found.end(1)) * 3 / 4000:,.1f} kB)"

    return _INLINE_DATA.sub(size, text)
