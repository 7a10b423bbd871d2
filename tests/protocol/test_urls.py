import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.urls import CHAT, COMPLETIONS, MODELS, parse_address


@pytest.mark.parametrize(
    ("typed", "base"),
    [
        ("localhost:8100", "http://localhost:8100/v1"),
        (" 127.0.0.1:8100/ ", "http://127.0.0.1:8100/v1"),
        ("10.0.0.5", "http://10.0.0.5/v1"),
        ("[::1]:8100", "http://[::1]:8100/v1"),
        ("gpu_box", "http://gpu_box/v1"),
        ("api.example.com", "https://api.example.com/v1"),
        ("api.example.com:8000", "http://api.example.com:8000/v1"),
        ("box:443", "https://box/v1"),
        ("HTTP://Example.com:80/v1/", "http://example.com/v1"),
        ("https://h/v1beta/openai", "https://h/v1beta/openai"),
        ("http://h/v1/chat/completions/", "http://h/v1"),
        ("http://h/v1/completions", "http://h/v1"),
        ("http://h/v1/models", "http://h/v1"),
        ("http://h/chat/completions", "http://h"),
        ("https://h/models/chat/completions", "https://h/models"),
        ("https://h/models", "https://h/models"),
        ("http://bücher.example/my api#part", "http://xn--bcher-kva.example/my%20api"),
    ],
)
def test_every_route_is_found_from_any_form_of_address(typed, base):
    address = parse_address(typed)
    assert address.url(CHAT) == f"{base}/chat/completions"
    assert address.url(MODELS) == f"{base}/models"


def test_a_full_url_is_used_as_typed_and_shown_without_its_query():
    typed = "https://h/openai/deployments/d/chat/completions?api-version=2024-10-21&key=a%2Bb"
    address = parse_address(typed)
    assert (address.route, address.url(CHAT)) == (CHAT, typed)
    assert address.shown(CHAT) == "https://h/openai/deployments/d/chat/completions"
    assert parse_address("h/v1/completions").route == COMPLETIONS
    assert parse_address("h/v1").route is None


@pytest.mark.parametrize(
    "typed",
    ["", "http://", "http:/h", "ftp://h", "h:port", "h:99999", "h:0", "[::1", "a b", "u:secret@h"],
)
def test_an_unusable_address_is_refused_without_being_repeated(typed):
    with pytest.raises(InvalidInput) as refusal:
        parse_address(typed)
    assert "secret" not in refusal.value.message


@given(st.lists(st.sampled_from([*"h.:/?#@[]%1 \r\n满\udc80\0", "http://", "v1"])).map("".join))
def test_whatever_is_accepted_fits_in_a_request_line_and_reads_back(typed):
    try:
        url = parse_address(typed).url(CHAT)
    except InvalidInput:
        return
    assert all("!" <= character <= "~" for character in url)
    assert parse_address(url).url(CHAT) == url
