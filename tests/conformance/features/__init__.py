"""What an engine can be asked for. Each function is a row of the table, with its title."""

from tests.conformance.features import (
    apis,
    calls,
    embeddings,
    generation,
    media,
    reasoning,
    structure,
)
from tests.conformance.features.row import ROWS

FEATURES = [
    check
    for group in (generation, embeddings, calls, structure, reasoning, apis, media)
    for check in ROWS[group.__name__]
]
