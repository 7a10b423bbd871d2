"""An outline as one of XGrammar's structural tags, which vLLM takes."""

import json

from tokenrig.engines.managed.grammar_outline import Either, Free, Json, Maybe, Outline
from tokenrig.protocol.upstream.bodies import Fields

# With no limit, a model that doesn't want to write JSON writes blank lines for ever.
_MOST_SPACES = 20


def structural_tag(outline: Outline) -> str:
    return json.dumps({"type": "structural_tag", "format": _format(outline)})


def _format(part: Outline) -> Fields:
    match part:
        case str():
            return {"type": "const_string", "value": part}
        case Json(demand):
            limit = {"max_whitespace_cnt": _MOST_SPACES}
            return {"type": "json_schema", "json_schema": demand.schema or True} | limit
        case Free(without):
            return {"type": "any_text", "excludes": [without] if without else []}
        case Either(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner):
            return {"type": "star" if part.again else "optional", "content": _format(inner)}
    return {"type": "sequence", "elements": list(map(_format, _flat(part) or [""]))}


def _flat(row: tuple[Outline, ...]) -> list[Outline]:
    """vLLM limits the depth of a tag, which should be left to the schemas."""
    parts = (_flat(part) if isinstance(part, tuple) else [part] for part in row)
    return [part for inner in parts for part in inner if part != ""]
