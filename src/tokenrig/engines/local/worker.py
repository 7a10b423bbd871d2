"""The process that holds one model.

The main thread runs the scheduler. A second reads commands and prepares prompts, so that
tokenizing a long one doesn't pause everyone's decoding.
"""

import gc
import queue
import threading
import traceback
from pathlib import Path

from tokenrig.cluster.channel import Channel, FrameReader
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.core.textfile import read_text
from tokenrig.engines.local import messages
from tokenrig.engines.local.cache import PrefixCache
from tokenrig.engines.local.jobs import Sequence, open_job
from tokenrig.engines.local.llamacpp import LlamaBackend, LlamaModel, LlamaVocabulary
from tokenrig.engines.local.messages import Answer, Cancel, Failed, Load, Loaded, Progress
from tokenrig.engines.local.scheduler import Scheduler
from tokenrig.models.codec import TokenCodec
from tokenrig.models.vocabulary import Vocabulary

Inbox = queue.SimpleQueue[list[Sequence] | Cancel]


def run(channel: Channel) -> None:
    """Entry point."""
    commands = channel.receive(FrameReader[messages.Command](messages.Command))
    load = next(commands)
    assert isinstance(load, Load)
    try:
        backend, codec, notes = _load(load)
    except TokenrigError as error:
        channel.send(Failed(messages.LOADING, Failure.of(error)))
        return
    settings, inbox = load.settings, Inbox()
    cache = PrefixCache(backend, backend.context, reuse=settings.prefix_cache)
    scheduler = Scheduler(
        backend, cache, channel.send, slots=settings.slots, batch_tokens=settings.batch_tokens
    )

    def take_commands() -> None:
        for command in commands:
            assert not isinstance(command, Load)
            if isinstance(command, Cancel):
                inbox.put(command)
            else:
                channel.send(_answer(command, codec, backend.context, inbox))

    gc.freeze()
    threading.Thread(target=take_commands, daemon=True).start()
    channel.send(Loaded(messages.LOADING, backend.context, notes))
    while True:
        while not (scheduler.busy and inbox.empty()):
            item = inbox.get()
            if isinstance(item, Cancel):
                scheduler.cancel(item.id)
                channel.send(Progress([]))
            else:
                scheduler.add(item)
        try:
            scheduler.step()
        except TokenrigError as error:
            channel.send(messages.Broken(error.message))
            return


def _load(load: Load) -> tuple[LlamaBackend, TokenCodec, list[str]]:
    settings, files = load.settings, load.files
    model = LlamaModel(files.gguf, settings, with_vocabulary=files.original is None)
    vocabulary: Vocabulary
    if files.original is None:
        vocabulary = LlamaVocabulary(model)
    else:
        from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary

        vocabulary = HuggingFaceVocabulary(Path(files.original))
    template = vocabulary.chat_template
    if settings.chat_template is not None:
        template = read_text(Path(settings.chat_template))
    backend = LlamaBackend(model, settings, load.threads)
    notes = [
        f"llamacpp on the {'GPU' if model.on_gpu else 'CPU'}, {load.threads} thread(s), "
        f"{settings.slots} slot(s), context {backend.context}, cache {backend.capacity} tokens"
    ]
    if template is None:
        notes.append("no chat template, so a chat's messages are joined by blank lines")
    return backend, TokenCodec(vocabulary, template, backend.vocabulary_size), notes


def _answer(
    command: messages.Submit | messages.Tokenize | messages.Detokenize,
    codec: TokenCodec,
    context: int,
    inbox: Inbox,
) -> Answer | Failed:
    try:
        match command:
            case messages.Submit():
                inbox.put(open_job(command.id, command.request, codec, context))
                return Answer(command.id)
            case messages.Tokenize():
                return Answer(command.id, codec.encode(command.prompt, add_start=command.add_start))
            case messages.Detokenize():
                return Answer(command.id, text=codec.decode(command.tokens))
    except TokenrigError as error:
        return Failed(command.id, Failure.of(error))
    except Exception as error:  # One request's surprise must not cost the others their intake.
        traceback.print_exc()
        return Failed(command.id, Failure(500, f"Preparing the prompt failed: {error!r}"))
