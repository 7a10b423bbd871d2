"""The process that holds one model, whichever library runs it.

The main thread runs the model. A second reads commands, and for a model that writes text it also
prepares prompts, so that tokenizing a long one doesn't pause everyone's decoding.
"""

import dataclasses
import gc
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenrig.backends.backend import Backend
from tokenrig.backends.encoder import Encoder
from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.core.textfile import read_text
from tokenrig.inference import messages
from tokenrig.inference.input_processor import InputProcessor
from tokenrig.inference.kv_cache import PrefixCache
from tokenrig.inference.messages import Answer, Cancel, Failed, Load, Loaded, Progress, Threads
from tokenrig.inference.pooling import EmbeddingBatcher, EmbeddingInputs
from tokenrig.inference.scheduler import Scheduler
from tokenrig.models.sampling_defaults import read_recommended_sampling
from tokenrig.models.tokenizer import PromptTokenizer
from tokenrig.models.vocabulary import Vocabulary
from tokenrig.process.affinity import Bindings
from tokenrig.process.channel import Channel, FrameReader
from tokenrig.process.memory import Heap


class Generator(NamedTuple):
    """A model that writes text, loaded."""

    backend: Backend
    vocabulary: Vocabulary
    info: EngineInfo
    notes: tuple[str, ...] = ()


class Embedder(NamedTuple):
    """A model that gives vectors, loaded."""

    encoder: Encoder
    info: EngineInfo
    notes: tuple[str, ...] = ()


def receive_load(channel: Channel) -> tuple[Iterator[messages.Command], Load, MemoryBudget]:
    commands = channel.receive(FrameReader[messages.Command](messages.Command))
    load = next(commands)
    assert isinstance(load, Load)

    def claim(size: int, on_gpu: bool) -> None:
        channel.send(messages.Claim(messages.LOADING, size, on_gpu))
        if not isinstance(next(commands, None), messages.Granted):
            raise ConnectionError

    return commands, load, MemoryBudget(load.memory_limit, claim)


def serve(
    channel: Channel, load_model: Callable[[Load, MemoryBudget], Generator | Embedder]
) -> None:
    commands, load, budget = receive_load(channel)
    try:
        model = load_model(load, budget)
        if isinstance(model, Embedder):
            _embed(channel, commands, load, model)
        else:
            _generate(channel, commands, load, model)
    except TokenrigError as error:
        channel.send(Failed(messages.LOADING, Failure.of(error)))


def _generate(
    channel: Channel, commands: Iterator[messages.Command], load: Load, model: Generator
) -> None:
    settings, backend, info = load.settings, model.backend, model.info
    tokenizer, info, remarks = open_tokenizer(load, model.vocabulary, backend.vocabulary_size, info)
    notes = _notes(load, model, f"cache {backend.capacity} tokens") + remarks
    if settings.speculation and not backend.rewinds:
        notes.append("no speculation: this model's cache can't take a wrong guess back")
    input_processor = InputProcessor(tokenizer, backend.context, channel.send)
    inbox, bindings, heap = input_processor.inbox, Bindings(), Heap()
    cache = PrefixCache(backend, backend.context, reuse=settings.prefix_cache)
    scheduler = Scheduler(
        backend,
        cache,
        channel.send,
        slots=info.slots or 1,
        batch_tokens=settings.batch_tokens,
        speculation=settings.speculation,
    )

    def take_commands() -> None:
        for command in commands:
            assert not isinstance(command, Load | messages.Granted | messages.Embed)
            input_processor.take(command)

    gc.freeze()
    threading.Thread(target=take_commands, daemon=True).start()
    channel.send(Loaded(messages.LOADING, info, notes))
    while True:
        while not (scheduler.busy and inbox.empty()):
            item = heap.wait_for(inbox)
            if isinstance(item, Cancel):
                scheduler.cancel(item.id)
                channel.send(Progress([], scheduler.activity))
            elif isinstance(item, Threads):
                backend.use_threads(item.count)
                bindings.spread(item.cores)
            else:
                scheduler.add(item)
        try:
            scheduler.step()
        except TokenrigError as error:
            channel.send(messages.Broken(error.message))
            return


def open_tokenizer(
    load: Load, vocabulary: Vocabulary, size: int, info: EngineInfo
) -> tuple[PromptTokenizer, EngineInfo, list[str]]:
    """Returns the tokenizer, `info` with the model's template and sampling facts, and log notes."""
    settings, template, notes = load.settings, vocabulary.chat_template, []
    if load.template is not None:
        template = load.template
    elif settings.chat_template is not None:
        template = read_text(Path(settings.chat_template))
    tokenizer = PromptTokenizer(vocabulary, template, size, settings.tool_format)
    advised, skipped = read_recommended_sampling(load.files)
    info = dataclasses.replace(info, advised_sampling=advised, skipped_sampling=skipped)
    if template is None:
        info = dataclasses.replace(info, lacks_template=True)
        notes.append("no chat template, so a chat's messages are joined by blank lines")
    return tokenizer, info, [*notes, _format_note(tokenizer)]


def _format_note(tokenizer: PromptTokenizer) -> str:
    try:
        name, native = tokenizer.chat_format.format.name, tokenizer.chat_format.native
    except TokenrigError as error:
        return f"chats will fail: {error.message}"
    return f"tool format {name}, {'from its chat template' if native else 'taught in the prompt'}"


def _embed(
    channel: Channel, commands: Iterator[messages.Command], load: Load, model: Embedder
) -> None:
    encoder, bindings, heap = model.encoder, Bindings(), Heap()
    batcher = EmbeddingBatcher(encoder, load.settings, channel.send)
    inbox = queue.SimpleQueue[messages.Command]()

    def take_commands() -> None:
        for command in commands:
            inbox.put(command)

    gc.freeze()
    threading.Thread(target=take_commands, daemon=True).start()
    kind = "normalized vectors" if encoder.normalized else "vectors"
    notes = _notes(load, model, f"{kind} of {encoder.width}")
    channel.send(Loaded(messages.LOADING, model.info, notes))
    while True:
        while not (batcher.busy and inbox.empty()):
            match command := heap.wait_for(inbox):
                case messages.Embed():
                    batcher.add(command.id, command.request)
                case Cancel():
                    batcher.cancel(command.id)
                case Threads():
                    encoder.use_threads(command.count)
                    bindings.spread(command.cores)
                case messages.Tokenize() | messages.Detokenize():
                    channel.send(_look_up(command, batcher.reader))
        try:
            batcher.step()
        except TokenrigError as error:
            channel.send(messages.Broken(error.message))
            return


def _look_up(
    command: messages.Tokenize | messages.Detokenize, reader: EmbeddingInputs
) -> Answer | Failed:
    try:
        if isinstance(command, messages.Tokenize):
            return Answer(command.id, reader.tokenize(command.prompt, add_start=command.add_start))
        return Answer(command.id, text=reader.detokenize(command.tokens))
    except Exception as error:
        return messages.failed(command.id, error)


def _notes(load: Load, model: Generator | Embedder, detail: str) -> list[str]:
    """Returns the lines to log about a loaded model.

    A setting for the other task gets only a note, since the command line gives it to every model.
    """
    info = model.info
    notes = [
        f"{info.name} on the {'GPU' if info.on_gpu else 'CPU'}, {load.threads} thread(s), "
        f"{info.slots} slot(s), context {info.context}, {detail}",
        *model.notes,
    ]
    embeds = isinstance(model, Embedder)
    if unused := load.settings.unused_for("embed" if embeds else "generate"):
        kind = "an embedding model" if embeds else "a model that writes text (see task)"
        notes.append(f"without effect on {kind}: {', '.join(unused)}")
    return notes
