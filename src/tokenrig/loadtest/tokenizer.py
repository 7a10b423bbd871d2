"""Counts tokens with a model's tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from tokenrig.core.errors import InvalidInput, ModelNotFound

_FILE = "tokenizer.json"
_FORMS = f"Give --tokenizer a Hugging Face name, or a {_FILE} or the folder that holds one."
_FEWEST_WORDS = 32


class Tokenizer:
    def __init__(self, source: str) -> None:
        path = _locate(source)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise InvalidInput(f"Cannot read {path}: {error}. {_FORMS}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def single_tokens(self, words: Sequence[str]) -> list[str]:
        """The words that are one token anywhere in a text, so that N of them are N tokens."""
        kept = [w for w in words if self.count(w) == 1 and self.count(f"{w} {w}") == 2]
        if len(kept) < _FEWEST_WORDS or self.count(" ".join(kept)) != len(kept):
            raise InvalidInput(
                "This tokenizer doesn't keep English words whole, so prompts of an exact length "
                "can't be made. Give --prompt, or leave --tokenizer out."
            )
        return kept


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path / _FILE
    if path.exists():
        return path
    if source.startswith((".", "/", "~")) or source.endswith(".json"):
        raise InvalidInput(f"There is no file or folder '{source}'. {_FORMS}")

    from tokenrig.models.hub import Repository

    repository = Repository(source)
    if _FILE not in repository.listing:
        raise ModelNotFound(f"{source} has no {_FILE}. {_FORMS}")
    return repository.fetch([_FILE]) / _FILE
