"""How often a candidate's likeliest next token is that of the unquantized model.

Both continue the same token ids by one greedy token, which every engine can do.
"""

import contextlib
import importlib.util
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenrig.config.engine_specs import ENGINES
from tokenrig.core.errors import TokenrigError
from tokenrig.core.version import __version__
from tokenrig.models import cache
from tokenrig.tuning.candidate_server import CandidateServer
from tokenrig.tuning.document import Candidate
from tokenrig.tuning.model_under_test import ModelUnderTest

PASSAGES = (
    "The ferry left the harbour an hour late, and by the time it reached the island the shops had "
    "closed and the last bus was already gone.",
    "To make the soup, fry two onions in butter until they are soft, then add the carrots, cover "
    "them with water and cook for twenty minutes.",
    "When a metal is heated, its atoms move faster and take up more room, which is why bridges are "
    "built with small gaps between their sections.",
    "Dear Ms Okafor, thank you for your letter of last week. I am sorry to hear that the parcel "
    "arrived damaged, and we will send a new one.",
    "def count_words(path):\n    with open(path) as file:\n        text = file.read()\n"
    "    return len(text.split())\n",
    "A train travels 120 miles in 2 hours. To find its average speed, divide the distance by the "
    "time, which gives 60 miles per hour.",
    "Question: Why do leaves change colour in the autumn?\nAnswer: As the days get shorter, trees "
    "stop making chlorophyll, and other pigments become visible.",
    "The council voted on Tuesday to close the old library, despite a petition signed by more than "
    "three thousand people who live in the area.",
    '"I never said that I would come," she whispered. He looked at her for a long time, and then '
    "he put the key back on the table.",
    "If the program fails to start, check that the configuration file exists and that you have "
    "permission to read it, and then try again.",
    "SELECT name, COUNT(*) AS total FROM orders WHERE status = 'paid' GROUP BY name ORDER BY total "
    "DESC LIMIT 10;",
    "Most adults need between seven and nine hours of sleep a night, and those who get less are "
    "more likely to suffer from heart disease and depression.",
    "After the war ended, many families moved from the countryside to the cities in search of "
    "work, and the demand for housing grew very quickly.",
    "When interest rates rise, it becomes more expensive to borrow money, so companies tend to "
    "invest less and people put off buying a new home.",
    "The tenant shall pay the rent on the first day of each month, and shall not make any changes "
    "to the property without the written consent of the landlord.",
    "With five minutes left in the second half, the home team was down by one goal, and the crowd "
    "had begun to make its way to the exits.",
)

T = TypeVar("T")

# The lengths of the prefixes, in tokens. After a shorter one, the next token is too uncertain to
# compare. Longer ones are costly, because an engine that caches whole blocks recomputes each.
_SHORTEST, _LONGEST = 4, 22
_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


class Reference(msgspec.Struct, frozen=True):
    candidate: Candidate
    passages: list[list[int]]
    predictions: list[str]


def stored_reference(model: ModelUnderTest) -> Reference | None:
    return _read_cached(_cache_path(model, "reference"), Reference)


async def make_reference(
    server: CandidateServer, candidate: Candidate, model: ModelUnderTest
) -> Reference:
    passages = [(await server.ask("/tokenize", {"prompt": text}))["tokens"] for text in PASSAGES]
    predictions = await _predict(server, passages)
    return _write_cached(
        _cache_path(model, "reference"), Reference(candidate, passages, predictions)
    )


async def find_agreement(
    server: CandidateServer, candidate: Candidate, model: ModelUnderTest, reference: Reference
) -> float:
    """The result is cached, unless the engine is an external program whose version is unknown."""
    is_ours = ENGINES[candidate.engine].program is None
    key = __version__, _installed(candidate.engine), candidate.numerics, reference.predictions
    path = _cache_path(model, "share", key)
    if is_ours and (known := _read_cached(path, float)) is not None:
        return known
    predictions = await _predict(server, reference.passages)
    share = sum(map(str.__eq__, predictions, reference.predictions)) / len(predictions)
    return _write_cached(path, share) if is_ours else share


async def _predict(server: CandidateServer, passages: list[list[int]]) -> list[str]:
    predictions = []
    # By length, so that each request finds its prefixes cached by the one before.
    for length in range(_SHORTEST, _LONGEST + 1):
        if prefixes := [tokens[:length] for tokens in passages if len(tokens) >= length]:
            body = {"prompt": prefixes, "max_tokens": 1, "temperature": 0, **_NEUTRAL}
            choices = (await server.ask("/v1/completions", body))["choices"]
            choices.sort(key=lambda choice: choice["index"])
            # Engines differ in whether a reply's first space is kept.
            predictions += [choice["text"].lstrip(" ") for choice in choices]
    return predictions


def _installed(engine: str) -> list[int]:
    """The times at which its packages were installed."""
    specs = map(importlib.util.find_spec, ENGINES[engine].needs)
    return [Path(spec.origin).stat().st_mtime_ns for spec in specs if spec and spec.origin]


def _cache_path(model: ModelUnderTest, label: str, key: object = None) -> Path:
    assert model.files is not None
    sample = PASSAGES, _SHORTEST, _LONGEST
    return cache.entry("agreement", label, (sample, model.files.stamps, key), ".json")


def _read_cached(path: Path, shape: type[T]) -> T | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=shape)
    return None


def _write_cached(path: Path, value: T) -> T:
    # The cache may be read-only.
    with contextlib.suppress(TokenrigError), cache.making(path) as scratch:
        scratch.write_bytes(msgspec.json.encode(value))
    return value
