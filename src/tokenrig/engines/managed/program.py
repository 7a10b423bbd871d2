"""What the engine needs to know of a program: how it is started, and how it is spoken to."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import msgspec

from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.config.machine import available_memory
from tokenrig.config.settings import Task
from tokenrig.core.requests import Generation
from tokenrig.engines.engine import Launch
from tokenrig.engines.managed.client import Ask, Client
from tokenrig.engines.managed.command import Reserved
from tokenrig.engines.managed.grammar_tree import GrammarTree
from tokenrig.engines.managed.replies import Reply
from tokenrig.engines.managed.schema_support import SchemaSupport
from tokenrig.engines.managed.special_tokens import AddedTokens
from tokenrig.models.files import ModelFiles
from tokenrig.models.vocabulary import Vocabulary
from tokenrig.protocol.upstream.bodies import Fields, generation_body

# What the program calls its model. A user's name for it may hold anything.
MODEL = "model"
_TEMPLATE_FIELDS = ("model", "messages", "tools", "tool_choice", "chat_template_kwargs")


@dataclass(frozen=True)
class LaunchPlan:
    """How to start the program, and what it is expected to need."""

    task: Task
    # These follow the command, and come before the user's `args`.
    arguments: list[str]
    # The user's `env` wins over these.
    variables: dict[str, str]
    # An estimate, in bytes.
    memory: int
    on_gpu: bool
    # What the model allows, if the context was fitted to the free memory.
    model_context: int | None = None


class ProgramInfo(NamedTuple):
    """What the program reports once it has started."""

    context: int
    vocabulary_size: int | None
    # The pool that requests share, if the program can't make them wait for it by itself.
    cache_tokens: int | None = None


class Templates(NamedTuple):
    # None if the program has a way of its own to write prompts.
    chat: str | None
    for_tools: str | None
    named_tokens: dict[str, str]


class Program(ABC):
    name: ClassVar[str]
    # The start of a sentence that tells how to get it.
    install: ClassVar[str]
    reserved: ClassVar[Reserved]
    key_variable: ClassVar[str]
    # The flag that takes the path of a Unix socket to listen on.
    socket_flag: ClassVar[str]
    # A variable that is given the private folder in which that socket lies.
    folder_variable: ClassVar[str]
    # A route that is answered only between two steps of the model.
    step_route: ClassVar[str | None] = None
    # Whether its reply says which stop string ended it. If not, we match stop strings ourselves.
    names_stop: ClassVar[bool] = True
    schema_support: ClassVar[SchemaSupport]
    # Flags that take effect only if the program itself writes a chat's prompt and reads its reply.
    chat_flags: ClassVar[tuple[str, ...]]
    # Whether it comes with parsers for many models, and uses them on every chat that it is sent.
    has_parsers: ClassVar[bool] = False

    def __init__(self, launch: Launch, files: ModelFiles) -> None:
        self.launch = launch
        self.files = files
        self.templates = Templates(None, None, {})
        self.added_tokens = AddedTokens((), set())
        # Set where the program would not tokenize a text to embed as the original model does.
        self.vocabulary: Vocabulary | None = None

    @abstractmethod
    def plan(self, command: list[str], gpu: bool) -> LaunchPlan:
        """Reads files, so it runs on a thread."""

    @abstractmethod
    async def describe(self, client: Client) -> ProgramInfo: ...

    @abstractmethod
    async def encode_text(self, client: Client, text: str, add_start: bool) -> list[int]: ...

    @abstractmethod
    async def encode_chat(self, client: Client, body: Fields) -> list[int]: ...

    @abstractmethod
    async def decode(self, client: Client, tokens: tuple[int, ...]) -> str: ...

    @abstractmethod
    def adapt(self, request: Generation, body: Fields) -> None:
        """Changes OpenAI's spelling into its own, or refuses what it would ignore."""

    @abstractmethod
    def parses_calls(self) -> bool:
        """Whether its chat route can take tools for this model."""

    @abstractmethod
    def count_tokens(self, body: Fields) -> None:
        """Changes the body so that every chunk reports the number of tokens so far."""

    @abstractmethod
    async def keep_markup(self, client: Client, format: Format) -> Fields:
        """The fields that leave a format's special tokens in the text, and end at its ends."""

    @abstractmethod
    async def constrain(self, ask: Ask, tree: GrammarTree) -> Fields: ...

    def reply(self, route: str, body: Fields, prompt_tokens: int, *, open_ended: bool) -> Reply:
        """`open_ended`: only the context limits it, and it will probably end long before that."""
        return Reply(route, body, prompt_tokens + body["max_tokens"])

    def stray_tokens(self, format: Format) -> Collection[str]:
        """Special tokens that `keep_markup` lets through, though they are no markup."""
        return ()

    async def encode_character(self, client: Client, character: str) -> list[int]:
        """As in the middle of a text, where no tokenizer puts a space before it."""
        before = await self.encode_text(client, "a", add_start=False)
        return (await self.encode_text(client, "a" + character, add_start=False))[len(before) :]

    def was_given(self, *flags: str) -> bool:
        """Whether the user's settings pass a flag that is, or begins with, one of these."""
        settings, prefix = self.launch.settings, self.reserved.variable_prefix
        words = [*settings.command, *settings.args]
        if prefix:
            words += [f"--{name.removeprefix(prefix).lower()}" for name in settings.env]
        return any(word.replace("_", "-").startswith(flags) for word in words)

    def body(self, request: Generation) -> tuple[str, Fields]:
        """Always for a stream, in which progress shows and a cancellation is noticed."""
        plain = msgspec.structs.replace(request, streamed=True, extra={}, n=1, seed=None)
        route, body = generation_body(plain, MODEL)
        for message in body.get("messages", ()):
            parts = message["content"]
            if isinstance(parts, list) and all(p["type"] in ("text", "refusal") for p in parts):
                message["content"] = "".join(part[part["type"]] for part in parts)
            elif isinstance(parts, list):
                message["content"] = list(map(_bare, parts))
        self.adapt(request, body)
        return route, body

    def spare_memory(self) -> int:
        free = available_memory()
        return min(free, self.launch.memory_limit or free) - self.files.weight_bytes


def _bare(part: Fields) -> Fields:
    """A part with only its content.

    Given a `uuid`, vLLM fetches a URL from any part, and serves the image to later requests.
    """
    return {name: part[name] for name in ("type", part["type"]) if name in part}


def template_fields(body: Fields) -> Fields:
    """The part of a chat's body that decides its prompt."""
    return {name: body[name] for name in _TEMPLATE_FIELDS if name in body}
