"""Reads a model's recommended sampling settings from generation_config.json or a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenrig.core.requests import Sampling
from tokenrig.core.textfile import read_json_object
from tokenrig.models.files import ModelFiles
from tokenrig.models.gguf_file import read_gguf

# Lengths are left out on purpose, because they often just come from the authors' examples, such as
# 20.
_SAMPLING = frozenset(Sampling.__struct_fields__) - {"max_tokens"}
_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# Samplers that no engine here has, each with the value at which it does nothing.
_ABSENT: dict[str, object] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "xtc_probability": 0,
    "mirostat": 0,
    "penalty_last_n": -1,
    "sequence": "",
}


class RecommendedSampling(NamedTuple):
    sampling: Sampling
    # The settings that can't be used, each as "name = value".
    skipped: tuple[str, ...]


def read_recommended_sampling(files: ModelFiles) -> RecommendedSampling:
    if files.original is not None:
        path = Path(files.original, "generation_config.json")
        return _recommended(read_json_object(path) if path.exists() else {})
    assert files.gguf is not None
    given = {}
    for key, value in read_gguf(files.gguf).metadata.items():
        if (name := key.removeprefix(_GGUF_PREFIX)) != key:
            # As a float32, 0.6 reads 0.6000000238.
            short = float(f"{value:.6g}") if isinstance(value, float) else value
            given[_GGUF_NAMES.get(name, name)] = short
    return _recommended(given)


def _recommended(given: Mapping[str, Any]) -> RecommendedSampling:
    values = {name: value for name, value in given.items() if value is not None}
    if values.get("do_sample") is False:
        # transformers is then greedy, whatever else the file says.
        values = {k: v for k, v in values.items() if k not in ("top_k", "top_p", "min_p")}
        values["temperature"] = 0
    sampling, skipped = Sampling(), []
    for name, value in values.items():
        if name in _SAMPLING and (one := _as_sampling(name, value)) is not None:
            sampling = one.over(sampling)
        elif name in _SAMPLING or value != _ABSENT.get(name, value):
            skipped.append(f"{name} = {value!r:.60}")
    return RecommendedSampling(sampling, tuple(skipped))


def _as_sampling(name: str, value: object) -> Sampling | None:
    try:
        return msgspec.convert({name: value}, Sampling, strict=False)
    except msgspec.ValidationError:
        return None
