"""Where an engine differs from the rest. Run as a module, it writes the table into the docs."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.conformance.features import FEATURES

PAGE = Path(__file__).parents[2] / "docs/serve/engines.md"
ENGINES = (
    *("native", "llamacpp", "transformers", "openvino"),
    *("llama-server", "vllm", "openai", "azure"),
)


class Refused(NamedTuple):
    """A 400 of ours, whose message holds these words."""

    words: str
    shown = "400"


class PassedOn(NamedTuple):
    """The provider is sent this, and the rest is up to it."""

    words: str
    shown = "passed on"


class Absent(NamedTuple):
    """The answer lacks something: the check raises `Missing` with exactly these words."""

    words: str
    shown = "no"


class Unchecked(NamedTuple):
    """It depends on a model that the suite doesn't have."""

    shown = "by model"


_LOCAL = {"images": Refused("content[0]"), "image_urls": Refused("content[0]")}
_MANAGED = {"images": Unchecked(), "image_urls": Refused("data: URL")}
_REMOTE = {
    "tokenize": Refused("tokenize"),
    "images": PassedOn("data:image/png"),
    "image_urls": PassedOn("/picture.png"),
}
_UNENFORCED = ("required_call", "named_call", "single_calls", "strict_tool", "streamed_call")
_NO_EMBEDDINGS = {
    **dict.fromkeys(("embeddings", "embedded_tokens", "dimensions"), Refused("embed")),
    "wrong_task": Absent("a refusal"),
}
_OPENVINO = {
    **_LOCAL,
    **dict.fromkeys((*_UNENFORCED, "call_alongside"), Refused("tool_choice")),
    **dict.fromkeys(("json_object", "json_schema", "reasoning_first"), Refused("response_format")),
    **_NO_EMBEDDINGS,
    "guided_choice": Refused("guided_choice"),
    "functions": Refused("function_call"),
    "chat_logprobs": Refused("top_logprobs"),
    "text_logprobs": Refused("logprobs"),
    "logit_bias": Refused("logit_bias"),
    "repetition_penalty": Refused("repetition_penalty"),
    "scoring": Refused("echo"),
    "cached_tokens": Absent("prompt_tokens_details"),
    "unenforceable": Absent("the keyword in the refusal"),
}
DIFFERENCES = {
    "native": _LOCAL | _NO_EMBEDDINGS,
    "llamacpp": _LOCAL,
    "transformers": _LOCAL,
    "openvino": _OPENVINO,
    "llama-server": _MANAGED | {"scoring": Refused("echo")},
    "vllm": _MANAGED,
    "openai": _REMOTE,
    "azure": _REMOTE,
}


def with_table(page):
    rows = [["", *(f"`{engine}`" for engine in ENGINES)], ["---"] * (1 + len(ENGINES))]
    for check in FEATURES:
        differences = (DIFFERENCES[engine].get(check.__name__) for engine in ENGINES)
        rows.append([check.__doc__, *("yes" if d is None else d.shown for d in differences)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, count = re.subn(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: table, page)
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
