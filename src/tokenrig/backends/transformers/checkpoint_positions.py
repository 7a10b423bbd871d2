"""What a model's configuration says about positions: more than a short trial can find out."""

from typing import Any

# For a model that has no limit, such as a recurrent one.
_ENDLESS = 2**24


def model_context(config: Any) -> int:
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        length = getattr(config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return _ENDLESS


def steady_context(config: Any, row_tokens: int) -> int:
    """The longest context in which a token's encoding depends on its own position alone.

    Beyond it, one long request would change the others in its batch. Dynamic rope does so only
    past the model's context.
    """
    limits = [model_context(config)]
    rope = getattr(config, "rope_parameters", None) or {}
    for given in (rope, *rope.values()):
        # It switches frequencies by the batch's highest position.
        if isinstance(given, dict) and given.get("rope_type") == "longrope":
            limits.append(given["original_max_position_embeddings"])
    # Llama 4 scales queries by their index in the row, from this one on.
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1 if row_tokens < config.floor_scale else 0)
    return min(limits)
