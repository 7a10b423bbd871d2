"""This server's own models, as targets. Their ids hold no port and no key, so they last."""

import http.client
import os
import re
from contextlib import closing
from urllib.parse import quote, urlsplit

import msgspec

from tokenrig.console.targets.target import Target
from tokenrig.core.errors import Unavailable
from tokenrig.protocol.models import Model, ModelList
from tokenrig.server.console_messages import Setup
from tokenrig.server.keys import read_keys

PREFIX = "served:"
# For a model whose task is not known until it loads. A test may name its endpoint.
_EMBEDS = re.compile(r"embed|minilm|mpnet|sentence-t|(?<![a-z0-9])(bge|gte|e5)(?![a-z0-9])", re.I)


def served_targets(setup: Setup) -> list[Target]:
    return [
        Target(
            id=PREFIX + quote(model.id).replace("~", "%7E").replace("/", "~").replace("%", "~~"),
            name=model.id,
            url=f"{setup.url}/v1",
            model=model.id,
            served=True,
            endpoint="embeddings" if _embeds(model) else "chat",
            has_key=bool(read_keys(os.environ)),
        )
        for model in _models(setup)
        if model.state not in ("pulling", "failed")
    ]


def _embeds(model: Model) -> bool:
    return model.task == "embed" if model.task else bool(_EMBEDS.search(model.id))


def _models(setup: Setup) -> list[Model]:
    """A run's process asks too. It has no event loop, and no admin key."""
    headers = {"authorization": f"Bearer {setup.inference_key}"}
    try:
        with closing(http.client.HTTPConnection(urlsplit(setup.url).netloc, timeout=30)) as server:
            server.request("GET", "/v1/models", headers=headers)
            return msgspec.json.decode(server.getresponse().read(), type=ModelList).data
    except (OSError, http.client.HTTPException, msgspec.DecodeError):
        raise Unavailable("The server did not list its models. Try again in a moment.") from None
