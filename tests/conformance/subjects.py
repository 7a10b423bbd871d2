"""Each engine behind a real server, with models called `chat`, `think` and `embed`."""

import contextlib
import json
import os
import shlex
from dataclasses import dataclass
from functools import cached_property

from tests.support.scripted_server import STREAM_HEAD, ScriptedServer, framed, refuse, whole
from tests.support.server import Server
from tests.support.smol import SMOL

CONTEXT, SLOTS = 4096, 4
QUESTION, QUESTION_TOKENS = "Name the capital of France.", 15
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The engines that are somebody else's programs, and the variables that hold their commands.
PROGRAMS = {"llama-server": "TOKENRIG_TESTS_LLAMA_SERVER", "vllm": "TOKENRIG_TESTS_VLLM"}
TEMPLATE = (
    "{{ preamble }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# SmolLM2 doesn't reason, but it follows examples.
_EXAMPLES = "".join(
    f"<|im_start|>user\nName the capital of {land}.<|im_end|>\n<|im_start|>assistant\n"
    f"<think>\nI know this.\n</think>\n\n{city}<|im_end|>\n"
    for land, city in (("Spain", "Madrid"), ("Italy", "Rome"), ("Peru", "Lima"))
)
THINKING = (
    f"{_EXAMPLES}{TEMPLATE}{{% if add_generation_prompt %}}<think>\n"
    "{% if enable_thinking is false %}\n</think>\n\n{% endif %}{% endif %}"
)
_MODELS = ("chat", "think", "embed")
_KEY = "key-of-the-provider"


@dataclass
class Subject:
    server: Server
    # For a remote: what it is pointed at, and the server whose models answer there.
    provider: ScriptedServer | None = None
    origin: Server | None = None

    @cached_property
    def client(self):
        return self.server.client()

    def chat(self, text=QUESTION, **options):
        messages = [{"role": "user", "content": text}]
        usual = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 12}
        return self.client.chat.completions.create(**usual | options)

    def complete(self, prompt="one, two, three, four,", **options):
        usual = {"model": "chat", "prompt": prompt, "temperature": 0, "max_tokens": 3}
        return self.client.completions.create(**usual | options)

    def embed(self, texts, **options):
        return self.client.embeddings.create(**{"model": "embed", "input": texts} | options)


@contextlib.contextmanager
def computing(engine, folder, encoder):
    """`encoder` is a GGUF embedding model."""
    (folder / "template.jinja").write_text(TEMPLATE)
    (folder / "thinking.jinja").write_text(THINKING)
    shared = {"engine": engine}
    chat = {"source": SMOL, "context": CONTEXT, "slots": SLOTS}
    chat["chat_template"] = str(folder / "template.jinja")
    embed = {"source": str(encoder) if engine.startswith("llama") else MINILM}
    embed["allow_token_ids"] = True
    if engine in PROGRAMS:
        shared["command"] = shlex.split(os.environ[PROGRAMS[engine]])
        shared["args"] = shlex.split(os.environ.get(f"{PROGRAMS[engine]}_ARGS", ""))
        embed["task"] = "embed"
    if engine == "transformers":
        chat["weights"] = "f32"
    think = chat | {"chat_template": str(folder / "thinking.jinja"), "context": 1024, "slots": 1}
    models = {"chat": chat | shared, "think": think | shared, "embed": embed | shared}
    if engine in ("native", "openvino"):
        # They load no embedding model.
        del models["embed"]
        models["chat"]["aliases"] = ["embed"]
    with Server(config=_config(**models)) as server:
        yield Subject(server)


@contextlib.contextmanager
def remote(engine, origin):
    """The provider checks the key and the path as the real one would, and relays to `origin`."""

    def provide(request):
        if engine == "azure":
            path, _, query = request.path.partition("?")
            model, _, route = path.removeprefix("/openai/deployments/").partition("/")
            known = request.headers["api-key"] == _KEY and query == "api-version=2024-10-21"
        else:
            model, route = request.body["model"], request.path.removeprefix("/v1/")
            known = request.headers["authorization"] == f"Bearer {_KEY}"
        return (
            _relay(origin, f"/v1/{route}", request.body | {"model": model})
            if known
            else refuse(401)
        )

    with ScriptedServer(provide) as provider:
        shared = {"engine": engine, "api_key_env": "PROVIDER_KEY", "base_url": provider.url}
        if engine == "azure":
            shared["api_version"] = "2024-10-21"
        config = _config(**{name: shared | {"source": name} for name in _MODELS})
        with Server(config=config, PROVIDER_KEY=_KEY) as server:
            yield Subject(server, provider, origin)


def _relay(origin, path, body):
    with contextlib.closing(origin.send(path, body)) as connection:
        response = connection.getresponse()
        if not response.chunked:
            yield from whole(response.status, response.read())
            return
        yield STREAM_HEAD
        yield from map(framed, iter(response.read1, b""))
        yield framed(b"")


def _config(**models):
    return "".join(
        f"[models.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())
        for name, settings in models.items()
    )
