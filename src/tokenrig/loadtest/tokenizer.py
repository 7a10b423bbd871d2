"""Counts tokens with a model's tokenizer.json, or with one of tiktoken's encodings."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput, ModelNotFound, TokenrigError

_FILE = "tokenizer.json"
_FORMS = (
    f"Give --tokenizer a Hugging Face name, a {_FILE} or its folder, or an encoding such as "
    "o200k_base."
)
_FEWEST_WORDS = 32


class Tokenizer:
    def __init__(self, typed: str) -> None:
        path = _local_file(typed)
        encoding = None if path else _encoding_named(typed)
        # A name or an absolute path that finds this tokenizer again from any working folder.
        self.source = encoding or str((path or _fetch(typed)).absolute())
        self.count = _from_encoding(encoding) if encoding else _from_file(self.source)

    def single_tokens(self, words: Sequence[str]) -> list[str]:
        """The words that are one token anywhere in a text, so that N of them are N tokens."""
        kept = [w for w in words if self.count(w) == 1 and self.count(f"{w} {w}") == 2]
        if len(kept) < _FEWEST_WORDS or self.count(" ".join(kept)) != len(kept):
            raise InvalidInput(
                "This tokenizer doesn't keep English words whole, so prompts of an exact length "
                "can't be made. Give --prompt, or leave --tokenizer out."
            )
        return kept


def _local_file(typed: str) -> Path | None:
    try:
        path = typed_path(typed)
        if path.exists():
            return path / _FILE if path.is_dir() else path
    except OSError:
        pass
    if typed.startswith((".", "/", "~")) or typed.endswith(".json"):
        raise InvalidInput(f"There is no file or folder '{typed}'. {_FORMS}")
    return None


def _encoding_named(typed: str) -> str | None:
    # Hugging Face and tiktoken both have a gpt2, and they are the same.
    if "/" in typed or typed == "gpt2":
        return None
    import tiktoken

    if typed in tiktoken.list_encoding_names():
        return typed
    try:
        return tiktoken.encoding_name_for_model(typed)
    except KeyError:
        return None


def _fetch(name: str) -> Path:
    from tokenrig.models.hub import Repository

    repository = Repository(name)
    if _FILE not in repository.listing:
        raise ModelNotFound(f"{name} has no {_FILE}. {_FORMS}")
    return repository.fetch([_FILE]) / _FILE


def _from_encoding(name: str) -> Callable[[str], int]:
    import tiktoken

    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise TokenrigError(
            f"Cannot download the encoding {name} ({type(error).__name__}). Check the network, or "
            "set TIKTOKEN_CACHE_DIR to a copy of another machine's cache."
        ) from None
    return lambda text: len(encoding.encode_ordinary(text))


def _from_file(path: str) -> Callable[[str], int]:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(path)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidInput(f"Cannot read {path}: {error}. {_FORMS}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
