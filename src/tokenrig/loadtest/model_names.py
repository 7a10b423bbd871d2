"""Tells whether the model that answered is the one under test."""

import functools
import re
from collections import Counter

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.recording.reply_reader import Failed
from tokenrig.loadtest.result import Result
from tokenrig.protocol.chunks import FALLBACK_HEADER

# What servers add to a model's name, or leave out of it, while they mean the same model.
_DECORATION = re.compile(
    r"""
      ^(\w+\.)?(anthropic|amazon|meta|mistral|cohere|openai)\.    # Bedrock's region and maker
    | (-\d{5}-of-\d{5})?\.(gguf|bin|safetensors)$
    | -v\d+:\d+$
    | :(free|nitro|floor|online)$
    | [-_.:@]
      ( latest | preview | instruct | it | gguf | 0
      | (ud-)?i?q\d(_[a-z\d]+)* | (b|mx)?fp?(4|8|16|32) | awq | gptq      # precisions
      )(?![a-z\d])
    """,
    re.VERBOSE,
)
# A date or a revision in a model's name. An alias has none.
_SNAPSHOT = re.compile(
    r"[-_.:@]((?:\d{4}-)?\d\d-\d\d|\d\d-\d{4}|\d{8}|\d{6}|\d{4}|0\d\d)(?![a-z\d])"
)
_NAMES_SHOWN = 3


@functools.lru_cache(256)
def is_same_model(asked: str, named: str) -> bool:
    """Whether two names mean one model, such as an alias and its dated name or its file's path."""
    (model, snapshot), (other, other_snapshot) = _parts(asked), _parts(named)
    return model == other and (snapshot == other_snapshot or not (snapshot and other_snapshot))


def _parts(name: str) -> tuple[str, str]:
    """The model and its snapshot, without punctuation."""
    plain = _DECORATION.sub("", re.split(r"[/\\]", name.lower().rstrip("/"))[-1])
    snapshot = "".join(_SNAPSHOT.findall(plain)).replace("-", "")
    return re.sub(r"[\W_]", "", _SNAPSHOT.sub("", plain)), snapshot


def declared_fallback(exchange: Exchange, named: str | None) -> Failed | None:
    """A failure if the server's headers say that a fallback model wrote the reply."""
    by_litellm = exchange.header("x-litellm-attempted-fallbacks") not in ("", "0")
    if not (by_litellm or exchange.header(FALLBACK_HEADER)):
        return None
    name = exchange.header("x-litellm-model-group") or named or exchange.header(FALLBACK_HEADER)
    return Failed("other_model", f"{name or 'A fallback'} answered in place of the model asked.")


def other_models(result: Result) -> Counter[str]:
    """For each model other than the requested one, how many successful replies named it."""
    return sum((Counter(level.other_models or {}) for level in result.levels), Counter())


def listed(models: Counter[str]) -> str:
    names = [name for name, _ in models.most_common(_NAMES_SHOWN)]
    return ", ".join(names) + " and others" * (len(models) > _NAMES_SHOWN)


def measured_model(result: Result) -> str | None:
    """The model's name for a heading: the requested one, unless the replies named another."""
    asked, others = result.settings.model, other_models(result)
    return f"{listed(others)} (answering for {asked})" if others else asked


def same_models_answered(a: Result, b: Result) -> bool:
    """Whether each model that answered one run also answered the other."""
    of_a, of_b = (list(other_models(run)) or [run.settings.model or ""] for run in (a, b))
    return all(
        any(is_same_model(name, other) for other in others)
        for names, others in ((of_a, of_b), (of_b, of_a))
        for name in names
    )


def mixed_models(result: Result) -> str | None:
    """The run's error, if some replies came from the requested model and some from another.

    If every reply has another name, that proves nothing, because a deployment or an alias may be
    called anything. But once a server has used the requested name, another name means another
    model.
    """
    others, total = other_models(result), sum(level.requests.ok for level in result.levels)
    if not 0 < others.total() < total:
        return None
    return (
        f"{others.total():,} of {total:,} replies came from {listed(others)} and not from "
        f"{result.settings.model}, so the figures mix models. Switch off the server's fallback, "
        "or lower the load."
    )
