"""Which key goes to which host, and in which header."""

import base64
import json
import re
import time
from collections.abc import Mapping

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.urls import ApiAddress

_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_USUAL_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
KEY_HEADERS = frozenset({"authorization", "api-key", "x-api-key"})
_SIGNED_TOKEN = re.compile(r"eyJ[\w-]*\.([\w-]+)\.[\w-]*")


def is_azure(address: ApiAddress) -> bool:
    """Goes by the path too, since Azure may be behind a private name or a gateway."""
    return (
        address.host.endswith(_AZURE_HOSTS)
        or "/openai/deployments/" in address.base
        or (address.base.endswith("/models") and "api-version=" in address.query)
    )


def usual_variable(address: ApiAddress) -> str | None:
    """The environment variable whose key is sent by default.

    There is one only for a provider's own host, and only over HTTPS.
    """
    if address.scheme != "https":
        return None
    if address.host.endswith(_AZURE_HOSTS):
        return "AZURE_OPENAI_API_KEY"
    return _USUAL_VARIABLES.get(address.host)


def key_header(
    address: ApiAddress,
    variable: str,
    environment: Mapping[str, str],
    *,
    option: str = "--api-key-env",
    azure: bool = False,
    messages: bool = False,
) -> tuple[str, str]:
    """`azure` says that the address is Azure's, whatever it looks like.

    `messages` says that the key is for Anthropic's API, on any host.
    """
    key = environment.get(variable, "").strip()
    # People paste the key itself where its variable's name belongs.
    named = variable if re.fullmatch(r"[A-Z][A-Z_]*\d{0,2}[A-Z_]*", variable) else "That variable"
    if not key:
        raise InvalidInput(
            f"{named} is not set. {option} takes the name of an environment variable that "
            "holds the key."
        )
    if not (key.isascii() and key.isprintable()):
        raise InvalidInput(f"{named} holds characters that no key has. Copy the key again.")
    # Azure takes its keys in a header of its own, and Entra's tokens in the usual one.
    token = _SIGNED_TOKEN.fullmatch(key)
    if token and _has_expired(token[1]):
        raise InvalidInput(f"{named} holds a token that has expired. Get a new one.")
    if messages and not token:
        return "x-api-key", key
    if (azure or is_azure(address)) and not token:
        return "api-key", key
    return "Authorization", f"Bearer {key}"


def _has_expired(claims: str) -> bool:
    try:
        return bool(json.loads(base64.urlsafe_b64decode(claims + "=="))["exp"] < time.time())
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
