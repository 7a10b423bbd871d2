"""Marks the special tokens in everything that a caller sent, so that they stay text."""

import functools
from collections.abc import Collection

from msgspec.structs import asdict, replace

from tokenrig.core.requests import Conversation, Generation, Message, Tool, ToolCall
from tokenrig.dialects.declarations import as_json
from tokenrig.dialects.dialect import Dialect
from tokenrig.dialects.history import arguments_of, has_calls
from tokenrig.dialects.markers import Markers

_PROBE = (Message("user", "a"), Message("assistant", "b"), Message("user", "c"))
_AROUND_RESULTS = "<tool_response></tool_response>"


class Defuser:
    def __init__(self, dialect: Dialect, added: Collection[str], special: set[str]) -> None:
        """`added` are the vocabulary's added tokens, and `special` those that it flags."""
        self._dialect = dialect
        self._tags = [text for text in added if text.startswith(("<", "["))]
        template = dialect.template
        frame = (template.probe(_PROBE, {}, open_reply=False) if template else None) or ""
        # The special tokens, and any other added token that the template puts between turns.
        self._control = special | {text for text in self._tags if text in frame}
        self._in_messages = Markers(self._control)
        # Templates look for tags such as </think> in earlier replies, so those are left whole.
        tags = {text for text in self._control - special if "think" in text}
        self._in_replies = Markers(self._control - tags) if tags else self._in_messages

    @functools.cached_property
    def _in_tools(self) -> Markers:
        """Also tags such as </tool_response>, by which a fetched page could pose as a new turn.

        Messages keep those, since a caller may describe tools in its own words.
        """
        known = "\0".join([self._dialect.sources, _AROUND_RESULTS, *self._dialect.format.markers])
        return Markers(self._control | {text for text in self._tags if text in known})

    def markers_for(self, request: Generation, chat: Conversation) -> Markers:
        """All that may be marked in this prompt."""
        return self._in_tools if request.tools or has_calls(chat.messages) else self._in_messages

    def request(self, request: Generation) -> Generation:
        """Names are left, as no valid one can hold a tag."""
        if not (request.tools or request.response_format):
            return request
        return replace(
            request,
            tools=tuple(map(self._tool, request.tools)),
            response_format=self._in_messages.defuse(request.response_format),
        )

    def chat(self, chat: Conversation) -> Conversation:
        messages = tuple(map(self._message, chat.messages))
        return Conversation(messages, self._in_messages.defuse(chat.template_options))

    def _tool(self, tool: Tool) -> Tool:
        return Tool(tool.name, *self._in_tools.defuse([tool.description, tool.parameters]))

    def _message(self, message: Message) -> Message:
        if message.role == "tool":
            markers = self._in_tools
        else:
            markers = self._in_replies if message.role == "assistant" else self._in_messages
        fields = markers.defuse(asdict(message) | {"parts": (), "tool_calls": ()})
        return Message(**fields | {"tool_calls": tuple(map(self._call, message.tool_calls))})

    def _call(self, call: ToolCall) -> ToolCall:
        marked = ToolCall(**self._in_tools.defuse(asdict(call)))
        # JSON's escapes can spell a token that shows only once they are read.
        wanted = self._in_tools.defuse(arguments_of(call))
        if arguments_of(marked) == wanted:
            return marked
        return replace(marked, arguments=as_json(wanted))
