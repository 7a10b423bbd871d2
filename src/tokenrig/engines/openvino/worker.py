"""The process that holds one model in OpenVINO's pipeline."""

import gc
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.sizing import MemoryBudget, choose_sizes
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.engines.local.worker import open_tokenizer, receive_load
from tokenrig.engines.openvino.pipeline import CACHE_TYPES, Pipeline
from tokenrig.engines.openvino.scheduler import PipelineScheduler
from tokenrig.inference import messages
from tokenrig.inference.input_processor import InputProcessor
from tokenrig.inference.messages import Cancel, Load, Loaded, Progress
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.openvino.shape import read_shape
from tokenrig.models.tokenizer import PromptTokenizer
from tokenrig.process.channel import Channel
from tokenrig.process.memory import Heap

# A step holds the GIL, so prompts are prepared between steps. Decoding waits this long for that.
_INPUT_PROCESSOR_S = 0.02
# The weights are mapped from their file, and copied into the order that the kernels read.
_WEIGHT_COPIES = 2


def run(channel: Channel) -> None:
    """Entry point."""
    commands, load, budget = receive_load(channel)
    try:
        pipeline, tokenizer, loaded = _load(load, budget)
    except TokenrigError as error:
        channel.send(messages.Failed(messages.LOADING, Failure.of(error)))
        return
    assert loaded.info.context is not None
    input_processor = InputProcessor(
        tokenizer, loaded.info.context, channel.send, compile_grammars=False
    )
    gc.freeze()
    channel.send(loaded)
    try:
        _generate(
            channel,
            commands,
            input_processor,
            PipelineScheduler(pipeline, load.settings, channel.send),
        )
    except TokenrigError as error:
        channel.send(messages.Broken(error.message))


def _load(load: Load, budget: MemoryBudget) -> tuple[Pipeline, PromptTokenizer, Loaded]:
    settings, files = load.settings, load.files
    assert files.graph is not None
    assert files.original is not None
    vocabulary, shape = HuggingFaceVocabulary(Path(files.original)), read_shape(Path(files.graph))
    budget.count_own()
    weights = _WEIGHT_COPIES * files.weight_bytes
    budget.claim(weights, on_gpu=False)
    token_bytes = shape.token_values * CACHE_TYPES[settings.cache_type].value_bytes
    context, cache, _ = choose_sizes(
        settings,
        model_context=shape.context,
        token_bytes=token_bytes,
        seq_bytes=0,
        spare_memory=budget.spare(weights),
    )
    budget.claim(weights + cache * token_bytes, on_gpu=False)
    pipeline = Pipeline(Path(files.graph), settings, load.threads, cache)
    info = EngineInfo(
        "openvino",
        "generate",
        context,
        settings.slots,
        files.weight_bytes,
        cache_tokens=cache,
        model_context=shape.context,
    )
    tokenizer, info, remarks = open_tokenizer(load, vocabulary, shape.vocabulary, info)
    summary = (
        f"openvino on the CPU, {load.threads} thread(s), {settings.slots} slot(s), "
        f"context {context}, cache {cache} tokens in {settings.cache_type}"
    )
    return pipeline, tokenizer, Loaded(messages.LOADING, info, [summary, *remarks])


def _generate(
    channel: Channel,
    commands: Iterator[messages.Command],
    input_processor: InputProcessor,
    scheduler: PipelineScheduler,
) -> None:
    idle, heap = threading.Event(), Heap()
    idle.set()

    def take_commands() -> None:
        for command in commands:
            assert not isinstance(command, Load | messages.Granted | messages.Embed)
            idle.clear()
            input_processor.take(command)
            idle.set()

    threading.Thread(target=take_commands, daemon=True).start()
    while True:
        deadline = time.monotonic() + _INPUT_PROCESSOR_S
        while not idle.is_set() and (left := deadline - time.monotonic()) > 0:
            idle.wait(left)
        while not (scheduler.busy and input_processor.inbox.empty()):
            item = heap.wait_for(input_processor.inbox)
            if isinstance(item, Cancel):
                scheduler.cancel(item.id)
                channel.send(Progress([], scheduler.activity))
            elif isinstance(item, list):
                scheduler.add(item)
        scheduler.step()
