"""Reads and validates the form in which an admin adds or edits a target."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from tokenrig.config.values import read_header
from tokenrig.console.route import RequestSchema
from tokenrig.console.targets.target import KEY_VARIABLE, Target, TargetWithSecrets
from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest import target as loadtest_target
from tokenrig.loadtest.rows import Endpoint
from tokenrig.loadtest.runner.model_discovery import deployment
from tokenrig.protocol.keys import key_header
from tokenrig.protocol.upstream.providers import api_address
from tokenrig.protocol.urls import ApiAddress, parse_address

Secret = Literal["key", "headers", "query"]
_Line = Annotated[str, Meta(max_length=2000)]
_Long = Annotated[str, Meta(max_length=16_000)]

_WORDS = {
    "--header and --api-key-env": "The headers and the key",
    "--header": "header",
    "--ca-file is": "A CA file is",
    "Give --ca-file": "Name",
    KEY_VARIABLE: "The key",
}


class TargetForm(RequestSchema, frozen=True, kw_only=True):
    """A secret that is left out stays, unless the URL's origin changes or `remove` names it."""

    name: Annotated[str, Meta(max_length=200)] | None = None
    url: _Line
    model: _Line | None = None
    key: _Long | None = None
    headers: Annotated[_Long, Meta(description="A 'Name: value' on each line.")] | None = None
    ca_file: _Line | None = None
    reasoning_model: bool = False
    remove: list[Secret] = []


def read_form(form: TargetForm) -> TargetWithSecrets:
    """The result has only the secrets that were typed, and none from the saved target."""
    with _about("url"):
        address = api_address(form.url, (form.model or "").strip())
        endpoint = endpoint_of(address.url(address.route or ""))
    pairs = [pair for pair in address.query.split("&") if pair]
    public = [pair for pair in pairs if pair.startswith("api-version=")]
    shown = replace(address, query="&".join(public))
    url = shown.url(address.route or "")
    if address.route is None:
        url = url.replace("/?", "?").removesuffix("/")
    model = (form.model or "").strip() or deployment(address)
    if not model:
        raise InvalidInput("Name the model, as the endpoint calls it.", param="model")
    with _about("headers"):
        lines = [read_header(line) for line in (form.headers or "").splitlines() if line.strip()]
        if len({name.lower() for name, _ in lines}) < len(lines):
            raise InvalidInput("A header is there twice. Join its values with a comma.")
    target = Target(
        id="",
        name=(form.name or "").strip() or model,
        url=url,
        model=model,
        endpoint=endpoint,
        reasoning_model=form.reasoning_model,
        ca_file=form.ca_file or None,
    )
    query = "&".join(pair for pair in pairs if pair not in public)
    return TargetWithSecrets(target, (form.key or "").strip() or None, dict(lines), query or None)


def check_target(resolved: TargetWithSecrets) -> None:
    """Runs `bench`'s own checks one field at a time, so that an error names its field."""
    url, headers, environment = resolved.url, list(resolved.headers.items()), resolved.environment()
    if resolved.key:
        with _about("key"):
            key_header(parse_address(url), KEY_VARIABLE, environment)
    with _about("headers"):
        variable = KEY_VARIABLE if resolved.key else None
        loadtest_target.Target(url, headers=headers, key_variable=variable, environment=environment)
    with _about("ca_file"):
        if "\0" in (resolved.target.ca_file or ""):
            raise InvalidInput("This is not a file's name.")
        loadtest_target.Target(url, ca_file=resolved.target.ca_file, environment=environment)


def endpoint_of(url: str) -> Endpoint:
    return loadtest_target.Target(url, environment={}).endpoint


def same_origin(one: str, other: str) -> bool:
    def origin(address: ApiAddress) -> tuple[str, str, int]:
        return address.scheme, address.host, address.port

    return origin(parse_address(one)) == origin(parse_address(other))


@contextmanager
def _about(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        message = error.message
        for flag, words in _WORDS.items():
            message = message.replace(flag, words)
        raise InvalidInput(message, param=field) from None
