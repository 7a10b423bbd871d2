"""Which key goes to which host, and keeping keys out of everything that is shown."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from tokenrig.core.errors import InvalidInput
from tokenrig.wire.urls import ApiAddress

_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_USUAL_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}
KEY_HEADERS = frozenset({"authorization", "api-key", "x-api-key"})
# Shorter values are not secrets, and hiding them would garble messages.
_SHORTEST_SECRET = 5
_LONGEST_QUOTE = 300


def usual_variable(address: ApiAddress) -> str | None:
    """The variable that is read unasked: only for a provider's own host, and only over HTTPS."""
    if address.scheme != "https":
        return None
    if address.host.endswith(_AZURE_HOSTS):
        return "AZURE_OPENAI_API_KEY"
    return _USUAL_VARIABLES.get(address.host)


def key_header(
    address: ApiAddress, variable: str, environment: Mapping[str, str]
) -> tuple[str, str]:
    key = environment.get(variable, "").strip()
    # People paste the key itself where its variable's name belongs.
    named = variable if re.fullmatch(r"[A-Z][A-Z_]*\d{0,2}[A-Z_]*", variable) else "That variable"
    if not key:
        raise InvalidInput(
            f"{named} is not set. --api-key-env takes the name of an environment variable that "
            "holds the key."
        )
    if not (key.isascii() and key.isprintable()):
        raise InvalidInput(f"{named} holds characters that no key has. Copy the key again.")
    if address.host.endswith(_AZURE_HOSTS) or "/openai/deployments/" in address.base:
        return "api-key", key
    return "Authorization", f"Bearer {key}"


class Secrets:
    """Any header value or query value may be a key, and servers repeat them in their errors."""

    def __init__(self, header_values: Iterable[str] = (), query: str = "") -> None:
        pairs = (pair.partition("=") for pair in query.split("&"))
        in_query = [value for name, _, value in pairs if name != "api-version"]
        # The last word of "Bearer KEY" is the key.
        words = [value.rpartition(" ")[2] for value in header_values]
        found = {*words, *in_query, *map(unquote, in_query)}
        self._secrets = sorted((s for s in found if len(s) >= _SHORTEST_SECRET), key=len)[::-1]

    def quote(self, text: str) -> str:
        """A server's text as one short line, with no key and no control character in it."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        line = " ".join(text[: 10 * _LONGEST_QUOTE].split())
        line = "".join(c if c.isprintable() else "?" for c in line)
        return line if len(line) <= _LONGEST_QUOTE else line[:_LONGEST_QUOTE] + "..."
