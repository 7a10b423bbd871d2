"""Tiny random models give `generate`'s tokens and logits, whichever way they are run."""

import numpy as np
import pytest
import torch

from tests.backends.transformers.reference import Reference, crowd, load, rig_for
from tests.inference.rig import words
from tests.support.tiny_transformers import relative_error, save_model
from tokenrig.backends.backend import CacheFull, Slice
from tokenrig.backends.transformers import attention, device
from tokenrig.backends.transformers.network import Network
from tokenrig.core.errors import CannotRun

# Longer than the trial at load, and shorter than the prompts.
WINDOW = 18
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {
    "pad_token_id": 0,
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}
LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0], **EXPERTS}
BATCHED = {
    "absolute positions": ("gpt2", {}),
    "sliding window": ("mistral", {"sliding_window": WINDOW}),
    "softcap": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5, **ALTERNATING}),
    "sinks and experts": ("gpt_oss", {"head_dim": 16, **ALTERNATING, **EXPERTS}),
    "chunks": ("llama4_text", {"attention_chunk_size": WINDOW, **LLAMA4}),
    "latent attention": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
    ),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
}
ALONE = {
    "alibi": ("bloom", {}),
    "alibi beside positions": ("falcon", {"alibi": True}),
    "recurrent": ("mamba", {}),
    "state under another name": ("rwkv", {}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "own attention": ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(("kind", "options"), BATCHED.values(), ids=BATCHED)
def test_a_mixed_batch_equals_generate(tmp_path, kind, options):
    generator = load(save_model(tmp_path, kind, **options), cache_tokens=256)
    rig = rig_for(generator)
    records = crowd(rig)
    Reference(tmp_path).check(*records)
    assert generator.info.slots == 32
    assert any(len(b) > 2 and {len(s.tokens) > 1 for s in b} == {True, False} for b in rig.batches)
    assert records[2].cached == 20
    Reference(tmp_path).check_scoring(rig, words(60, 7))


@pytest.mark.parametrize(("kind", "options"), ALONE.values(), ids=ALONE)
def test_what_cannot_be_batched_runs_alone_says_so_and_equals_generate(tmp_path, kind, options):
    generator = load(save_model(tmp_path, kind, **options), cache_tokens=256)
    rig = rig_for(generator)
    Reference(tmp_path).check(*crowd(rig, reply=4))
    Reference(tmp_path).check_scoring(rig, words(60, 7))
    assert generator.info.slots == 1
    assert generator.notes[1].startswith("runs one request at a time: ")


def test_a_model_that_runs_alone_goes_on_from_its_last_turn_and_its_checkpoint(tmp_path):
    kind, options = ALONE["hybrid"]
    rig = rig_for(load(save_model(tmp_path, kind, **options)))
    first = rig.answer(words(40, 1), temperature=0)
    next_turn = rig.answer(first.tokens + words(20, 2), temperature=0)
    edited = rig.answer(next_turn.tokens[:60] + words(5, 3), temperature=0)
    assert (next_turn.cached, edited.cached) == (43, 56)
    Reference(tmp_path).check(next_turn, edited)


def test_the_trial_catches_a_layer_that_mixes_tokens_outside_attention(llama, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    usual = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: usual(self, x + x.roll(1, 1)))
    for weights in ("f32", "bf16"):
        assert load(llama, weights=weights).notes[1:] == (
            "runs one request at a time: a trial batch changed its logits",
            "each prompt is computed whole, with no prefix cache",
        )


def test_a_model_whose_steps_differ_from_generate_is_refused(tmp_path, monkeypatch):
    save_model(tmp_path, "rwkv")
    usual = Network.next_logits
    monkeypatch.setattr(Network, "next_logits", lambda *given: (usual(*given)[0], {}))
    with pytest.raises(CannotRun, match="other logits than in transformers' generate"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "steady"),
    [("phi3", LONGROPE, 32), ("llama4_text", {"floor_scale": 33, **LLAMA4}, 32)],
    ids=["longrope", "llama4"],
)
def test_a_context_that_would_change_neighbours_is_not_batched(tmp_path, kind, options, steady):
    save_model(tmp_path, kind, **options)
    reference, small = Reference(tmp_path), {"slots": 4, "batch_tokens": 24}
    short = load(tmp_path, **small)
    assert (short.info.context, short.info.slots) == (steady, 4)
    assert "larger --context" in short.notes[1]
    rig = rig_for(short)
    records = [rig.ask(words(length, length), 99, temperature=0) for length in (28, 25)]
    rig.finish()
    reference.check(*records)

    long = load(tmp_path, context=64, **small)
    assert long.info.slots == 1
    rig = rig_for(long)
    reference.check(*(rig.answer(words(length, 1), 6, temperature=0) for length in (30, 50)))


def test_preempted_requests_equal_generate(llama):
    rig = rig_for(load(llama, cache_tokens=96))
    records = [rig.ask(words(6 + seed, seed), 40, temperature=0) for seed in range(3)]
    rig.finish()
    assert rig.preempted
    Reference(llama).check(*records)


def test_long_prompts_and_unequal_sequences_attend_in_several_groups(tmp_path):
    save_model(tmp_path, max_position_embeddings=1024)
    rig = rig_for(load(tmp_path), batch_tokens=512)
    records = [rig.ask(words(length, length), 4, temperature=0) for length in (600, 3, 9, 290)]
    rig.finish()
    Reference(tmp_path).check(*records)
    decodes = [
        Slice(seq_id, start, [0], True) for seq_id, start in enumerate((600, 3, 9, 290, 300))
    ]
    groups = attention.group(attention.in_row_order(decodes), most_cells=2048)
    assert [group.seq_ids for group in groups] == [[1, 2], [3, 4], [0]]


def test_a_batch_that_does_not_fit_changes_nothing_and_shared_cells_count_once(llama):
    backend = load(llama, cache_tokens=32).backend
    backend.forward([Slice(0, 0, words(20, 1), False)])
    backend.copy(0, 1, 20)
    backend.truncate(0, 0)
    with pytest.raises(CacheFull):
        backend.forward([Slice(1, 20, words(6, 2), True), Slice(2, 0, words(7, 3), True)])
    row, _ = backend.forward([Slice(1, 20, words(6, 2), True), Slice(2, 0, words(6, 3), True)])
    _, expected = Reference(llama).generate(words(20, 1) + words(6, 2), 1)
    np.testing.assert_allclose(row, expected[0], atol=1e-3)


def test_nan_in_one_sequence_reaches_no_other(llama):
    backend = load(llama).backend
    backend.forward([Slice(0, 0, words(9, 1), False), Slice(1, 0, words(3, 2), False)])
    with torch.inference_mode():
        backend.pool.layers[0][:3] = torch.nan
    spoilt, sound = backend.forward([Slice(0, 9, [5], True), Slice(1, 3, [5], True)])
    assert np.isnan(spoilt).all()
    assert np.isfinite(sound).all()


@pytest.mark.parametrize("widened", [True, False])
@pytest.mark.parametrize(("weights", "tolerance"), [("bf16", 0.1), ("f16", 0.015)])
def test_16_bit_weights_are_batched_and_stay_near_float32(
    tmp_path, monkeypatch, weights, tolerance, widened
):
    monkeypatch.setattr(device, "lacks_arithmetic", lambda _: widened)
    # Several blocks to a matrix, and the last one short.
    monkeypatch.setattr(device, "_SMALL_BLOCK", 1)
    generator = load(save_model(tmp_path, attention_bias=True), weights=weights)
    prompts = [words(3 + seq_id, seq_id) for seq_id in range(7)]
    rows = generator.backend.forward([Slice(n, 0, p, True) for n, p in enumerate(prompts)])
    reference = Reference(tmp_path)
    expected = np.concatenate([reference.generate(prompt, 1)[1] for prompt in prompts])
    assert 1e-4 < relative_error(np.array(rows), expected) < tolerance


def test_right_and_wrong_drafts_change_no_logit(llama):
    logits = []
    for speculation in (False, True):
        rig = rig_for(load(llama), batch_tokens=64, speculation=speculation)
        habit = {"logit_bias": {10: 100, 11: 98}}
        records = [rig.ask([12 + n, *[10] * 20], 30, seed=n, **habit) for n in range(3)]
        rig.finish()
        logits.append([record.logits for record in records])
    assert 0 < rig.scheduler.activity.accepted < rig.scheduler.activity.drafted
    np.testing.assert_allclose(*logits, atol=1e-3)
