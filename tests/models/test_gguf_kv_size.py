"""Shapes that have no tiny model. Those that have are compared with llama.cpp in its own tests."""

import pytest

from tokenrig.models.gguf_file import GgufFile
from tokenrig.models.gguf_kv_size import CacheShape, cache_shape

COMMON = {"block_count": 6, "embedding_length": 64, "attention.head_count": 4}
WINDOW = {"attention.sliding_window": 128}


@pytest.mark.parametrize(
    ("architecture", "keys", "expected"),
    [
        ("llama", {"attention.head_count_kv": 2}, (6 * 2 * 32, 0, 0, 0)),
        ("llama", {"nextn_predict_layers": 1}, (5 * 4 * 32, 0, 0, 0)),
        ("gpt-oss", WINDOW, (3 * 4 * 32, 3 * 4 * 32, 128, 0)),
        ("phi3", WINDOW, (6 * 4 * 32, 0, 128, 0)),
        (
            "gemma4",
            WINDOW
            | {"attention.sliding_window_pattern": [True, True, False] * 2}
            | {"attention.head_count_kv": [2, 2, 1] * 2, "attention.shared_kv_layers": 2}
            | {"attention.key_length": 64, "attention.value_length": 64}
            | {"attention.key_length_swa": 32, "attention.value_length_swa": 32},
            (128, 3 * 2 * 64, 128, 0),
        ),
        (
            "deepseek2",
            {"attention.head_count_kv": 1, "attention.key_length_mla": 192}
            | {"attention.key_length": 576, "attention.value_length": 512},
            (6 * 576, 0, 0, 0),
        ),
    ],
)
def test_each_layer_counts_as_it_is(architecture, keys, expected):
    metadata = {f"{architecture}.{key}": value for key, value in (COMMON | keys).items()}
    tensors = dict.fromkeys(f"blk.{layer}.attn_output.weight" for layer in range(6))
    file = GgufFile("m", ["m"], metadata | {"general.architecture": architecture}, tensors)
    assert cache_shape(file) == CacheShape(*expected)
