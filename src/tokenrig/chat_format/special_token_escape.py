"""Marks the special tokens in everything that a caller sent, so that they stay text."""

import functools
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import asdict, replace

from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.chat_format.special_token_marks import Markers, PartialMarkers
from tokenrig.chat_format.tool_declarations import as_json
from tokenrig.chat_format.tool_history import arguments_of, has_calls
from tokenrig.core.requests import Conversation, Generation, Message, Tool, ToolCall

_PROBE = (Message("user", "a"), Message("assistant", "b"), Message("user", "c"))
_AROUND_RESULTS = "<tool_response></tool_response>"


class SpecialTokenEscaper:
    def __init__(
        self,
        chat_format: ChatFormat,
        added: Collection[str],
        special: set[str],
        *,
        markers: Callable[[Iterable[str]], Markers] = Markers,
    ) -> None:
        """`added` are the vocabulary's added tokens, and `special` those that it flags."""
        self._chat_format = chat_format
        self._special = special
        self._markers = markers
        self._tags = [text for text in added if text.startswith(("<", "["))]
        template = chat_format.template
        frame = (template.probe(_PROBE, {}, open_reply=False) if template else None) or ""
        # The special tokens, and any other added token that the template puts between turns.
        self._control = special | {text for text in self._tags if text in frame}
        self._in_messages = markers(self._control)
        # Templates look for tags such as </think> in earlier replies, so those are left whole.
        tags = {text for text in self._control - special if "think" in text}
        self._in_replies = markers(self._control - tags) if tags else self._in_messages

    def render(self, request: Generation, chat: Conversation) -> str:
        """The prompt, in which every token that the template didn't write itself is marked.

        A template can form a token out of a caller's text: by deleting "/no_think" from the middle
        of one, by joining two messages, or by putting brackets around a key. Marking everything
        that could end up so may change what the template does. So that second rendering is used
        only if it shows that a token was formed.
        """
        marked = self.request(request), self.chat(chat)
        markers = self.markers_for(request, chat)
        text = markers.unescaped(self._chat_format.render(*marked))
        thorough = self._thorough.request(request), self._thorough.chat(chat)
        if thorough == marked:
            return text
        safe = self._chat_format.render(*thorough)
        if markers.found_in(safe) == markers.found_in(text):
            return text
        return self._thorough.markers_for(request, chat).unescaped(safe)

    @functools.cached_property
    def _thorough(self) -> "SpecialTokenEscaper":
        # A template may put its tags for reasoning together from pieces.
        sought = self._chat_format.literals | {text for text in self._tags if "think" in text}
        markers = functools.partial(PartialMarkers, sought=sought)
        return SpecialTokenEscaper(self._chat_format, self._tags, self._special, markers=markers)

    @functools.cached_property
    def _in_tools(self) -> Markers:
        """Also tags such as </tool_response>, by which a fetched page could pose as a new turn.

        Messages keep those, since a caller may describe tools in its own words.
        """
        known = "\0".join(
            [self._chat_format.sources, _AROUND_RESULTS, *self._chat_format.format.markers]
        )
        return self._markers(self._control | {text for text in self._tags if text in known})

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
            response_format=self._in_messages.escape(request.response_format),
        )

    def chat(self, chat: Conversation) -> Conversation:
        messages = tuple(map(self._message, chat.messages))
        return Conversation(messages, self._in_messages.escape(chat.template_options))

    def _tool(self, tool: Tool) -> Tool:
        return Tool(tool.name, *self._in_tools.escape([tool.description, tool.parameters]))

    def _message(self, message: Message) -> Message:
        if message.role == "tool":
            markers = self._in_tools
        else:
            markers = self._in_replies if message.role == "assistant" else self._in_messages
        texts = {
            field: markers.escape(value)
            for field, value in asdict(message).items()
            if isinstance(value, str) and field != "role"
        }
        calls = tuple(map(self._call, message.tool_calls))
        return replace(message, **texts, tool_calls=calls, parts=())

    def _call(self, call: ToolCall) -> ToolCall:
        marked = ToolCall(**self._in_tools.escape(asdict(call)))
        # JSON's escapes can spell a token that shows only once they are read.
        wanted = self._in_tools.escape(arguments_of(call))
        if arguments_of(marked) == wanted:
            return marked
        return replace(marked, arguments=as_json(wanted))
