"""A model's chat template, which turns messages into the text of a prompt."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenrig.chat_format.special_token_marks import MARK
from tokenrig.chat_format.tool_declarations import function_of
from tokenrig.chat_format.tool_history import arguments_of
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message, Tool, ToolCall

_REMEDY = "Name a working one with the model's chat_template setting."
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_DEVELOPER_PROBE = (Message("developer", "probe of the developer role"), Message("user", "a"))


class _OwnList(list[Any]):
    """A list that the template wrote itself, and so may change. What it is given, it may not."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        self.generic_visit(node)
        # Jinja would fold a list of constants back into a plain one, were this a filter.
        maker = nodes.EnvironmentAttribute("own_list", lineno=node.lineno)
        return nodes.Call(maker, [node], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    own_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja guards instances only, so `dict.update(message, ...)` would get past it.
        if isinstance(obj, type) and attr != "fromkeys":
            return False
        if isinstance(obj, _OwnList) and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)


class _PublicNamespace(Namespace):
    """Filters call hooks such as `__html__` unchecked, so a template may not plant any."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name '{name}' is unsafe in a namespace")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> _Sandbox:
    return _Sandbox(extensions=[loopcontrols, _GenerationTag], trim_blocks=True, lstrip_blocks=True)


def literals_in(source: str) -> set[str]:
    """The strings and attribute names in a template's code: all that it can look for in a chat."""
    tree = _environment().parse(source)
    strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return strings | {node.attr for node in tree.find_all(nodes.Getattr)}


def compile_template(source: str) -> jinja2.Template:
    environment = _environment()
    environment.filters["tojson"] = _to_json
    environment.globals["namespace"] = _PublicNamespace
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    tree = _OwnLists().visit(environment.parse(source))
    tree.set_environment(environment)
    return environment.from_string(tree)


class CallStyle(NamedTuple):
    """How a template wants a message that holds calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""


_USUAL_STYLE = CallStyle()


def tool_variables(tools: Iterable[Tool]) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": function_of(tool)} for tool in tools]}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables `bos_token`, `eos_token` and their like."""
        if not source.strip():
            raise InvalidInput(f"The chat template is empty. {_REMEDY}")
        try:
            self._template = compile_template(source)
        # Python's own compiler finds a misplaced `break`, and nesting that is too deep.
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, jinja2.TemplateSyntaxError):
                cause = f"line {error.lineno}: {error.message}"
            raise InvalidInput(
                f"The chat template is not valid Jinja ({cause}). {_REMEDY}"
            ) from None
        self.source = source
        self._variables: dict[str, Any] = {"tools": None, "documents": None, **named_tokens}
        self.knows_developer = "'developer'" in source or '"developer"' in source
        self._no_reasoning: str | None = None
        self._wants_parts = False
        self._fill_what_it_requires()
        if self.knows_developer:
            # A template may name the role and still drop such a message.
            rendered = self.probe(_DEVELOPER_PROBE, {}) or ""
            self.knows_developer = _DEVELOPER_PROBE[0].content in rendered

    def render(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        *,
        open_reply: bool = True,
        style: CallStyle = _USUAL_STYLE,
    ) -> str:
        variables = {
            **self._variables,
            "add_generation_prompt": open_reply,
            **options,
            "messages": [self._plain(message, style) for message in messages],
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            cause = str(error).replace(MARK, "")[:500] or type(error).__name__
            raise InvalidInput(
                f"The model's chat template rejected these messages: {cause}", param="messages"
            ) from None

    def probe(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        *,
        open_reply: bool = True,
        style: CallStyle = _USUAL_STYLE,
    ) -> str | None:
        """None if the template refuses."""
        try:
            return self.render(messages, options, open_reply=open_reply, style=style)
        except InvalidInput:
            return None

    def _fill_what_it_requires(self) -> None:
        """Some fail without a list of tools, or on a past reply that has no reasoning."""
        self._learn_content_form()
        question = [Message("user", "a")]
        if self.probe(question, {}) is None and self.probe(question, {"tools": []}) is not None:
            self._variables["tools"] = []
        if self.probe([*question, Message("assistant", "b"), *question], {}) is None:
            reply = Message("assistant", "b", reasoning_content="")
            if self.probe([*question, reply, *question], {}) is not None:
                self._no_reasoning = ""

    def _learn_content_form(self) -> None:
        """Some models that see read a message only as a list of parts, and leave plain text out."""
        asked = Message("user", "probe of the content")
        # No list of tools, and an empty one: the template may insist on either.
        options: tuple[dict[str, Any], ...] = ({}, {"tools": []})
        for wants_parts in (False, True):
            self._wants_parts = wants_parts
            if any(asked.content in (self.probe([asked], given) or "") for given in options):
                return
        self._wants_parts = False

    def _plain(self, message: Message, style: CallStyle) -> dict[str, Any]:
        plain: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "developer" and not self.knows_developer:
            plain["role"] = "system"
        if message.name is not None:
            plain["name"] = message.name
        reasoning = message.reasoning_content
        if reasoning is None and message.role == "assistant":
            reasoning = self._no_reasoning
        if reasoning is not None:
            plain |= dict.fromkeys(_REASONING_KEYS, reasoning)
        if message.tool_call_id is not None:
            plain["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            plain["content"] = message.content or style.no_content
            plain["tool_calls"] = [_plain_call(call, style) for call in message.tool_calls]
        if self._wants_parts and isinstance(plain["content"], str):
            plain["content"] = [{"type": "text", "text": plain["content"]}]
        return plain


def _plain_call(call: ToolCall, style: CallStyle) -> dict[str, Any]:
    text = call.arguments if call.arguments.strip() else "{}"
    arguments = text if style.arguments_as_text else arguments_of(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
