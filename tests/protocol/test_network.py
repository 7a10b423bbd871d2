import pytest

from tokenrig.protocol.network import ca_file_problem, proxy_url_for


@pytest.mark.parametrize(
    ("environment", "proxy"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "me:word@proxy:3128"}, "http://me:word@proxy:3128"),
        ({"HTTPS_PROXY": "http://upper", "https_proxy": "http://lower"}, "http://lower"),
        ({"HTTP_PROXY": "http://proxy", "ALL_PROXY": "socks5://proxy"}, None),
        ({"HTTPS_PROXY": "http://proxy", "NO_PROXY": "other.test, .example.test"}, None),
    ],
)
def test_the_proxy_of_any_url(environment, proxy):
    assert proxy_url_for("https://user:key@hooks.example.test/a?b", environment) == proxy


def test_why_a_file_of_authorities_is_unusable(tmp_path):
    path = tmp_path / "ca.pem"
    assert ca_file_problem(path) == "No such file or directory"
    path.write_text("words")
    assert ca_file_problem(path) == "no certificate"
