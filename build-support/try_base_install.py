"""Runs a model, the library, a load test and the console on a tokenrig with no extra."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import gguf
import numpy as np

TOKENRIG = [sys.executable, "-m", "tokenrig"]
URL = r"http://\S+/v1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
def serving(*command, **how):
    """Gives the URL that it announces."""
    arguments = [*TOKENRIG, *command, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **how) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(URL, line)))
        finally:
            server.terminate()


def fetch(root, path, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = None if body is None else json.dumps(body).encode()
    with opener.open(root + path, data, timeout=120) as answer:
        return answer.read().decode()


def try_model(url):
    assert json.loads(fetch(url, f"/models/{MODEL}"))["engine"] == "native"
    body = {"model": MODEL, "prompt": "one, two, three, four,", "temperature": 0, "max_tokens": 3}
    assert json.loads(fetch(url, "/completions", body))["choices"][0]["text"] == " five, six"
    question = [{"role": "user", "content": "Say hello."}]
    formatted = {"messages": question, "max_tokens": 3, "response_format": {"type": "json_object"}}
    reply = json.loads(fetch(url, "/chat/completions", {"model": MODEL} | formatted))
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


def write_models_that_need_extras(folder):
    writer = gguf.GGUFWriter(folder / "mamba.gguf", "mamba")
    writer.add_tensor("token_embd.weight", np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "gpt2").mkdir()
    (folder / "gpt2/config.json").write_text('{"model_type": "gpt2"}')
    (folder / "gpt2/model.safetensors").touch()


def try_console(root, endpoint):
    ask = functools.partial(fetch, root)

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
    # With an empty cache, the kernels must be compiled from the sources in the wheel.
    variables["TOKENRIG_CACHE"] = f"{home}/cache"
    write_models_that_need_extras(Path(home))
    subprocess.run([sys.executable, "-c", LIBRARY, url], env=os.environ | variables, check=True)
    for command, code, words in [
        (f"chat any Hello --url {url} --max-tokens 2", 0, "the the"),
        (f"bench {url} --max-tokens 3 --html page.html", 0, "4 ok"),
        ("runs compare last last", 0, "TTFT"),
        ("runs export last --chunks", 0, "gap_ms"),
        ("runs export last --format parquet", 1, 'pip install ".[parquet]"'),
        ("serve mamba.gguf --port 0", 1, 'pip install ".[llamacpp]"'),
        ("serve gpt2 --port 0", 1, 'pip install ".[transformers]"'),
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
    with serving("serve", MODEL, "--threads", "1", cwd=home, env=os.environ | variables) as own:
        try_model(own)
        try_console(own.removesuffix("/v1"), url)
