"""Providers' addresses are only compared as values. Nothing is sent."""

import pytest

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.remote.settings import configured

KEYS = {"OPENAI_API_KEY": "open", "AZURE_OPENAI_API_KEY": "blue", "ENTRA": "eyJh.e30.sig"}
HOST = "https://r.openai.azure.com"
DATED = "api-version=2024-10-21"


def upstream(engine="openai", keys=KEYS, **settings):
    return configured("m", ModelSettings("my model", engine, **settings), keys)


def test_openai_is_the_default_and_only_it_gets_its_key():
    assert upstream().address.url("x") == "https://api.openai.com/v1/x"
    assert upstream().headers == {"Authorization": "Bearer open"}
    for other in ("https://example.test/v1", "http://api.openai.com/v1"):
        assert upstream(base_url=other).headers == {}


@pytest.mark.parametrize(
    ("path", "version", "expected"),
    [
        ("", None, "/openai/v1/x"),
        ("/", "preview", "/openai/v1/x?api-version=preview"),
        ("/openai/v1/", None, "/openai/v1/x"),
        ("", "2024-10-21", f"/openai/deployments/my%20model/x?{DATED}"),
        ("/team/openai", "2024-10-21", f"/team/openai/deployments/my%20model/x?{DATED}"),
        (f"/openai/deployments/d/embeddings?{DATED}", None, f"/openai/deployments/d/x?{DATED}"),
        ("/openai/deployments/d?api-version=1", "2024-10-21", f"/openai/deployments/d/x?{DATED}"),
        ("/models", "2024-10-21", f"/models/x?{DATED}"),
        ("/v1", None, "/v1/x"),
    ],
)
def test_azures_addresses(path, version, expected):
    found = upstream("azure", base_url=HOST + path, api_version=version)
    assert (found.address.url("x"), found.headers) == (HOST + expected, {"api-key": "blue"})


def test_an_entra_token_is_a_bearer():
    found = upstream("azure", base_url=HOST, api_key_env="ENTRA")
    assert found.headers == {"Authorization": "Bearer eyJh.e30.sig"}
    assert "eyJh" not in repr(found)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"keys": {}}, "OPENAI_API_KEY is not set"),
        ({"api_key_env": "sk-secret"}, "api_key_env takes the name"),
        ({"engine": "azure"}, "base_url"),
        ({"engine": "azure", "base_url": f"{HOST}/openai/deployments/d"}, "api_version"),
        ({"base_url": "ftp://secret"}, "base_url"),
        ({"headers": {"a": "secret\r\nb: c"}}, "headers"),
        ({"headers": {"Content-Length": "1"}}, "headers"),
        ({"headers": {"Authorization": "secret"}, "api_key_env": "ENTRA"}, "both set"),
    ],
)
def test_a_wrong_setting_is_named_and_not_repeated(settings, named):
    with pytest.raises(InvalidInput, match=named) as failure:
        upstream(**settings)
    assert "secret" not in failure.value.message
