"""The Jinja environment that transformers gives chat templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer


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
