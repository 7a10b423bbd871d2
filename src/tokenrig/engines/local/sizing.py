"""How large the cache and the context are when the settings leave it open."""

from typing import NamedTuple

from tokenrig.config.settings import MAX_SLOTS, ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.local.scoring import MOST_SCORED
from tokenrig.engines.local.speculation import MOST_GUESSES

MODEST_CACHE = 16384
_SMALLEST_CACHE = 512
# One for a shared prompt, one for the last turn.
_FEWEST_SPARE_LANES = 2


class Sizes(NamedTuple):
    context: int
    cache_tokens: int
    lanes: int


def choose_sizes(
    settings: ModelSettings,
    *,
    model_context: int,
    token_bytes: float,
    lane_bytes: int,
    spare_memory: int,
) -> Sizes:
    """`lane_bytes` is what every lane takes besides its tokens, such as a recurrent state."""
    check_context(settings, model_context)
    lanes = _lanes(settings, lane_bytes, spare_memory)
    spare_memory -= lanes * lane_bytes
    cache = settings.cache_tokens
    if cache is None:
        affordable = int(spare_memory / 2 / max(token_bytes, 1)) // 256 * 256
        cache = max(min(MODEST_CACHE, affordable), _SMALLEST_CACHE, settings.context or 0)
    context = settings.context or min(model_context, cache)
    if context > cache:
        raise InvalidInput(
            f"A context of {context} doesn't fit a cache of {cache} tokens. "
            "Raise --cache-tokens, or lower --context."
        )
    return Sizes(context, cache, lanes)


def step_limits(settings: ModelSettings, lanes: int) -> tuple[int, int]:
    """The most tokens in one of the scheduler's steps, and the most of them that want logits."""
    tokens = max(settings.batch_tokens, lanes + 1)
    return tokens, min(tokens, lanes + max(MOST_GUESSES, MOST_SCORED))


def check_context(settings: ModelSettings, model_context: int) -> None:
    if settings.context is not None and settings.context > model_context:
        raise InvalidInput(
            f"A context of {settings.context} is more than the model's {model_context} tokens. "
            "Lower --context."
        )


def _lanes(settings: ModelSettings, lane_bytes: int, spare_memory: int) -> int:
    """Lanes beyond the slots hold what is kept for later turns."""
    if not settings.prefix_cache:
        return settings.slots
    spare = max(settings.slots, 8)
    if lane_bytes:
        affordable = spare_memory // 2 // lane_bytes - settings.slots
        spare = max(_FEWEST_SPARE_LANES, min(spare, affordable))
    return min(MAX_SLOTS, settings.slots + spare)
