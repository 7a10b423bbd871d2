"""Tiny GGUF files with random weights: one for each kind of cache in llama.cpp, and a BERT."""

import gguf
import numpy as np

CONTEXT = 2048
WINDOW = 16
# Three special tokens, every byte, and a few SentencePiece words.
WORDS = ["▁", "a", "b", "▁a", "ab", "▁ab"]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"

_WIDTH, _HEADS, _HEAD, _HIDDEN = 32, 2, 16, 64

# Shapes are numpy's: outputs first.
_MLP = {
    "ffn_gate.weight": (_HIDDEN, _WIDTH),
    "ffn_up.weight": (_HIDDEN, _WIDTH),
    "ffn_down.weight": (_WIDTH, _HIDDEN),
}
_ATTENTION = {f"attn_{part}.weight": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "output")}
_HEAD_NORMS = {"attn_q_norm.weight": (_HEAD,), "attn_k_norm.weight": (_HEAD,)}
_MAMBA = {
    "ssm_in.weight": (4 * _WIDTH, _WIDTH),
    "ssm_conv1d.weight": (2 * _WIDTH, 4),
    "ssm_conv1d.bias": (2 * _WIDTH,),
    "ssm_x.weight": (4 + 2 * _HEAD, 2 * _WIDTH),
    "ssm_dt.weight": (2 * _WIDTH, 4),
    "ssm_dt.bias": (2 * _WIDTH,),
    "ssm_a": (2 * _WIDTH, _HEAD),
    "ssm_d": (2 * _WIDTH,),
    "ssm_out.weight": (_WIDTH, 2 * _WIDTH),
}
_DELTA_NET = {
    "attn_qkv.weight": (3 * _WIDTH, _WIDTH),
    "attn_gate.weight": (_WIDTH, _WIDTH),
    "ssm_conv1d.weight": (3 * _WIDTH, 4),
    "ssm_dt.bias": (_HEADS,),
    "ssm_a": (_HEADS,),
    "ssm_alpha.weight": (_HEADS, _WIDTH),
    "ssm_beta.weight": (_HEADS, _WIDTH),
    "ssm_norm.weight": (_HEAD,),
    "ssm_out.weight": (_WIDTH, _WIDTH),
}
_SHORT_CONVOLUTION = {
    "shortconv.conv.weight": (_WIDTH, 3),
    "shortconv.in_proj.weight": (3 * _WIDTH, _WIDTH),
    "shortconv.out_proj.weight": (_WIDTH, _WIDTH),
}


def _norms(*names):
    return {f"{name}_norm.weight": (_WIDTH,) for name in ("attn", *names)}


_LLAMA = _norms("ffn") | _ATTENTION | _MLP
_GEMMA = _LLAMA | _HEAD_NORMS | _norms("post_attention", "post_ffw")
_QWEN = _norms("post_attention") | _MLP
_LFM = [_norms("ffn") | _SHORT_CONVOLUTION | _MLP, _LLAMA | _HEAD_NORMS]
_LFM_SETTINGS = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, _HEADS]}
_STATE = {"ssm.conv_kernel": 4, "ssm.state_size": _HEAD}

# Each kind's architecture, layers and settings.
KINDS = {
    "plain": ("llama", [_LLAMA] * 2, {}),
    "recurrent": (
        "mamba",
        [_norms() | _MAMBA] * 2,
        _STATE | {"ssm.inner_size": 2 * _WIDTH, "ssm.time_step_rank": 4, "attention.head_count": 0},
    ),
    "hybrid": (
        "qwen35",
        [
            _QWEN | _DELTA_NET,
            _QWEN | _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (2 * _WIDTH, _WIDTH)},
        ],
        _STATE
        | {"ssm.inner_size": _WIDTH, "ssm.time_step_rank": _HEADS, "ssm.group_count": _HEADS}
        | {"full_attention_interval": 2, "rope.dimension_sections": [4, 2, 2, 0]},
    ),
    "window": (
        "gemma3",
        [_GEMMA] * 2,
        {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2},
    ),
    "hybrid_window": ("lfm2", _LFM, _LFM_SETTINGS | {"attention.sliding_window": WINDOW}),
}


_BERT_LAYER = _ATTENTION | {name: _MLP[name] for name in ("ffn_up.weight", "ffn_down.weight")}
_BERT_LAYER |= {
    f"{name}_output_norm.{part}": (_WIDTH,)
    for name in ("attn", "layer")
    for part in ("weight", "bias")
}
_BERT = ("bert", [_BERT_LAYER] * 2, {"attention.layer_norm_epsilon": 1e-12})
BERT_CONTEXT = 128
# llama.cpp marks the start of a word, where WordPiece marks the rest.
_CHARACTERS = [chr(code) for code in range(33, 127)]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"▁{c}" for c in _CHARACTERS), *_CHARACTERS]


def write_tiny_encoder(path, *, pooling=gguf.PoolingType.MEAN, poison=None):
    """An embedding model with vectors of 32, and a token for each character of ASCII."""
    settings = {"attention.causal": False, "context_length": BERT_CONTEXT}
    settings |= {"vocab_size": len(BERT_TOKENS)}
    settings |= {} if pooling is None else {"pooling_type": int(pooling)}
    return write_tiny_gguf(path, "bert", settings=settings, poison=poison)


def write_tiny_gguf(
    path, kind, *, settings=None, tokenizer=True, poison=None, file_type=None, sampling=None
):
    """The embedding of the token `poison` is NaN."""
    architecture, layers, own_settings = _BERT if kind == "bert" else KINDS[kind]
    writer = gguf.GGUFWriter(path, architecture)
    if file_type is not None:
        writer.add_file_type(file_type)
    common = {
        "context_length": CONTEXT,
        "vocab_size": len(TOKENS),
        "embedding_length": _WIDTH,
        "feed_forward_length": _HIDDEN,
        "block_count": len(layers),
        "attention.head_count": _HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    add = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in (common | own_settings | (settings or {})).items():
        add[type(value)](f"{architecture}.{key}", value)
    for key, value in (sampling or {}).items():
        add[type(value)](f"general.sampling.{key}", value)
    if kind == "bert":
        _add_word_pieces(writer)
    elif tokenizer:
        _add_tokenizer(writer)
    else:
        writer.add_tokenizer_model("none")

    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {f"{name}.weight": (len(TOKENS), _WIDTH) for name in ("token_embd", "output")}
    shapes[f"{last_norm}.weight"] = (_WIDTH,)
    if kind == "bert":
        rows = {"token_embd": len(BERT_TOKENS), "position_embd": BERT_CONTEXT, "token_types": 2}
        shapes = {f"{name}.weight": (count, _WIDTH) for name, count in rows.items()}
        shapes |= {f"token_embd_norm.{part}": (_WIDTH,) for part in ("weight", "bias")}
    for number, layer in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    chance = np.random.default_rng(0)
    tensors = {name: _random(name, shape, chance) for name, shape in shapes.items()}
    if poison is not None:
        tensors["token_embd.weight"][poison] = np.nan
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer):
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([float(len(token)) for token in TOKENS])
    writer.add_token_types(
        [kind.UNKNOWN] + [kind.CONTROL] * 2 + [kind.BYTE] * 256 + [kind.NORMAL] * len(WORDS)
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


def _add_word_pieces(writer):
    kind = gguf.TokenType
    writer.add_tokenizer_model("bert")
    writer.add_token_list(BERT_TOKENS)
    writer.add_token_types([kind.CONTROL] * 4 + [kind.NORMAL] * (len(BERT_TOKENS) - 4))
    writer.add_token_type_count(2)
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(0)


def _random(name, shape, chance):
    if name.endswith("norm.bias") or name.startswith("token_types"):
        return chance.normal(0, 0.02, shape).astype(np.float32)
    if name.endswith("ssm_a"):
        # A state that decays slowly, so that the distant past still shows in the logits.
        return -chance.uniform(0.005, 0.05, shape).astype(np.float32)
    if "norm" in name:
        return chance.uniform(0.8, 1.2, shape).astype(np.float32)
    values = chance.normal(0, shape[-1] ** -0.5, shape)
    is_matrix = len(shape) == 2 and shape[-1] >= _WIDTH
    return values.astype(np.float16 if is_matrix else np.float32)
