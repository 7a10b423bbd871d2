"""build-support/install.py must not take a user past what pip is configured to do."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "build-support" / "install.py"))


def told_to_uv(listing):
    return SCRIPT["uv_variables"](SCRIPT["pip_settings"](listing))


def test_uv_gets_pips_index_certificates_and_proxy_in_pips_order_of_precedence():
    listing = (
        ":env:.index-url='https://last.example/simple?a=b'\n"
        "download.cert='/unrelated.pem'\n"
        "global.cert='/first.pem'\n"
        "global.index-url='https://first.example/simple'\n"
        "global.proxy='http://proxy.example'\n"
        "install.cert='/last.pem'\n"
    )
    assert told_to_uv(listing) == {
        "UV_DEFAULT_INDEX": "https://last.example/simple?a=b",
        "SSL_CERT_FILE": "/last.pem",
        "HTTP_PROXY": "http://proxy.example",
        "HTTPS_PROXY": "http://proxy.example",
    }
    assert told_to_uv("") == {}


@pytest.mark.parametrize("line", ["global.no-index='true'", ":env:.client-cert='/me.pem'"])
def test_what_uv_cannot_be_told_is_left_to_pip(line):
    assert told_to_uv(line) is None
