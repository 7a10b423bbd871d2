"""Turns a worker's requests into sequences, off the thread that runs the model."""

import functools
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import TYPE_CHECKING

import msgspec

from tokenrig.inference import messages
from tokenrig.inference.messages import Answer, Cancel, Failed, Submit, Threads
from tokenrig.inference.sequence import Sequence, create_sequences
from tokenrig.models.tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from tokenrig.inference.structured_output import GrammarCompiler

Inbox = queue.SimpleQueue[list[Sequence] | Cancel | Threads]
_Command = Submit | Cancel | Threads | messages.Tokenize | messages.Detokenize

_COMPILING_AT_ONCE = 16
# A command larger than this may take seconds to render and tokenize.
_LONG_BYTES = 2**18
# Python's thread switch interval. The main thread releases the GIL many times in a step, and each
# time may wait this long to get it back.
_SWITCH_S = 0.0002


class InputProcessor:
    """One thread calls `take`. Long prompts and grammars go to other threads, to delay nobody."""

    def __init__(
        self,
        tokenizer: PromptTokenizer,
        context: int,
        send: Callable[[Answer | Failed], None],
        *,
        compile_grammars: bool = True,
    ) -> None:
        """An engine that does its own sampling passes `compile_grammars=False`."""
        self._compile_grammars = compile_grammars
        self.inbox = Inbox()
        self._tokenizer = tokenizer
        self._context = context
        self._send = send
        self._pool = ThreadPoolExecutor(_COMPILING_AT_ONCE, "grammar")
        self._compiling: set[int] = set()
        self._lock = threading.Lock()
        self._long_thread = ThreadPoolExecutor(1, "long-prompts")
        self._long: dict[int, Future[None]] = {}

    def take(self, command: _Command) -> None:
        if isinstance(command, Cancel) and (work := self._long.get(command.id)) is not None:
            # If it has begun, the scheduler must get the request before its cancellation.
            work.cancel()
            work.add_done_callback(lambda _: self._take_now(command))
        elif isinstance(command, Threads) or len(msgspec.msgpack.encode(command)) <= _LONG_BYTES:
            self._take_now(command)
        else:
            sys.setswitchinterval(_SWITCH_S)
            id = command.id
            work = self._long[id] = self._long_thread.submit(self._take_now, command)
            work.add_done_callback(lambda _: self._long.pop(id))

    def _take_now(self, command: _Command) -> None:
        if isinstance(command, Cancel):
            with self._lock:
                self._compiling.discard(command.id)
        if isinstance(command, Cancel | Threads):
            self.inbox.put(command)
            return
        try:
            answer = self._answer(command)
        except Exception as error:
            self._send(messages.failed(command.id, error))
        else:
            if answer is not None:
                self._send(answer)

    def _answer(self, command: Submit | messages.Tokenize | messages.Detokenize) -> Answer | None:
        tokenizer = self._tokenizer
        match command:
            case messages.Tokenize():
                start, request = command.add_start, command.request
                tokens = tokenizer.encode(command.prompt, add_start=start, request=request)
                return Answer(command.id, tokens)
            case messages.Detokenize():
                return Answer(command.id, text=tokenizer.decode(command.tokens))
        sequences = create_sequences(command.id, command.request, tokenizer, self._context)
        if not (self._compile_grammars and any(sequence.rules for sequence in sequences)):
            self.inbox.put(sequences)
            return Answer(command.id, input_tokens=sequences[0].group.input_tokens)
        compiler = self._compiler
        self._compiling.add(command.id)
        self._pool.submit(self._compile, compiler, command, sequences)
        return None

    def _compile(
        self, compiler: "GrammarCompiler", command: Submit, sequences: list[Sequence]
    ) -> None:
        def wanted() -> bool:
            return command.id in self._compiling

        answer: Answer | Failed = Answer(command.id, input_tokens=sequences[0].group.input_tokens)
        try:
            for rules, same_rules in groupby(sequences, lambda sequence: sequence.rules):
                if rules is not None and wanted():
                    alike, endless = list(same_rules), command.request.ignore_eos
                    matchers = compiler.matchers(
                        rules, len(alike), ignore_eos=endless, wanted=wanted
                    )
                    for sequence, matcher in zip(alike, matchers, strict=True):
                        sequence.sampler.grammar_matcher = matcher
        except Exception as error:
            answer = messages.failed(command.id, error)
        with self._lock:
            if wanted() and isinstance(answer, Answer):
                self.inbox.put(sequences)
            self._compiling.discard(command.id)
        self._send(answer)

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from tokenrig.inference.structured_output import GrammarCompiler

        sys.setswitchinterval(_SWITCH_S)
        return GrammarCompiler(self._tokenizer)
