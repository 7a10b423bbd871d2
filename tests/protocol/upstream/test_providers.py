"""Providers' addresses are only compared as values. Nothing is sent."""

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol import urls
from tokenrig.protocol.upstream.providers import api_address, thinking_fields

AZURE, DATED = "r.openai.azure.com", "api-version=2024-10-21"


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        (AZURE, "/openai/v1/x"),
        ("https://r.services.ai.azure.com/", "/openai/v1/x"),
        (f"{AZURE}/openai", "/openai/v1/x"),
        (f"{AZURE}?{DATED}", f"/openai/deployments/d/x?{DATED}"),
        ("example.test", "/v1/x"),
    ],
)
def test_a_bare_azure_host_has_its_api_under_openai(typed, path):
    assert api_address(typed, "d").path("x") == path


def test_a_dated_version_needs_a_deployment():
    with pytest.raises(InvalidInput, match="needs a deployment"):
        api_address(f"{AZURE}?{DATED}", None)


@pytest.mark.parametrize(
    ("host", "fields"),
    [
        (AZURE, {"reasoning_effort": "none"}),
        ("api.deepseek.com", {"thinking": {"type": "disabled"}}),
        ("dashscope.aliyuncs.com", {"enable_thinking": False}),
        ("example.test", {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_each_provider_has_its_own_switch_for_thinking(host, fields):
    assert thinking_fields(api_address(host, "m"), urls.CHAT, on=False, reasoning=False) == fields
