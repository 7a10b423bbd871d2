"""Runs the library, a load test and the console with this Python's tokenrig, and no extra."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request

TOKENRIG = [sys.executable, "-m", "tokenrig"]
URL = r"http://\S+/v1"
LIBRARY = """
import os, sys, tokenrig
url = os.environ["OPENAI_BASE_URL"] = sys.argv[1]
os.environ["OPENAI_API_KEY"] = "none"
hosted = {"models": {"any": {"engine": "openai", "base_url": url, "source": "any"}}}
for client in (tokenrig.Client(url=url), tokenrig.Client(hosted)):
    assert client.chat_batch("any", ["Hello"], max_tokens=2)[0].text == " the the"
    assert client.embed("any", ["Hello"]).shape == (1, 256)
assert tokenrig.get_response("Hello", "gpt-4o", max_tokens=1)[0] == " the"
"""


@contextlib.contextmanager
def serving(command, **how):
    """Gives the URL that it announces."""
    arguments = [*TOKENRIG, command, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **how) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(URL, line)))
        finally:
            server.terminate()


def try_console(root, endpoint):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with opener.open(root + path, data, timeout=120) as answer:
            return answer.read().decode()

    def add(path, **body):
        return json.loads(ask(f"/api/{path}", body))["id"]

    target = add("targets", url=endpoint, model="any", key="sealed-by-cryptography")
    test = add("tests", name="Base", target=target, options={"max_tokens": 3})
    run = add(f"tests/{test}/runs")
    deadline = time.monotonic() + 120
    while (status := json.loads(ask(f"/api/runs/{run}"))["status"]) != "completed":
        assert status in ("queued", "running"), status
        assert time.monotonic() < deadline
        time.sleep(0.2)
    for page in ("runs", f"runs/{run}", "tests/new", "targets", "models", "playground", "users"):
        assets = re.findall(r'"(/console/static/[^"]+)"', ask(f"/console/{page}"))
        assert assets, page
        assert all(map(ask, assets)), page
    assert "gap_ms" in ask(f"/api/runs/{run}/export?what=chunks")


with tempfile.TemporaryDirectory() as home, serving("simulate") as url:
    variables = {"TOKENRIG_HOME": home, "TOKENRIG_DATABASE_URL": "", "no_proxy": "127.0.0.1"}
    subprocess.run([sys.executable, "-c", LIBRARY, url], env=os.environ | variables, check=True)
    for command, code, words in [
        (f"chat any Hello --url {url} --max-tokens 2", 0, "the the"),
        (f"bench {url} --max-tokens 3 --html page.html", 0, "4 ok"),
        ("runs compare last last", 0, "TTFT"),
        ("runs export last --chunks", 0, "gap_ms"),
        ("runs export last --format parquet", 1, 'pip install ".[parquet]"'),
    ]:
        ran = subprocess.run(
            [*TOKENRIG, *command.split()],
            cwd=home,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if bool(ran.returncode) != bool(code) or words not in ran.stdout + ran.stderr:
            sys.exit(f"'{command}' gave {ran.returncode}:\n{ran.stdout}{ran.stderr}")
    with serving("serve", cwd=home, env=os.environ | variables) as own:
        try_console(own.removesuffix("/v1"), url)
