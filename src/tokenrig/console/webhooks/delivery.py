"""Posts a message in the form that its service takes, and says why if that fails."""

import base64
import hmac
import html
import os
import re
import time
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from tokenrig.console.webhooks.message import Message
from tokenrig.protocol.network import proxy_url_for
from tokenrig.protocol.secrets import Secrets

Kind = Literal["feishu", "slack", "json"]
TITLES: dict[Kind, str] = {"feishu": "Feishu", "slack": "Slack", "json": "Plain JSON"}

PATIENCE_S = 10
_LONGEST_REPLY = 2**14
# Shorter parts of a path are words, such as "services".
_SHORTEST_TOKEN = 9


class _FeishuReply(msgspec.Struct):
    code: int | None = None
    msg: str = ""
    # Older versions of Feishu's API use this in place of `code`.
    status_code: int | None = msgspec.field(default=None, name="StatusCode")


def body(kind: Kind, message: Message, secret: str | None, timestamp: int) -> bytes:
    document: object = message
    if kind == "slack":
        document = {"text": html.escape(message.text, quote=False), "mrkdwn": False}
    elif kind == "feishu":
        document = _for_feishu(message.text, secret, timestamp)
    return msgspec.json.encode(document)


def read_refusal(kind: Kind, status: int, reply: bytes) -> str | None:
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
    # Feishu has no way to escape <at> and other tags, or links in brackets.
    inert = re.sub(r"<(?![\d.=])", "\N{FULLWIDTH LESS-THAN SIGN}", text).replace("](", "] (")
    document: dict[str, object] = {"msg_type": "text", "content": {"text": inert}}
    if secret:
        # The time and the secret are the key, and what is signed is empty.
        signature = hmac.digest(f"{timestamp}\n{secret}".encode(), b"", "sha256")
        document |= {"timestamp": str(timestamp), "sign": base64.b64encode(signature).decode()}
    return document


async def post(kind: Kind, url: str, secret: str | None, message: Message) -> str | None:
    import aiohttp

    parts = urlsplit(url)
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE_S)) as session,
            session.post(
                url,
                data=body(kind, message, secret, int(time.time())),
                headers={"content-type": "application/json", "user-agent": "tokenrig"},
                allow_redirects=False,
                proxy=proxy_url_for(url, os.environ),
            ) as response,
        ):
            reply = b""
            while more := await response.content.read(_LONGEST_REPLY - len(reply)):
                reply += more
    # The exceptions' messages are not quoted, because they may contain the secret URL.
    except TimeoutError:
        return f"It did not answer within {PATIENCE_S} s."
    except aiohttp.ClientSSLError:
        return "No secure connection could be made. Check the URL and the host's certificate."
    except aiohttp.ClientConnectorError as error:
        why = os.strerror(code) if (code := error.errno or 0) > 0 else "Its host was not found"
        return f"It could not be reached. {why}."
    except (aiohttp.ClientError, ValueError) as error:
        return f"It gave no usable answer ({type(error).__name__})."
    refusal = read_refusal(kind, response.status, reply)
    *folders, last = parts.path.rstrip("/").split("/")
    tokens = [last, *(part for part in folders if len(part) >= _SHORTEST_TOKEN)]
    hidden = Secrets.of([*tokens, secret or "", parts.password or ""], parts.query)
    return refusal and hidden.quote(refusal)
