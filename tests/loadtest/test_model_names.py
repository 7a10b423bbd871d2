import json

import pytest

from tests.loadtest.recording.test_measurement import exchange
from tests.support.scripted_server import DONE, event
from tokenrig.loadtest.exchange import Sent
from tokenrig.loadtest.model_names import is_same_model
from tokenrig.loadtest.recording.measurement import RequestMeasurer
from tokenrig.loadtest.result import Settings


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06"),
        ("gpt-4", "gpt-4-0613"),
        ("openai/gpt-4o:nitro", "gpt-4o"),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514"),
        ("claude-sonnet-4.5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku@20241022"),
        ("mistral-large-latest", "mistral-large-2411"),
        ("gemini-2.5-flash", "models/gemini-2.5-flash-preview-05-20"),
        ("gemini-2.0-flash", "gemini-2.0-flash-001"),
        ("llama3.2", "llama3.2:latest"),
        ("Qwen/Qwen3-8B", "/models/Qwen3-8B-Q4_K_M.gguf"),
        ("unsloth/Qwen3-8B-GGUF:Q8_0", r"C:\m\Qwen3-8B-UD-Q8_K_XL-00001-of-00002.gguf"),
        ("gpt-oss-20b", "gpt-oss-20b-mxfp4.gguf"),
    ],
)
def test_a_dated_name_or_a_files_name_is_the_same_model(asked, named):
    assert is_same_model(asked, named)


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("gpt-4o", "gpt-4o-mini-2024-07-18"),
        ("gpt-4", "gpt-4o"),
        ("gpt-5", "gpt-5.1"),
        ("claude-opus-4", "claude-opus-4-1-20250805"),
        ("Qwen3-32B", "Qwen3-8B-Q4_K_M.gguf"),
        ("llama3.2:3b", "llama3.2:1b"),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06"),
        ("chat", "chat-2"),
    ],
)
def test_a_relative_is_another_model(asked, named):
    assert not is_same_model(asked, named)


def other_model(body, endpoint, asked="m"):
    reply = exchange((10, body))
    sent = Sent(0, False, 0, 0, 0, 0, None, 0, None, json.dumps({"model": asked}).encode(), reply)
    record = RequestMeasurer(Settings(url="", model="m", endpoint=endpoint), None).measure(sent)
    assert record.outcome == "ok"
    return record.chunks.other_model


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        ("chat", event({"model": ""}) + event({"model": "x", "choices": [{"text": "a"}]}) + DONE),
        ("chat", b'{"model": "x", "choices": [{"message": {"content": "a"}}]}'),
        ("embeddings", b'{"model": "x", "data": [{"embedding": [0.5]}]}'),
        ("responses", event({"type": "response.completed", "response": {"model": "x"}})),
        ("responses", b'{"model": "x", "status": "completed", "output": []}'),
        ("messages", b'{"model": "x", "content": [{"text": "a"}]}'),
        (
            "messages",
            event({"type": "message_start", "message": {"model": "x"}})
            + event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
            + event({"type": "message_stop"}),
        ),
    ],
)
def test_the_name_is_read_in_every_api_and_held_to_the_requests_own(endpoint, body):
    assert other_model(body, endpoint) == "x"
    assert other_model(body, endpoint, asked="x") is None
