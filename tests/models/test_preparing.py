import asyncio
import logging
import os
from pathlib import Path

import pytest

from tests.support.server import wait_until
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, ModelNotFound
from tokenrig.engines.prepare import prepare_in_child
from tokenrig.models.cache import making
from tokenrig.models.prepare import prepare


def test_the_child_prepares_what_the_settings_ask_for(llama):
    files = asyncio.run(prepare_in_child(ModelSettings(str(llama), weights="bf16")))
    assert files == prepare(str(llama), "bf16")


def test_the_childs_refusal_arrives_as_the_same_error(tmp_path):
    with pytest.raises(ModelNotFound, match="no file or folder"):
        asyncio.run(prepare_in_child(ModelSettings(str(tmp_path / "absent"))))


def test_a_path_that_the_system_rejects_is_a_plain_error(tmp_path):
    with pytest.raises(InvalidInput, match=r"too long|no file or folder"):
        asyncio.run(prepare_in_child(ModelSettings(str(tmp_path / ("a" * 300)))))


def test_waiting_for_another_process_is_logged(llama, caplog, monkeypatch):
    async def wait_for_ourselves():
        with making(converted):
            preparing = asyncio.create_task(prepare_in_child(ModelSettings(str(llama))))
            await asyncio.to_thread(wait_until, lambda: caplog.messages)
        return await preparing

    monkeypatch.setattr(os, "isatty", lambda _: False)
    converted = Path(prepare(str(llama)).gguf)
    converted.unlink()
    with caplog.at_level(logging.INFO, "tokenrig"):
        assert asyncio.run(wait_for_ourselves()).gguf == str(converted)
    assert caplog.messages[0] == f"Waiting for another process that is converting {llama}"


def test_an_interrupted_conversion_leaves_no_file_behind(smol, cache):
    async def interrupt():
        settings = ModelSettings(smol.original, weights="q4_0")
        preparing = asyncio.create_task(prepare_in_child(settings))
        await asyncio.to_thread(wait_until, lambda: list(cache.rglob("*.partial")))
        preparing.cancel()
        await asyncio.wait([preparing])

    asyncio.run(interrupt())
    assert {file.suffix for file in cache.rglob("*.*")} <= {".lock"}
