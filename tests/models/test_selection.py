import pytest

from tokenrig.core.errors import InvalidInput, ModelNotFound
from tokenrig.models.selection import choose_gguf

SPLIT = ["Q5_K_M/m-Q5_K_M-00001-of-00002.gguf", "Q5_K_M/m-Q5_K_M-00002-of-00002.gguf"]
KINDS = ["Q4_K_M", "Q6_K", "Q6_K_L", "Q8_0", "F16", "BF16", "IQ4_XS", "UD-Q4_K_XL"]
BESIDE = ["README.md", "mmproj-F16.gguf", "m-imatrix.gguf", "._m-Q8_0.gguf"]
BESIDE += [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "EAGLE3")]
BESIDE += ["m-mtp-Q8_0.gguf", "MTP/m-Q4_K_M.gguf", "m-Q8_0-MTP.gguf", "m-LoRA-F16.gguf"]
LISTING = [*(f"m-{kind}.gguf" for kind in KINDS), *SPLIT, *BESIDE]


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        *((kind, [f"m-{kind}.gguf"]) for kind in KINDS),
        (None, ["m-Q4_K_M.gguf"]),
        ("q8_0", ["m-Q8_0.gguf"]),
        ("m-F16.gguf", ["m-F16.gguf"]),
        ("m-Q8_0-MTP.gguf", ["m-Q8_0-MTP.gguf"]),
        ("Q5_K_M", SPLIT),
        (SPLIT[0], SPLIT),
        ("m-Q5_K_M-00002-of-00002.gguf", SPLIT),
    ],
)
def test_a_selector_means_one_model(selector, chosen):
    assert choose_gguf("o/m", LISTING, selector) == chosen


@pytest.mark.parametrize(
    "listing",
    [
        ["only.gguf", *BESIDE],
        ["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "eagle3-gpt-oss-20b-BF16.gguf"],
        ["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "m-MTP-lora-F16.gguf"],
        ["flora-Q8_0.gguf", "flora-Q2_K.gguf", "flora-lora-Q4_K_M.gguf"],
        ["m.Q8_0.gguf", "m.Q2_K.gguf", "m.fp16.gguf"],
        ["m-Q4_K_M-imatrix.gguf", "m-IQ2_M-imatrix.gguf", "imatrix.gguf"],
    ],
)
def test_without_a_selector_the_usual_one_is_taken(listing):
    assert choose_gguf("o/m", listing, None) == listing[:1]


@pytest.mark.parametrize(
    ("listing", "selector"),
    [
        (["big-Q4_K_M.gguf", "small-Q8_0.gguf"], None),
        (["big-Q8_0.gguf", "small-Q8_0.gguf"], "Q8_0"),
        (["m-Q2_K.gguf", "m-Q3_K_S.gguf"], None),
    ],
)
def test_an_open_choice_is_left_to_the_user(listing, selector):
    with pytest.raises(InvalidInput, match=f"o/m:FILE: {listing[0]}, {listing[1]}"):
        choose_gguf("o/m", listing, selector)


@pytest.mark.parametrize("selector", ["Q4_K", "Q4_0", "other.gguf", "../m-F16.gguf", ".*"])
def test_an_unknown_selector_lists_what_there_is(selector):
    with pytest.raises(ModelNotFound, match=r"It has: .*m-Q8_0\.gguf"):
        choose_gguf("o/m", LISTING, selector)


@pytest.mark.parametrize(
    ("listing", "selector", "message"),
    [
        (SPLIT[1:], None, f"lacks {SPLIT[0]}"),
        (["config.json", "pytorch_model.bin"], None, "pickled.*safetensors or GGUF"),
        (["config.json", "model.safetensors"], "Q8_0", "--weights"),
        (["dflash-m-Q8_0.gguf", "mmproj.gguf"], None, "only what goes with one: dflash-m"),
        (["adapter_config.json", "adapter_model.safetensors"], None, "holds an adapter"),
        (["README.md"], None, "holds no model: it needs"),
    ],
)
def test_what_cannot_be_loaded_says_what_can(listing, selector, message):
    with pytest.raises(InvalidInput, match=message):
        choose_gguf("o/m", listing, selector)
