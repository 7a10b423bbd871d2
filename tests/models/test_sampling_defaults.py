import json

import pytest

from tokenrig.core.requests import Sampling
from tokenrig.models.files import ModelFiles
from tokenrig.models.sampling_defaults import read_recommended_sampling


@pytest.mark.parametrize(
    ("given", "sampling", "skipped"),
    [
        (None, {}, ()),
        ({"max_new_tokens": 20, "max_length": 20, "max_tokens": 20, "eos_token_id": 2}, {}, ()),
        ({"temperature": 0.6, "top_k": 20, "min_p": None}, {"temperature": 0.6, "top_k": 20}, ()),
        ({"top_k": 20.0, "top_p": "0.9"}, {"top_k": 20, "top_p": 0.9}, ()),
        (
            {"do_sample": False, "temperature": 1.0, "top_k": 50, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
            (),
        ),
        ({"temperature": 9, "top_p": 0.5}, {"top_p": 0.5}, ("temperature = 9",)),
        ({"typical_p": 1.0, "num_beams": 4, "suppress_tokens": []}, {}, ("num_beams = 4",)),
    ],
)
def test_sampling_is_taken_from_generation_config_and_lengths_never(
    tmp_path, given, sampling, skipped
):
    if given is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(given))
    assert read_recommended_sampling(ModelFiles(None, str(tmp_path))) == (
        Sampling(**sampling),
        skipped,
    )
