"""`ChatFormat`: how one model's prompts are rendered, and what its replies may hold."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tokenrig.chat_format import detection, message_order
from tokenrig.chat_format.expected_reply import Expected, callable_tools, expect
from tokenrig.chat_format.template import CallStyle, ChatTemplate, literals_in, tool_variables
from tokenrig.chat_format.template_tools import TemplateToolHistory
from tokenrig.chat_format.tool_declarations import completed
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Syntax
from tokenrig.chat_format.tool_history import has_calls
from tokenrig.chat_format.tool_prompt import (
    describe_response_format,
    describe_tools,
    with_tool_prompt,
    without_orphan_results,
)
from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import Conversation, Generation, Message

_USUAL = "enable_thinking"
# A variable, and its values for on and off. A value that is a word must be one of the template's.
_SWITCHES: tuple[tuple[str, object, object], ...] = (
    (_USUAL, True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
)
_EFFORTS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_LEVELS = ("low", "medium", "high", "max")

_DEFAULT_FORMAT = "hermes"
_ALL = tuple(version for versions in VERSIONS.values() for version in versions)
_THOUGHTS = tuple(dict.fromkeys(thought for version in _ALL for thought in version.thoughts))
_Render = Callable[[Sequence[Message], Mapping[str, Any]], str]


class ReasoningSwitch:
    """Probes for the variables with which a template turns reasoning on, off, up or down."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._on: dict[str, object] = {}
        self._off: dict[str, object] = {}
        for name, on, off in _SWITCHES:
            known = name in template.source and (not isinstance(off, str) or off in template.source)
            if known and not self._on and self._differ({name: on}, {name: off}):
                self._on, self._off = {name: on}, {name: off}
        self._effort = next(
            (
                name
                for name in _EFFORTS
                if name in template.source
                and self._differ(*(self._on | {name: level} for level in _LEVELS))
            ),
            None,
        )

    @property
    def adjustable(self) -> bool:
        return bool(self._on or self._effort)

    def options(self, effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables. Those that the caller has `given` win."""
        wanted = given.get(_USUAL)
        if not isinstance(wanted, bool):
            wanted = None if effort is None else effort != "none"
        options = {} if wanted is None else dict(self._on if wanted else self._off)
        if effort is not None and self._effort and not (self._off and effort == "none"):
            options[self._effort] = effort
            if self._prompt(options) is None:
                taken = [v for v in _LEVELS if self._prompt(options | {self._effort: v})]
                raise unsupported(
                    "reasoning_effort",
                    f"The chat template refuses '{effort}'. It takes {', '.join(taken)}.",
                )
        return options | dict(given)

    def _differ(self, *options: Mapping[str, object]) -> bool:
        return len({self._prompt(one) for one in options} - {None}) > 1

    def _prompt(self, options: Mapping[str, object]) -> str | None:
        return self._template.probe([Message("user", "a")], options)


class _NativeTools(NamedTuple):
    """What the template itself does with tools."""

    format: Format
    declares: bool
    # None if it writes no calls.
    style: CallStyle | None


class ChatFormat:
    """The template is probed for each fact when that is first needed."""

    def __init__(
        self,
        template_source: str | None,
        named_tokens: Mapping[str, str],
        tool_format: str = "auto",
        *,
        tool_source: str | None = None,
        tokens: Collection[str] = (),
    ) -> None:
        """`tool_source` is a second template, for chats with tools. `tokens` are the added ones."""
        self.template = None
        if template_source is not None:
            self.template = ChatTemplate(template_source, named_tokens)
        self.sources = (template_source or "") + (tool_source or "")
        self._named_tokens = named_tokens
        self._tool_source = tool_source
        self._chosen = None if tool_format == "auto" else tool_format
        self._tokens = tokens
        self._opening_folds: dict[tuple[str, bool], int] = {}

    @functools.cached_property
    def format(self) -> Format:
        if self.native:
            assert self._native_tools is not None
            format = self._native_tools.format
        else:
            format = any_version(self._chosen or _DEFAULT_FORMAT)
            if self._sectioned is not None:
                format = detection.framed_as(format, self._sectioned)
        shown = (thought for thought in _THOUGHTS if thought.open in self._shown)
        return replace(format, thoughts=tuple(dict.fromkeys((*shown, *format.thoughts))))

    @property
    def native(self) -> bool:
        """Whether the template handles tools itself, in the format that replies are read by."""
        return self._native_tools is not None and self._chosen in (
            None,
            self._native_tools.format.name,
        )

    @functools.cached_property
    def reasons(self) -> bool:
        """Whether a reply may hold reasoning or sections, and so must always be parsed."""
        return self._has_thoughts(self._shown) or any(
            thought.open in self._tokens and thought.close in self._tokens for thought in _THOUGHTS
        )

    @functools.cached_property
    def literals(self) -> set[str]:
        """The strings that its templates can look for in a chat."""
        sources = {template.source for template in (self.template, self._tool_template) if template}
        return {text for source in sources for text in literals_in(source)}

    def expected(self, request: Generation, prompt: str) -> Expected | None:
        """None if the reply is plain text."""
        if not (request.tools or self._chosen or self.reasons):
            return None
        format = self._tolerant_format if self._may_omit_markers(request) else self.format
        expected = expect(format, request, prompt, unasked=self._chosen is not None)
        return replace(expected, constrained=True)

    def template_options(self, effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, with `reasoning_effort` and `enable_thinking` in the template's own terms."""
        if effort is None and "enable_thinking" not in given:
            return dict(given)
        if self._reasoning_switch is not None and self._reasoning_switch.adjustable:
            return self._reasoning_switch.options(effort, given)
        if effort is None or (effort == "none" and not self._has_thoughts(self._written)):
            return dict(given)
        raise unsupported("reasoning_effort", "The chat template has no such switch.")

    def render(self, request: Generation, conversation: Conversation) -> str:
        options = self.template_options(request.reasoning_effort, conversation.template_options)
        messages: Sequence[Message] = conversation.messages
        offered = bool(callable_tools(request))
        if (wanted := request.json_format()) and wanted.schema.keys() - {"type"}:
            # A grammar gives the answer its shape, but only the prompt can say what fields mean.
            messages = message_order.instructed(messages, describe_response_format(request))
        if not (offered or has_calls(messages)):
            return self._folded(self._plain, messages, options)
        if not self.native:
            told: Sequence[Message] = with_tool_prompt(
                messages, self.format, request, enforced=True
            )
            return self._folded(self._plain, told, options)
        messages, refusal = without_orphan_results(messages, self.format), None
        for words, variables in self._offers(request if offered else Generation(())):
            told = message_order.instructed(messages, words)
            try:
                return self._folded(self._history.render, told, options | variables, tools=True)
            except InvalidInput as error:
                refusal = refusal or error
        assert refusal is not None
        raise refusal

    def _may_omit_markers(self, request: Generation) -> bool:
        """Whether a bare JSON object counts as a call.

        A model that knows a format only from the prompt often writes a call without its tags. Such
        an object is not read as a call where the reply must be JSON, or keep to a grammar that
        knows only the tagged form.
        """
        if not request.tools or self._chosen or self.native or request.response_format:
            return False
        return request.tool_choice in (None, "auto") and not any(t.strict for t in request.tools)

    @functools.cached_property
    def _tolerant_format(self) -> Format:
        return replace(self.format, calls=(*self.format.calls, Syntax((), Envelope(), first=True)))

    def _offers(self, request: Generation) -> Iterator[tuple[str, dict[str, Any]]]:
        """Ways to list the tools, best first: words for the system message, and variables."""
        assert self._native_tools is not None
        tools = request.tools
        if tools and self._native_tools.declares:
            yield "", tool_variables(tools)
            yield "", tool_variables(map(completed, tools))
        single = request.parallel_tool_calls is False
        words = describe_tools(tools, self.format, single=single) if tools else ""
        yield words, {}

    def _folded(
        self,
        render: _Render,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        *,
        tools: bool = False,
    ) -> str:
        if self.template is None or message_order.is_usual(messages):
            return render(messages, options)
        opening = messages[0]
        if opening.role not in message_order.INSTRUCTING or not message_order.is_usual(
            messages[1:] or messages
        ):
            count = message_order.folds_needed(messages, lambda tried: render(tried, options))
            return render(message_order.folded(messages, count), options)
        # Nearly every chat is of this kind, so what it needs is found only once.
        key = (opening.role, tools)
        if key not in self._opening_folds:
            probe = [Message(opening.role, "a"), detection.QUESTION]
            # Mistral Nemo's drops the system message unless the user spoke last.
            probe += detection.LOOP if tools else ()
            offer = detection.OFFER if tools else {}
            self._opening_folds[key] = message_order.folds_needed(
                probe, lambda tried: render(tried, offer)
            )
        return render(message_order.folded(messages, self._opening_folds[key]), options)

    def _plain(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if self.template is None:
            return "\n\n".join(message.content for message in messages)
        return self.template.render(messages, options)

    @functools.cached_property
    def _tool_template(self) -> ChatTemplate | None:
        source = self._tool_source
        return self.template if source is None else ChatTemplate(source, self._named_tokens)

    @functools.cached_property
    def _native_tools(self) -> _NativeTools | None:
        if (template := self._tool_template) is None:
            return None
        prompt = template.probe([detection.QUESTION], detection.OFFER) or ""
        declares = detection.TOOL.name in prompt
        versions = sorted(_ALL, key=lambda version: version.name != self._chosen)
        if written := detection.by_writing(template, versions):
            return _NativeTools(written.format, declares, written.style)
        if declares and not detection.writes_calls(template):
            format = detection.by_markers(prompt + template.source, self._tokens, versions)
            return _NativeTools(format, declares, None) if format else None
        return None

    @functools.cached_property
    def _history(self) -> TemplateToolHistory:
        assert self._tool_template is not None
        assert self._native_tools is not None
        return TemplateToolHistory(self._tool_template, self.format, self._native_tools.style)

    @functools.cached_property
    def _reasoning_switch(self) -> ReasoningSwitch | None:
        return None if self.template is None else ReasoningSwitch(self.template)

    @functools.cached_property
    def _shown(self) -> str:
        """A template may put a marker together from pieces, so its source doesn't show them all."""
        return (self.template.source if self.template else "") + self._written

    @functools.cached_property
    def _written(self) -> str:
        if self.template is None:
            return ""
        turn = [detection.QUESTION, Message("assistant", "b", reasoning_content="c")]
        texts = (self.template.probe(turn[:1], {}), self.template.probe(turn, {}, open_reply=False))
        return "".join(filter(None, texts))

    @functools.cached_property
    def _sectioned(self) -> Format | None:
        """The model's own format, if its replies have markup even when they hold no call."""
        for version in _ALL:
            if any(t.anywhere and t.open in self._shown for t in version.thoughts):
                return version
        return None

    def _has_thoughts(self, text: str) -> bool:
        return self._sectioned is not None or any(
            thought.open in text or thought.close in text
            for thought in _THOUGHTS
            if not thought.anywhere
        )
