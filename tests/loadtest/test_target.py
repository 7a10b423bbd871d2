"""What would be written to a host. Nothing here is sent."""

import base64
import json

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.target import Target

KEYS = {"OPENAI_API_KEY": "sk-openai", "AZURE_OPENAI_API_KEY": "sk-azure", "MINE": "sk-mine\n"}


def head(url, variables=None, **options):
    return Target(url, environment=KEYS | (variables or {}), **options).post_head.decode()


def test_a_providers_usual_key_goes_to_its_own_host():
    assert "\r\nAuthorization: Bearer sk-openai\r\n" in head("api.openai.com")
    assert "\r\napi-key: sk-azure\r\n" in head("https://x.openai.azure.com/openai/v1")


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8100",
        "http://api.openai.com",
        "https://api.openai.com.example",
        "https://example/api.openai.com",
        "https://notopenai.azure.com",
    ],
)
def test_no_key_goes_anywhere_else_unasked(url):
    assert "sk-" not in head(url)


def test_a_key_that_is_given_replaces_the_usual_one():
    assert "Bearer sk-mine\r\n" in head("api.openai.com", key_variable="MINE")
    assert "sk-openai" not in head("api.openai.com", key_variable="MINE")
    assert "sk-openai" not in head("api.openai.com", headers=[("authorization", "Bearer x")])


def test_a_bare_azure_host_gets_its_api():
    assert head("x.openai.azure.com").startswith("POST /openai/v1/chat/completions ")
    dated = head("x.openai.azure.com?api-version=2024-10-21", model="team")
    assert dated.startswith("POST /openai/deployments/team/chat/completions?api-version=2024-")


def test_a_header_replaces_ours_of_the_same_name():
    text = head("localhost", headers=[("host", "other")])
    assert "host: other" in text
    assert "localhost" not in text


def test_a_key_typed_in_place_of_its_variable_is_not_repeated():
    with pytest.raises(InvalidInput, match="name of an environment variable") as refusal:
        head("localhost", key_variable="sk-abc123")
    assert "abc123" not in refusal.value.message


def token(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires}).encode()).decode()
    return f"eyJhbGciOiJub25lIn0.{claims.rstrip('=')}.c2ln"


@pytest.mark.parametrize(
    "url",
    [
        "https://x.openai.azure.com/openai/v1/chat/completions",
        "https://gateway.example/openai/deployments/d/chat/completions?api-version=1",
        "https://gateway.example/models/chat/completions?api-version=1",
    ],
)
def test_azure_gets_a_key_in_its_own_header_and_an_entra_token_as_a_bearer(url):
    assert head(url, key_variable="MINE").startswith(f"POST /{url.split('/', 3)[3]} HTTP/1.1")
    assert "\r\napi-key: sk-mine\r\n" in head(url, key_variable="MINE")
    assert "Authorization: Bearer eyJ" in head(url, {"T": token(2**40)}, key_variable="T")
    with pytest.raises(InvalidInput, match="expired"):
        head(url, {"T": token(1)}, key_variable="T")


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("http://a.example", "", True),
        ("http://a.example", "*", False),
        ("http://a.example", "other, .example", False),
        ("http://a.example", "xample", True),
        ("http://a.example:81", "a.example:81", False),
        ("http://a.example:81", "a.example:82", True),
        ("http://10.1.2.3", "10.0.0.0/8", False),
        ("http://[::1]:80", "::1", False),
        ("https://a.example", "", False),
    ],
)
def test_the_proxy_variables_are_read_as_curl_reads_them(url, no_proxy, proxied):
    target = Target(url, environment={"HTTP_PROXY": "proxy.example:3128", "NO_PROXY": no_proxy})
    assert (target.route.proxy is not None) == proxied


def test_a_proxy_that_cannot_be_used_is_refused_without_its_password():
    with pytest.raises(InvalidInput, match="ALL_PROXY is not an http") as refusal:
        head("a.example", {"ALL_PROXY": "socks5://me:hunter2@proxy.example"})
    assert "hunter2" not in refusal.value.message
