"""The recipe in docs/operate/deployment.md, as it is written there, with a real nginx."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tests.support.server import Server, answer_on, run_tokenrig, wait_until
from tests.support.users import PASSWORD

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
PAGE = Path(__file__).parents[2] / "docs/operate/deployment.md"


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx_before(server, folder):
    """Gives a function that asks through it, from any loopback address."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    recipe = block("nginx").replace("127.0.0.1:8100", server.url.removeprefix("http://"))
    recipe = recipe.replace("listen 443", f"listen 127.0.0.1:{port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {scratch} {recipe.replace('/etc/tokenrig', str(folder))} }}"
    )

    def ask(path, body=None, source="127.0.0.2", **headers):
        connection = http.client.HTTPSConnection(
            "127.0.0.1", port, timeout=60, source_address=(source, 0), context=context
        )
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return answer_on(connection)

    with subprocess.Popen([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            yield ask
        finally:
            process.terminate()


@pytest.mark.skipif(
    not (NGINX or os.environ.get("TOKENRIG_TESTS_NEED_NGINX")) or sys.platform != "linux",
    reason="needs nginx on Linux",
)
def test_the_recipe_is_always_detected_and_tells_callers_apart(tmp_path):
    hiding = {"host": "localhost", "connection": "x-forwarded-for, x-forwarded-proto"}
    hiding |= {"x-forwarded-for": "", "x-forwarded-proto": ""}
    right, wrong = ({"name": "ada", "password": word} for word in (PASSWORD, "a wrong guess"))
    with Server(config=block("toml")) as server, nginx_before(server, tmp_path) as ask:
        for headers in ({}, hiding):
            assert ask("/api/users", right, **headers).error["code"] == "proxy_needs_key"
        assert server.ask("/v1/models").status == 200
        run_tokenrig("users", "add", "ada", stdin=PASSWORD)
        claims = ({"x-forwarded-for": f"192.0.2.{n}"} for n in range(6))
        assert [ask("/api/login", wrong, **claim).status for claim in claims] == [401] * 5 + [429]
        token = ask("/api/login", right, "127.0.0.3").json()["token"]
        assert ask("/v1/models", None, "127.0.0.3", authorization=f"Bearer {token}").status == 200
        wait_until(lambda: "client=127.0.0.3 method=GET path=/v1/models" in server.log)
        assert "192.0.2" not in server.log
