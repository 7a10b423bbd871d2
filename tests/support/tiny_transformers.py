"""Tiny random models and tokenizers, saved the way transformers saves real ones."""

import contextlib
import json

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from tokenrig.backends.backend import Slice
from tokenrig.backends.llamacpp.backend import LlamaBackend, LlamaModel
from tokenrig.config.settings import ModelSettings

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

VOCABULARY_SIZE = 384
TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=48).tolist()
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_CORPUS = ["the user and the assistant said hello to the other system, then 12 or 345 more"]
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def byte_level_tokenizer(pattern=None):
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokenizer.pre_tokenizer = (
        pre.Sequence([pre.Split(Regex(pattern), "isolated"), to_bytes]) if pattern else to_bytes
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer(prefix="first"):
    """`prefix` says which runs of text get a leading space: "first", "always" or "legacy"."""
    words = [f"▁{word}" for word in _CORPUS[0].split()]
    merges = list(dict.fromkeys((w[:end], w[end]) for w in words for end in range(1, len(w))))
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*SPECIAL, *fallback, *sorted(set("".join(words))), *map("".join, merges)]
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if prefix == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=prefix, split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save_tokenizer(folder, tokenizer=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


def save_model(folder, model_type="llama", *, dtype="float32", shard_size="1GB", **options):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return save_network(folder, model, dtype, shard_size)


def save_network(folder, model, dtype="float32", shard_size="1GB"):
    """Weights are far larger than transformers' initial ones, so that each affects the logits."""
    random = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        middle = 1 if "norm" in name else 0
        spread = 0.3 if values.ndim == 1 else 1.2 / values.shape[1] ** 0.5
        values.data.normal_(middle, spread, generator=random)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder)


def edit_json(path, *, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def reference_tokenizer(folder):
    """transformers' reading of tokenizer.json as it stands."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def transformers_logits(folder, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@contextlib.contextmanager
def loaded(gguf, *, with_vocabulary):
    model = LlamaModel(str(gguf), ModelSettings("tiny"), with_vocabulary=with_vocabulary)
    with contextlib.closing(model):
        yield model


def llamacpp_logits(gguf, tokens=TOKENS):
    settings = ModelSettings(
        "tiny", slots=1, cache_tokens=256, batch_tokens=64, cache_type="f32", flash_attention=False
    )
    with (
        loaded(gguf, with_vocabulary=False) as model,
        contextlib.closing(LlamaBackend(model, settings, 1)) as backend,
    ):
        steps = (Slice(0, place, [token], True) for place, token in enumerate(tokens))
        return np.array([backend.forward([step])[0].copy() for step in steps])


def relative_error(logits, reference):
    """Of the worst position, against the spread of its logits."""
    return (np.sqrt(np.square(logits - reference).mean(axis=1)) / reference.std(axis=1)).max()


def split_gguf(source, target):
    """Writes `source` again as numbered parts named after `target`, and lists them."""
    reader = gguf.GGUFReader(source)
    target.parent.mkdir()
    architecture = reader.fields.pop("general.architecture").contents()
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(target.parent.iterdir())
