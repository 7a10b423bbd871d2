"""Writes a Llama of 1.07 billion random weights, so that speed isn't judged on a tiny model alone.

python -m benchmarks.random_model FOLDER
"""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tokenrig.models.locate import locate

TOKENIZER_FROM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Gets 2.1 GB of safetensors.")
    folder = parser.parse_args().folder
    # The layers of Llama 3.2 1B, with the small model's vocabulary.
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(locate(TOKENIZER_FROM).folder, name), folder / name)


if __name__ == "__main__":
    main()
