"""What is known of each provider beforehand. `negotiation.py` learns the rest from refusals."""

import re
from typing import Any
from urllib.parse import quote

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol import urls
from tokenrig.protocol.keys import is_azure
from tokenrig.protocol.urls import ApiAddress, parse_address

OPENAI = ApiAddress("https", "api.openai.com", 443, "/v1")
# o1, o3-mini, gpt-5 and later, also after a vendor's prefix or as a fine-tune. Azure's gpt-35 is
# GPT-3.5, and gpt-5-chat does not reason.
REASONING_NAME = re.compile(r"(.*[/:])?(o[1-9]|gpt-(?!5-chat)([5-9]|1\d))([-.:].*)?", re.I)
_TOOLS_NEED_NO_EFFORT = re.compile(r"(ft:)?gpt-5\.6([-:].*)?", re.I)
_DEEPSEEK = "api.deepseek.com"
# The names are those of `changes.CHANGES`.
_NEEDED_CHANGES = {
    "api.groq.com": {"reasoning_content", "prompt_cache_key"},
    "generativelanguage.googleapis.com": {"prompt_cache_key", "store", "metadata"},
    _DEEPSEEK: {"developer"},
    "api.mistral.ai": {"call ids"},
}


def is_reasoning_name(model: str | None) -> bool:
    """Whether it is OpenAI's name for a reasoning model. Azure and gateways may use other names."""
    return bool(REASONING_NAME.fullmatch(model or ""))


def is_openai(address: ApiAddress) -> bool:
    """Whether it is OpenAI's own API, at OpenAI or on Azure."""
    return address.host == OPENAI.host or is_azure(address)


def needed_changes(address: ApiAddress, model: str | None) -> set[str]:
    needed = set(_NEEDED_CHANGES.get(address.host, ()))
    # Other hosts reach this model through Responses, where it reasons beside tools.
    if is_openai(address) and _TOOLS_NEED_NO_EFFORT.fullmatch(model or ""):
        needed.add("effort beside tools")
    return needed


def thinking_fields(
    address: ApiAddress, route: str, *, on: bool, reasoning: bool
) -> dict[str, Any]:
    """The fields that switch a model's thinking, for which every provider has its own."""
    if route == urls.MESSAGES:
        return {"thinking": {"type": "adaptive" if on else "disabled"}}
    if address.host == _DEEPSEEK:
        return {"thinking": {"type": "enabled" if on else "disabled"}}
    if address.host.endswith(".aliyuncs.com"):
        return {"enable_thinking": on}
    if reasoning or is_openai(address):
        effort = "medium" if on else "none"
        if route == urls.RESPONSES:
            return {"reasoning": {"effort": effort}}
        return {"reasoning_effort": effort}
    return {"chat_template_kwargs": {"enable_thinking": on}}


def api_address(
    typed: str, model: str | None, *, azure: bool = False, api_version: str | None = None
) -> ApiAddress:
    """`parse_address`, which also finds the API under the bare address of an Azure resource.

    `azure` says that the address is Azure's, whatever it looks like.
    """
    address = parse_address(typed)
    if not (azure or is_azure(address)):
        return address
    base, query = address.base, address.query
    if api_version is not None:
        kept = [pair for pair in query.split("&") if pair and not pair.startswith("api-version=")]
        query = "&".join([*kept, f"api-version={quote(api_version, safe='')}"])
    # A host alone is read as if it had /v1.
    if base.endswith("/openai") or (base == "/v1" and not re.search(r"[^/]/v1", typed)):
        root = "/openai" if base == "/v1" else base
        # Only the API with deployments in its paths has dated versions.
        if not re.search(r"api-version=\d", query):
            base = f"{root}/v1"
        elif model:
            base = f"{root}/deployments/{quote(model, safe='')}"
        else:
            raise InvalidInput(
                "With a dated api-version, Azure needs a deployment. Give its name as the model, "
                "or leave the version out."
            )
    return msgspec.structs.replace(address, base=base, query=query)
