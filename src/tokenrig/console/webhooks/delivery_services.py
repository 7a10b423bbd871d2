"""What each kind of webhook is sent, and how it says no."""

import base64
import hmac
import html
import re
from typing import Literal

import msgspec

from tokenrig.console.webhooks.message import Message

Kind = Literal["feishu", "slack", "json"]
TITLES: dict[Kind, str] = {"feishu": "Feishu", "slack": "Slack", "json": "Plain JSON"}


class _FeishuReply(msgspec.Struct):
    code: int | None = None
    msg: str = ""
    # What it gave before `code`.
    status_code: int | None = msgspec.field(default=None, name="StatusCode")


def body(kind: Kind, message: Message, secret: str | None, timestamp: int) -> bytes:
    document: object = message
    if kind == "slack":
        document = {"text": html.escape(message.text, quote=False), "mrkdwn": False}
    elif kind == "feishu":
        document = _for_feishu(message.text, secret, timestamp)
    return msgspec.json.encode(document)


def refusal(kind: Kind, status: int, reply: bytes) -> str | None:
    said = reply.decode(errors="replace")
    if 300 <= status < 400:
        return f"It answered {status}. Redirects are not followed, so give the final URL."
    if not 200 <= status < 300:
        return f"It answered {status}: {said}" if said.strip() else f"It answered {status}."
    if kind != "feishu":
        return None
    try:
        answer = msgspec.json.decode(said, type=_FeishuReply)
    except (msgspec.DecodeError, RecursionError):
        answer = _FeishuReply()
    code = answer.status_code if answer.code is None else answer.code
    if code is None:
        return "It did not answer as Feishu does. Check the URL."
    return f"Feishu refused it with code {code}: {answer.msg}" if code else None


def _for_feishu(text: str, secret: str | None, timestamp: int) -> dict[str, object]:
    # It has no escape for <at> and other tags, or for links in brackets.
    inert = re.sub(r"<(?![\d.=])", "\N{FULLWIDTH LESS-THAN SIGN}", text).replace("](", "] (")
    document: dict[str, object] = {"msg_type": "text", "content": {"text": inert}}
    if secret:
        # The time and the secret are the key, and what is signed is empty.
        signature = hmac.digest(f"{timestamp}\n{secret}".encode(), b"", "sha256")
        document |= {"timestamp": str(timestamp), "sign": base64.b64encode(signature).decode()}
    return document
