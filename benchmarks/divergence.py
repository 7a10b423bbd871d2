"""How far the native engine and llama.cpp each are from the model in f32, on the same GGUF files.

python -m benchmarks.divergence MODEL [FILE.gguf ...]

MODEL is in safetensors. Its own conversion to Q8_0 is measured first.
"""

import argparse
import codecs
import inspect
import json.decoder
import pydoc_data.topics
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.native_steps import load
from tokenrig.backends.backend import Backend, Slice
from tokenrig.backends.llamacpp.backend import LlamaBackend, LlamaModel
from tokenrig.config.machine import usable_cores
from tokenrig.config.settings import ModelSettings
from tokenrig.models.prepare import prepare
from tokenrig.tuning.top_token_agreement import PASSAGES

TOKENS_EACH, SLICE = 250, 125


def texts() -> list[str]:
    """Stories, reference prose, code, tables and markup, from Python and from this repository."""
    root, topics = Path(__file__).parent.parent, pydoc_data.topics.topics
    return [
        "\n\n".join(PASSAGES),
        "\n\n".join(reversed(PASSAGES)),
        topics["objects"],
        topics["formatstrings"],
        inspect.getsource(textwrap.dedent) + inspect.getsource(codecs.IncrementalDecoder),
        inspect.getsource(json.decoder.JSONObject),
        (root / "benchmarks/hardware_limits.c").read_text(),
        (root / "tests/store/released/0001.json").read_text(),
    ]


def logprobs(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).double().log_softmax(-1).numpy()


def predictions(backend: Backend, pieces: list[list[int]]) -> Iterator[np.ndarray]:
    for tokens in pieces:
        backend.truncate(0, 0)
        for start in range(0, len(tokens), SLICE):
            part = tokens[start : start + SLICE]
            yield np.array(backend.forward([Slice(0, start, part, True, len(part) - 1)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="*")
    options = parser.parse_args()
    converted, threads = prepare(options.model), usable_cores()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(converted.original)
    pieces = [tokenizer.encode(text)[:TOKENS_EACH] for text in texts()]
    model = transformers.AutoModelForCausalLM.from_pretrained(converted.original, dtype="float32")
    with torch.no_grad():
        truth = logprobs(np.concatenate([model(torch.tensor([p])).logits[0] for p in pieces]))
    del model

    print(f"| {len(truth)} tokens | KL, native | llama.cpp | Ratio | Same top token | llama.cpp |")
    print("|---|--:|--:|--:|--:|--:|")
    for file in [converted.gguf, *options.files]:
        settings = ModelSettings(file, cache_tokens=512)
        theirs = LlamaBackend(LlamaModel(file, settings, with_vocabulary=False), settings, threads)
        divergences, agreements = [], []
        for backend in (load(file, threads)[0], theirs):
            given = logprobs(np.concatenate(list(predictions(backend, pieces))))
            divergences.append((np.exp(truth) * (truth - given)).sum(axis=1).mean())
            agreements.append(f"{(given.argmax(axis=1) == truth.argmax(axis=1)).mean():.1%}")
        own, other = divergences
        cells = [Path(file).name, f"{own:.5f}", f"{other:.5f}", f"{own / other:.2f}", *agreements]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
