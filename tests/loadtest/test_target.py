"""What would be written to a host. Nothing here is sent."""

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.target import Target

KEYS = {"OPENAI_API_KEY": "sk-openai", "AZURE_OPENAI_API_KEY": "sk-azure", "MINE": "sk-mine\n"}


def head(url, **options):
    return Target(url, environment=KEYS, **options).generation_request(b"{}").decode()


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


def test_a_header_replaces_ours_of_the_same_name():
    text = head("localhost", headers=[("host", "other")])
    assert "host: other" in text
    assert "localhost" not in text


def test_a_key_typed_in_place_of_its_variable_is_not_repeated():
    with pytest.raises(InvalidInput, match="name of an environment variable") as refusal:
        head("localhost", key_variable="sk-abc123")
    assert "abc123" not in refusal.value.message


def test_quoted_text_has_no_key_even_where_it_is_cut_short():
    target = Target("h/v1?key=in%2Bquery", key_variable="MINE", environment=KEYS)
    assert target.secrets.quote("in+query\n in%2Bquery") == "[hidden] [hidden]"
    assert "sk-" not in target.secrets.quote("x" * 296 + "sk-mine")
