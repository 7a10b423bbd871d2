"""A target as it is stored, as it is shown, and as a run needs it."""

import os
from dataclasses import dataclass, field

import msgspec

from tokenrig.loadtest.rows import Endpoint

KEY_VARIABLE = "TARGET_API_KEY"


class StoredTarget(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    # The only query parameter that stays in it is api-version.
    url: str
    model: str
    reasoning_model: bool = False
    ca_file: str | None = None
    header_names: list[str] = []
    # These three are encrypted. `headers` is a JSON object, and `query` the rest of the URL's
    # query.
    key: str | None = None
    headers: str | None = None
    query: str | None = None


class Target(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    url: str
    model: str
    # One of this server's own models.
    served: bool = False
    # The default for a test that names no endpoint.
    endpoint: Endpoint = "chat"
    reasoning_model: bool = False
    ca_file: str | None = None
    has_key: bool = False
    has_secret_query: bool = False
    header_names: list[str] = []


@dataclass(frozen=True)
class TargetWithSecrets:
    """A target with its secrets decrypted."""

    target: Target
    key: str | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    query: str | None = field(default=None, repr=False)

    @property
    def url(self) -> str:
        return with_query(self.target.url, self.query) if self.query else self.target.url

    def environment(self) -> dict[str, str]:
        """Returns the environment for a run, with the target's key as the only key.

        `bench` would otherwise send OPENAI_API_KEY and similar variables to the target.
        """
        variables = {name: value for name, value in os.environ.items() if not name.endswith("_KEY")}
        if self.target.served:
            variables["no_proxy"] = "*"
        return variables | ({KEY_VARIABLE: self.key} if self.key else {})


def with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}"
