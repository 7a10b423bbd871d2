"""Decides whether tokenrig or the program renders a chat's prompt and parses its reply.

We do both where we can, and use the program's completion route. Media, and formats that only the
program knows, go through its chat route.
"""

import asyncio
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenrig.chat_format import message_order
from tokenrig.chat_format.expected_reply import Expected, callable_tools
from tokenrig.chat_format.grammar.reply import rules_for
from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.chat_format.tool_formats import VERSIONS
from tokenrig.chat_format.tool_history import has_calls
from tokenrig.chat_format.tool_prompt import describe_response_format, with_tool_prompt
from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import Conversation, Generation, Message, RawText
from tokenrig.engines.managed.choice_stream import TextParsing
from tokenrig.engines.managed.client import Client
from tokenrig.engines.managed.grammar_tree import GrammarTree, choices_tree, reply_tree
from tokenrig.engines.managed.program import Program
from tokenrig.engines.managed.special_tokens import SpecialTokens
from tokenrig.protocol.upstream.bodies import Fields

# A model that has these markers as single tokens uses them, whatever its template shows.
_TELLTALE_MARKERS = {
    marker
    for versions in VERSIONS.values()
    for version in versions
    for thought in version.thoughts
    for marker in (thought.open, thought.close, version.calls[0].trigger)
    if len(marker) > 1
}
_PROBE = Message("user", "a probe of the template")


@dataclass(frozen=True)
class ProgramRequest:
    """A request as the program is to get it, and how its reply is to be read."""

    request: Generation
    # Whether its prompt is a chat that was rendered here, with the start token that it needs.
    rendered: bool = False
    # Whether the program may find reasoning in the reply.
    reasons: bool = False
    parsing: TextParsing | None = None
    tree: GrammarTree | None = None
    fields: Fields = field(default_factory=dict)
    # What was put inside typed special tokens, if there are any. See special_tokens.py.
    separator: str = ""
    joiner: str = ""


class ChatPrompts:
    def __init__(
        self, program: Program, chat_format: ChatFormat, markup: Fields, renders: bool
    ) -> None:
        """`renders`: whether a prompt that is rendered here would reach the model intact."""
        self._program = program
        self._chat_format = chat_format
        self._markup = markup
        self._special = SpecialTokens(chat_format, program.added_tokens)
        strays = map(re.escape, filter(None, program.stray_tokens(chat_format.format)))
        self._strays = re.compile("|".join(strays) or "(?!)")
        self._chosen = program.launch.settings.tool_format != "auto"
        # llama-server knows formats that we don't.
        foreign = program.has_parsers and program.parses_calls() and not chat_format.native
        self._left_to_program = not renders or (
            not self._chosen and (foreign or program.was_given(*program.chat_flags))
        )

    @classmethod
    async def open(cls, program: Program, client: Client) -> "ChatPrompts":
        single = [
            m for m in _TELLTALE_MARKERS if len(await program.encode_text(client, m, False)) == 1
        ]
        chat, for_tools, named = program.templates
        chosen = program.launch.settings.tool_format
        try:
            chat_format = ChatFormat(chat, named, chosen, tool_source=for_tools, tokens=single)
        except InvalidInput:
            # The program's Jinja may take what ours doesn't.
            chat_format = ChatFormat(None, named, chosen, tokens=single)
        format = await asyncio.to_thread(lambda: chat_format.format)
        markup = await program.keep_markup(client, format)
        renders = await _can_render(program, client, chat_format)
        return await asyncio.to_thread(cls, program, chat_format, markup, renders)

    def translate(self, request: Generation) -> ProgramRequest:
        """For a request of one chat. It renders templates, so it runs on a thread."""
        chat, chat_format = request.prompts[0], self._chat_format
        assert isinstance(chat, Conversation)
        media = any(p["type"] not in ("text", "refusal") for m in chat.messages for p in m.parts)
        kind = (request.response_format or {}).get("type")
        foreign = self._left_to_program or kind not in (None, "json_object", "json_schema")
        if media or foreign:
            sent, joiner = self._special.for_chat_route(request, chat)
            return dataclasses.replace(self._as_chat(sent), joiner=joiner)
        text, separator = self._special.render(request, chat)
        expected = None if request.verbatim else chat_format.expected(request, text)
        return ProgramRequest(
            replace(_plain(request), prompts=(RawText(text),)),
            rendered=True,
            parsing=TextParsing(expected, self._strays, counts_reasoning=True)
            if expected
            else None,
            tree=self._grammar_tree(request, expected, text, reasons=chat_format.reasons),
            fields=self._markup if expected else {},
            separator=separator,
        )

    def _as_chat(self, request: Generation) -> ProgramRequest:
        """Through the program's chat route, with its parser for calls if it has one."""
        program, chat_format, chat = self._program, self._chat_format, request.prompts[0]
        assert isinstance(chat, Conversation)
        has_tools = bool(request.tools or has_calls(chat.messages))
        theirs = program.parses_calls() and (
            not self._chosen or (program.has_parsers and chat_format.native)
        )
        their_thoughts = program.has_parsers or program.was_given("--reasoning-parser")
        ours = not theirs and (
            has_tools or self._chosen or (chat_format.reasons and not their_thoughts)
        )
        # The format is then written by the template, and only read here.
        listed = chat_format.native and not program.has_parsers
        messages: Sequence[Message] = chat.messages
        if (request.response_format or {}).get("type") == "json_schema":
            messages = message_order.instructed(messages, describe_response_format(request))
        if ours and not listed:
            messages = with_tool_prompt(messages, chat_format.format, request)
        sent = replace(request, prompts=(self._fitted(request, messages, chat),))
        if not ours:
            self._check_strict(request)
            if request.allowed_replies and chat_format.reasons:
                raise unsupported("guided_choice", "Use response_format, with an enum.")
            return ProgramRequest(sent, reasons=chat_format.reasons, tree=choices_tree(request))

        text = chat_format.render(request, chat) if chat_format.template else ""
        expected = chat_format.expected(request, text)
        sent = _plain(sent)
        if listed and callable_tools(request):
            sent = replace(sent, tools=request.tools, tool_choice="none")
        after = expected and dataclasses.replace(expected, opened=None)
        # vLLM holds a grammar back until its own parser has seen the reasoning end.
        waits = their_thoughts and not program.has_parsers
        reasons = chat_format.reasons and not waits
        tree = self._grammar_tree(request, after if waits else expected, text, reasons=reasons)
        read = after if their_thoughts else expected
        parsing = TextParsing(read, self._strays, not their_thoughts) if read else None
        return ProgramRequest(sent, False, chat_format.reasons, parsing, tree, self._markup)

    def _fitted(
        self, request: Generation, messages: Sequence[Message], chat: Conversation
    ) -> Conversation:
        """With the roles and the switches that the template takes."""
        template, effort = self._chat_format.template, request.reasoning_effort
        if template is None:
            given = {} if effort is None else {"reasoning_effort": effort}
            return Conversation(tuple(messages), given | chat.template_options)
        options = self._chat_format.template_options(effort, chat.template_options)
        if not message_order.is_usual(messages):
            count = message_order.folds_needed(
                messages, lambda tried: template.render(tried, options)
            )
            messages = message_order.folded(messages, count or int(not template.knows_developer))
        return Conversation(tuple(messages), options)

    def _check_strict(self, request: Generation) -> None:
        """Refuses a strict schema of which the program would ignore a part."""
        if (request.response_format or {}).get("type") not in (None, "json_object", "json_schema"):
            return
        narrowed, expected = (
            self._program.schema_support.narrowed,
            self._chat_format.expected(request, ""),
        )
        if (rules := rules_for(request, expected, "", reasons=False)) is not None:
            for requested in (*rules.tools.values(), rules.content):
                if requested is not None and requested.strict:
                    narrowed(requested)

    def _grammar_tree(
        self, request: Generation, expected: Expected | None, text: str, *, reasons: bool
    ) -> GrammarTree | None:
        rules = rules_for(request, expected, text, reasons=reasons)
        return reply_tree(rules, self._program.schema_support.narrowed) if rules else None


async def _can_render(program: Program, client: Client, chat_format: ChatFormat) -> bool:
    if (template := chat_format.template) is None:
        return False
    # Some vision models' templates read content in a form that only their programs make for them.
    prompt = await asyncio.to_thread(template.probe, [_PROBE], {})
    if prompt is None or _PROBE.content not in prompt:
        return False
    # With Mistral's own tokenizer, vLLM finds no special token in a text.
    written = [text for text in program.added_tokens.special if text in prompt]
    counts = [len(await program.encode_text(client, text, False)) for text in written]
    return not counts or 1 in counts


def _plain(request: Generation) -> Generation:
    """The request without the options that are handled here, and not by the program."""
    return replace(
        request,
        tools=(),
        tool_choice=None,
        parallel_tool_calls=None,
        response_format=None,
        reasoning_effort=None,
    )
