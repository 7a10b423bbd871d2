"""FP8 and MXFP4 checkpoints, against plain ones that hold exactly the same values."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.backends.transformers.reference import Reference, crowd, load, rig_for
from tests.inference.rig import words
from tests.support.tiny_transformers import edit_json, relative_error, save_model
from tokenrig.backends.backend import Slice
from tokenrig.core.errors import CannotRun

# What the 16 codes of a four-bit float stand for.
FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
GPT_OSS = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 4}


def as_fp8(name, values, random):
    if not name.endswith("_proj.weight"):
        return values, {name: values}
    rows, columns = values.shape
    scales = 2.0 ** torch.randint(-6, -3, (rows // 32, columns // 32), generator=random)
    spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
    stored = (values / spread).to(torch.float8_e4m3fn)
    return stored.float() * spread, {name: stored, f"{name}_scale_inv": scales}


def as_mxfp4(name, values, random):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return values, {name: values}
    experts, inputs, outputs = values.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=random)
    powers = torch.randint(-6, -3, codes.shape[:3], generator=random)
    plain = (FP4[codes] * 2.0 ** powers[..., None]).flatten(2).transpose(1, 2).contiguous()
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    return plain, {f"{name}_blocks": blocks, f"{name}_scales": (powers + 127).byte()}


KINDS = {
    "fp8": ("qwen3", {"head_dim": 16}, as_fp8, {"weight_block_size": [32, 32]}),
    "mxfp4": ("gpt_oss", GPT_OSS, as_mxfp4, {}),
}


@pytest.mark.parametrize("method", KINDS)
def test_a_quantized_checkpoint_computes_as_its_values_do(tmp_path, method):
    kind, options, quantize, settings = KINDS[method]
    plain = save_model(tmp_path / "plain", kind, dtype="bfloat16", **options)
    packed = shutil.copytree(plain, tmp_path / "packed")
    random, values, stored = torch.Generator().manual_seed(0), {}, {}
    for name, given in safetensors.torch.load((plain / "model.safetensors").read_bytes()).items():
        values[name], parts = quantize(name, given, random)
        stored |= parts
    safetensors.torch.save_file(values, plain / "model.safetensors")
    safetensors.torch.save_file(stored, packed / "model.safetensors")
    # gpt-oss's config.json names no precision.
    quantization = {"quant_method": method, **settings}
    edit_json(packed / "config.json", without=["dtype"], quantization_config=quantization)

    reference = Reference(plain)
    reference.check(*crowd(rig_for(load(packed, weights="f32", cache_tokens=256)), reply=3))

    own = load(packed, cache_tokens=256)
    rows = own.backend.forward([Slice(0, 0, words(9, 1), True)])
    assert relative_error(np.array(rows), reference.generate(words(9, 1), 1)[1]) < 0.1
    assert own.notes[0] == "bfloat16 weights on cpu"
    taken = sum(weight.numel() * 2 for weight in reference.model.parameters())
    assert own.info.weight_bytes == pytest.approx(taken, rel=0.05)


@pytest.mark.parametrize(
    ("quantization", "said"),
    [
        ({"quant_method": "unheard-of"}, "doesn't know the quantization 'unheard-of'"),
        ({"quant_method": "awq", "bits": 4}, "cannot load this quantized model"),
        ({"bits": 4, "group_size": 64}, "cannot load this quantized model"),
    ],
)
def test_a_quantization_that_cannot_be_loaded_is_refused(tmp_path, quantization, said):
    edit_json(save_model(tmp_path) / "config.json", quantization_config=quantization)
    with pytest.raises(CannotRun, match=f"{said}.*unquantized model"):
        load(tmp_path)
