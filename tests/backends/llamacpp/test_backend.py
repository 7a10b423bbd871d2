"""Loading, refusals and the tokenizer of a GGUF file; and the scheduler over a real model."""

import contextlib
import functools
import re
from pathlib import Path

import llama_cpp
import psutil
import pytest

from tests.inference.rig import Rig, words
from tests.support.tiny_gguf import CONTEXT, KINDS, TEMPLATE, TOKENS, write_tiny_gguf
from tokenrig.backends.backend import CacheFull, Slice
from tokenrig.backends.llamacpp import backend as backend_module
from tokenrig.backends.llamacpp.backend import LlamaBackend, LlamaModel, LlamaVocabulary
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.core.requests import Conversation, Generation, Message, RawText, Sampling
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.tokenizer import PromptTokenizer

# Keys and values of 32 numbers, in two layers and 16 bits.
TOKEN_BYTES = 2 * 32 * 2 * 2


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def load(tmp_path, closing):
    def load(kind="plain", *, gpu_layers=None, **options):
        path = write_tiny_gguf(tmp_path / "tiny.gguf", kind, **options)
        settings = ModelSettings(path, gpu_layers=gpu_layers)
        return closing(LlamaModel(path, settings, with_vocabulary=True))

    return load


@pytest.fixture
def start(closing):
    return lambda model, **options: closing(LlamaBackend(model, ModelSettings("m", **options), 1))


@pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="This build has a GPU.")
def test_gpu_layers_are_refused_by_a_build_without_a_gpu(load):
    with pytest.raises(InvalidInput, match="GGML_CUDA"):
        load(gpu_layers=10)
    assert not load(gpu_layers=0).on_gpu


@pytest.mark.parametrize(("features", "repacks"), [(b"AVX2 = 1", True), (b"AMX_INT8 = 1", False)])
def test_a_build_with_amx_is_kept_from_using_it(load, monkeypatch, features, repacks):
    asked, load_file = [], llama_cpp.llama_model_load_from_file

    def noting(path, params):
        asked.append(params.use_extra_bufts)
        return load_file(path, params)

    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: b"CPU : %s | " % features)
    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", noting)
    load()
    assert asked == [repacks]


@pytest.mark.parametrize(("kept", "cause"), [(0, "magic"), (0.8, "not within the file bounds")])
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, kept, cause):
    path = tmp_path / "tiny.gguf"
    write_tiny_gguf(path, "plain")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InvalidInput, match=f"cannot load .*{cause}.*Fetch the file again"):
        LlamaModel(str(path), ModelSettings("m"), with_vocabulary=True)


def test_a_model_that_is_not_causal_is_refused(load, start):
    with pytest.raises(InvalidInput, match="left to right"):
        start(load(settings={"attention.causal": False}))


def test_a_cache_that_llama_cpp_refuses_is_reported_with_the_cause(load, start):
    with pytest.raises(Unavailable, match=r"(?i)quantiz.*check cache_type"):
        start(load(), cache_type="q8_0", flash_attention=False)


def test_sizes_come_from_the_model(load, start):
    backend = start(load(), cache_tokens=2 * CONTEXT)
    assert (backend.context, backend.vocabulary_size) == (CONTEXT, len(TOKENS))


@pytest.mark.parametrize(("kind", "max_seqs"), [("plain", 64), ("recurrent", 40)])
def test_recurrent_states_count_against_memory(load, start, monkeypatch, kind, max_seqs):
    model, state_bytes = load(kind), 2 * 64 * (16 + 3) * 4
    memory = model.weight_bytes + 2 * 40 * state_bytes
    monkeypatch.setattr("tokenrig.backends.sizing.available_memory", lambda: memory)
    assert start(model).max_seqs == max_seqs


def test_weights_that_have_been_read_are_counted_once(load, closing, monkeypatch):
    model, budget = load(), MemoryBudget()
    free = [model.weight_bytes + 2 * 8192 * TOKEN_BYTES]
    monkeypatch.setattr("tokenrig.backends.sizing.available_memory", lambda: free[0])
    budget.claim(model.weight_bytes, on_gpu=False)
    free[0] -= model.weight_bytes
    assert closing(LlamaBackend(model, ModelSettings("m"), 1, budget)).capacity == 8192


@pytest.mark.parametrize(
    ("gpu_layers", "gpu_tokens", "host_tokens", "cache"),
    [
        (None, 8192, 0, 4096),
        (None, 10**6, 0, 16384),
        (1, 2048, 10**6, 3072),
        (1, 10**6, 4096, 3072),
    ],
)
def test_a_cache_is_fitted_to_the_memory_of_its_layers(
    load, monkeypatch, gpu_layers, gpu_tokens, host_tokens, cache
):
    model = load()
    model.on_gpu = True
    host = model.weight_bytes + host_tokens * TOKEN_BYTES
    monkeypatch.setattr(backend_module, "free_device_memory", lambda kind: gpu_tokens * TOKEN_BYTES)
    monkeypatch.setattr("tokenrig.backends.sizing.available_memory", lambda: host)
    sizes, _ = model.fit_cache(ModelSettings("m", gpu_layers=gpu_layers), MemoryBudget())
    assert sizes.cache_tokens == cache


def test_ggml_reports_a_devices_memory():
    backend_module.has_gpu()
    the_cpu = 0
    assert backend_module.free_device_memory(the_cpu) == pytest.approx(
        psutil.virtual_memory().total
    )


@pytest.mark.parametrize("kind", [*KINDS])
@pytest.mark.parametrize("settings", [{"slots": 4}, {"cache_type": "f32", "cache_tokens": 512}])
def test_the_caches_estimate_is_what_llama_cpp_allocates(load, closing, kind, settings):
    lines, model, settings = [], load(kind), ModelSettings("m", **settings)
    noting = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text.decode()))
    llama_cpp.llama_log_set(noting, None)
    try:
        closing(LlamaBackend(model, settings, 1))
    finally:
        backend_module.has_gpu()
    allocated = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", "".join(lines))
    estimate = model.fit_cache(settings, MemoryBudget())[1] / 2**20
    # llama.cpp rounds a window's cache up to 256 tokens.
    assert estimate == pytest.approx(sum(map(float, allocated)), abs=0.03)


def test_text_is_composed_where_the_original_tokenizer_does_so(load):
    model = load()
    for pre, same in (("default", False), ("qwen2", True)):
        model.file.metadata["tokenizer.ggml.pre"] = pre
        encode = functools.partial(LlamaVocabulary(model).encode, add_start=False)
        assert (encode("e\u0301") == encode("\xe9")) == same
        assert encode("</s>\u0338")[0] == TOKENS.index("</s>")


def test_a_batch_that_does_not_fit_changes_nothing(load, start):
    backend = start(load(), cache_tokens=256, batch_tokens=256, slots=2)
    backend.forward([Slice(0, 0, words(200, 0), False)])
    with pytest.raises(CacheFull):
        backend.forward([Slice(0, 200, [5], True), Slice(1, 0, words(100, 1), True)])
    assert len(backend.forward([Slice(0, 200, [5], True), Slice(1, 0, words(55, 1), True)])) == 2


def test_a_recurrent_sequence_refuses_to_be_rewound(load, start):
    backend = start(load("recurrent"))
    backend.forward([Slice(0, 0, words(20, 0), False)])
    with pytest.raises(Unavailable, match="prefix_cache"):
        backend.truncate(0, 10)


@pytest.mark.parametrize("kind", ["plain", "recurrent", "hybrid", "window"])
@pytest.mark.parametrize("flash_attention", [False, True])
def test_one_prompt_that_computes_nan_fails_no_other(load, start, kind, flash_attention):
    backend = start(load(kind, poison=7), slots=4, flash_attention=flash_attention)
    rig = Rig(backend, backend.context, slots=4, batch_tokens=512)
    healthy = {"logit_bias": {7: -100}}
    rig.ask(words(20, 1), 20, **healthy)
    rig.step(2)
    rig.ask([*words(20, 2), 7, *words(50, 3)], **healthy)
    rig.answer(words(100, 4), **healthy)
    rig.answer(words(100, 5), **healthy)
    assert [record.done for record in rig.records] == [True, False, True, True]
    assert rig.records[1].failure.code == "invalid_logits"


def test_the_vocabulary_knows_its_special_tokens_and_template(load):
    vocabulary = LlamaVocabulary(load())
    assert {text: token.id for text, token in vocabulary.added.items() if token.special} == {
        "<unk>": 0,
        "<s>": 1,
        "</s>": 2,
    }
    assert vocabulary.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert (vocabulary.end_ids, vocabulary.chat_template) == ({2}, TEMPLATE)


def test_special_tokens_are_matched_only_when_asked(load):
    vocabulary = LlamaVocabulary(load())
    assert vocabulary.encode("ab</s>", add_start=True) == [1, TOKENS.index("▁ab"), 2]
    plain = vocabulary.encode_plain("ab</s>", first=True)
    assert 2 not in plain
    assert b"".join(map(vocabulary.piece, plain)) == b" ab</s>"


@pytest.mark.parametrize("text", ["满" * 50, "a\0b\n"])
def test_any_text_survives_tokenizing(load, text):
    vocabulary = LlamaVocabulary(load())
    tokens = vocabulary.encode(text, add_start=False)
    assert b"".join(map(vocabulary.piece, tokens)).decode() == " " + text


def test_a_file_without_a_tokenizer_says_what_to_serve_instead(load):
    with pytest.raises(InvalidInput, match="no tokenizer"):
        LlamaVocabulary(load(tokenizer=False))


def ask(rig, question, max_tokens=12, *, system="Answer briefly.", **options):
    chat = Conversation((Message("system", system), Message("user", question)))
    return rig.submit(
        Generation((chat,), Sampling(temperature=0, max_tokens=max_tokens), **options)
    )


@pytest.fixture
def smol_rig(smol, start, closing):
    model = closing(LlamaModel(smol.gguf, ModelSettings("m"), with_vocabulary=False))
    backend = start(model, slots=3, cache_tokens=256, batch_tokens=32)
    vocabulary = HuggingFaceVocabulary(Path(smol.original))
    tokenizer = PromptTokenizer(vocabulary, vocabulary.chat_template, backend.vocabulary_size)
    return Rig(backend, backend.context, slots=3, batch_tokens=32, tokenizer=tokenizer)


def test_a_real_model_answers_each_user_of_a_shared_prompt_their_own_question(smol_rig):
    system = "You are a geography teacher. You know every country and its capital. Answer briefly."
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
    leaver = ask(smol_rig, "Tell me a long story.", 100, system=system, ignore_eos=True)
    records = [ask(smol_rig, f"What is the capital of {c}?", system=system) for c in capitals]
    smol_rig.step(5)
    smol_rig.scheduler.cancel(leaver.id)
    smol_rig.finish()
    assert max(map(len, smol_rig.batches)) == 3
    for record, capital in zip(records, capitals.values(), strict=True):
        assert capital in record.texts[0]
        assert record.cached >= 20


def test_a_real_model_resumes_its_reply_after_a_preemption(smol_rig):
    def count(start, length):
        return "".join(f" {number}," for number in range(start, start + length))

    prompts = [smol_rig.tokenizer.encode(RawText(count(start, 15))) for start in (10, 40, 70)]
    records = [smol_rig.ask(prompt, 32, temperature=0) for prompt in prompts]
    smol_rig.finish()
    assert smol_rig.preempted
    assert [record.texts[0] for record in records] == [count(start, 8) for start in (25, 55, 85)]
