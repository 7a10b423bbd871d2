"""Nobody waits for the work on another's large body. The test holds that work, so none is timed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import uvloop

from tests.support.faults.strict_replies import PATHS
from tests.support.faults.traffic import body_for
from tests.support.scripted_server import ScriptedServer, refuse
from tests.support.server import Server
from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.engines.remote import engine
from tokenrig.protocol.body import BodyDecoder
from tokenrig.runtime import runtime
from tokenrig.server import body_reader, inference_routes, lifecycle
from tokenrig.server.listener import listen, url_of

LARGE, MEDIUM = "a" * 2**20, "a" * 2**17
CHAT = {"messages": [{"role": "user", "content": LARGE}]}


@pytest.fixture(scope="module")
def in_this_process():
    async def serve(settings):
        async with lifecycle.serving(listener, settings, [], {}):
            await asyncio.to_thread(finished.wait)

    finished, listener = threading.Event(), listen("127.0.0.1", 0, has_key=False)
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(listener),
        ScriptedServer(lambda _: refuse(400)) as remote,
        ThreadPoolExecutor(1) as thread,
    ):
        # These would change the process for the tests that follow.
        for name in ("gc.freeze", "sys.setswitchinterval"):
            patch.setattr(name, lambda *_: None)
        patch.setenv("no_proxy", "127.0.0.1")
        server, model = (
            Server.at(url_of(listener)),
            ModelSettings("m", engine="openai", base_url=remote.url),
        )
        serving = thread.submit(uvloop.run, serve(Settings(models={"m": model})))
        yield server
        finished.set()
        serving.result()


@pytest.mark.parametrize(
    ("path", "body", "owner", "step"),
    [
        (PATHS["chat"], CHAT, body_reader, "count_items"),
        (PATHS["chat"], CHAT, BodyDecoder, "decode"),
        (PATHS["chat"], CHAT, inference_routes.ChatRequest, "generation"),
        (PATHS["chat"], CHAT, runtime, "check_capabilities"),
        (PATHS["chat"], CHAT, engine, "generation_body"),
        (PATHS["chat"], CHAT, engine.Negotiation, "__init__"),
        (PATHS["chat"], CHAT, engine.Negotiation, "retry_after"),
        (PATHS["completions"], {"prompt": LARGE}, inference_routes.CompletionRequest, "generation"),
        (PATHS["responses"], {"input": LARGE}, inference_routes.ResponseRequest, "generation"),
        (PATHS["messages"], CHAT, inference_routes.MessagesRequest, "generation"),
        ("/v1/messages/count_tokens", CHAT, inference_routes.MessagesRequest, "counted"),
        ("/v1/embeddings", {"input": LARGE}, inference_routes.EmbeddingRequest, "embedding"),
        ("/tokenize", CHAT, inference_routes.TokenizeRequest, "generation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_others_are_answered_meanwhile(in_this_process, monkeypatch, path, body, owner, step):
    def held(*arguments, **named):
        if not entered.is_set():
            entered.set()
            waited.append(released.wait(30))
        return real(*arguments, **named)

    server, real, waited = in_this_process, getattr(owner, step), []
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(owner, step, held)
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(server.ask, path, body)
        assert entered.wait(30)
        assert server.ask("/health").status == 200
        for text in ("a", MEDIUM):
            assert server.ask(PATHS["chat"], body_for("chat", text, 1)).status == 400
        released.set()
        assert (large.result().status, waited) == (400, [True])
