"""Posts one message, within a bounded time, and says why if it did not arrive."""

import os
import time
import urllib.request
from urllib.parse import urlsplit

from tokenrig.console.webhooks import delivery_services
from tokenrig.console.webhooks.message import Message
from tokenrig.protocol.secrets import Secrets

PATIENCE_S = 10
_LONGEST_REPLY = 2**14
# Shorter parts of a path are words, such as "services".
_SHORTEST_TOKEN = 9


async def post(
    kind: delivery_services.Kind, url: str, secret: str | None, message: Message
) -> str | None:
    import aiohttp

    parts = urlsplit(url)
    proxies = {} if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE_S)) as session,
            session.post(
                url,
                data=delivery_services.body(kind, message, secret, int(time.time())),
                headers={"content-type": "application/json", "user-agent": "tokenrig"},
                allow_redirects=False,
                proxy=proxies.get(parts.scheme),
            ) as response,
        ):
            reply = b""
            while more := await response.content.read(_LONGEST_REPLY - len(reply)):
                reply += more
    # The errors' own words may hold the URL.
    except TimeoutError:
        return f"It did not answer within {PATIENCE_S} s."
    except aiohttp.ClientSSLError:
        return "No secure connection could be made. Check the URL and the host's certificate."
    except aiohttp.ClientConnectorError as error:
        why = os.strerror(code) if (code := error.errno or 0) > 0 else "Its host was not found"
        return f"It could not be reached. {why}."
    except (aiohttp.ClientError, ValueError) as error:
        return f"It gave no usable answer ({type(error).__name__})."
    refusal = delivery_services.refusal(kind, response.status, reply)
    *folders, last = parts.path.rstrip("/").split("/")
    tokens = [last, *(part for part in folders if len(part) >= _SHORTEST_TOKEN)]
    hidden = Secrets.of([*tokens, secret or "", parts.password or ""], parts.query)
    return refusal and hidden.quote(refusal)
