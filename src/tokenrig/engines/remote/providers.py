"""From a model's settings to its remote."""

import re
from collections.abc import Mapping
from urllib.parse import quote

import msgspec

from tokenrig.config.settings import ModelSettings, seconds
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.remote.upstream import Upstream
from tokenrig.wire.keys import HEADER_NAME, KEY_HEADERS, key_header, usual_variable
from tokenrig.wire.urls import ApiAddress, parse_address

OPENAI = ApiAddress("https", "api.openai.com", 443, "/v1")
_FRAMING = ("content-length", "transfer-encoding", "connection")


def configured(name: str, settings: ModelSettings, environment: Mapping[str, str]) -> Upstream:
    address = _azure(settings) if settings.engine == "azure" else _typed(settings.base_url)
    headers = _checked(settings.headers)
    variable, given = settings.api_key_env, {name.lower() for name in headers}
    if variable is None and not KEY_HEADERS & given:
        variable = usual_variable(address)
    if variable is not None:
        azure = settings.engine == "azure"
        header, key = key_header(address, variable, environment, option="api_key_env", azure=azure)
        if header.lower() in given:
            raise InvalidInput(
                f"headers and api_key_env both set {header}. Take one out.", param="headers"
            )
        headers[header] = key
    return Upstream(
        f"the remote of {name}",
        address,
        settings.source,
        headers,
        retries=settings.retries,
        timeout=seconds(settings.timeout),
        idle_timeout=seconds(settings.idle_timeout),
        ca_bundle=settings.ca_bundle,
        reasoning_model=settings.reasoning_model,
        engine=settings.engine,
        task=settings.task,
        unreachable_remedy="Check base_url, and that the server there is running.",
        key_remedy=f"(From the remote of {name}, whose key is set by api_key_env.)",
        event_bytes=settings.event_bytes,
    )


def _typed(base_url: str | None) -> ApiAddress:
    try:
        return OPENAI if base_url is None else parse_address(base_url)
    except InvalidInput as error:
        raise InvalidInput(f"base_url is wrong. {error.message}", param="base_url") from None


def _azure(settings: ModelSettings) -> ApiAddress:
    if settings.base_url is None:
        raise InvalidInput(
            "The azure engine needs base_url, such as https://RESOURCE.openai.azure.com.",
            param="base_url",
        )
    address = _typed(settings.base_url)
    base, query = address.base, address.query
    if settings.api_version is not None:
        kept = [pair for pair in query.split("&") if pair and not pair.startswith("api-version=")]
        query = "&".join([*kept, f"api-version={quote(settings.api_version, safe='')}"])
    # A host alone is read as if it had /v1.
    if base.endswith("/openai") or (base == "/v1" and not re.search(r"[^/]/v1", settings.base_url)):
        root = "/openai" if base == "/v1" else base
        # Only the API with deployments in its paths has dated versions.
        dated = re.search(r"api-version=\d", query)
        base = f"{root}/deployments/{quote(settings.source, safe='')}" if dated else f"{root}/v1"
    if ("/deployments/" in base or base.endswith("/models")) and "api-version=" not in query:
        raise InvalidInput(
            'This base_url needs api_version, such as "2024-10-21". The resource\'s address '
            "alone needs none.",
            param="api_version",
        )
    return msgspec.structs.replace(address, base=base, query=query)


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    """No message repeats a header, since it may hold a key."""
    for name, value in headers.items():
        if not (HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            problem = "has a name or a value with characters that HTTP doesn't allow"
        elif name.lower() in _FRAMING:
            problem = f"can't set {name}"
        else:
            continue
        raise InvalidInput(f"headers {problem}. Correct it, or take it out.", param="headers")
    return dict(headers)
