"""Builds and checks the `Upstream` that a model's settings describe."""

from collections.abc import Mapping

from tokenrig.config.settings import ModelSettings, seconds
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.remote.connection import Upstream
from tokenrig.protocol.keys import HEADER_NAME, KEY_HEADERS, key_header, usual_variable
from tokenrig.protocol.upstream.providers import OPENAI, api_address
from tokenrig.protocol.urls import ApiAddress

_FRAMING = ("content-length", "transfer-encoding", "connection")


def configured(name: str, settings: ModelSettings, environment: Mapping[str, str]) -> Upstream:
    address = _address(settings)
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


def _address(settings: ModelSettings) -> ApiAddress:
    typed, azure = settings.base_url, settings.engine == "azure"
    if typed is None:
        if azure:
            raise InvalidInput(
                "The azure engine needs base_url, such as https://RESOURCE.openai.azure.com.",
                param="base_url",
            )
        return OPENAI
    try:
        address = api_address(typed, settings.source, azure=azure, api_version=settings.api_version)
    except InvalidInput as error:
        raise InvalidInput(f"base_url is wrong. {error.message}", param="base_url") from None
    dated = "/deployments/" in address.base or address.base.endswith("/models")
    if azure and dated and "api-version=" not in address.query:
        raise InvalidInput(
            'This base_url needs api_version, such as "2024-10-21". The resource\'s address '
            "alone needs none.",
            param="api_version",
        )
    return address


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
