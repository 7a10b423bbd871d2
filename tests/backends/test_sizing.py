import pytest

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.sizing import Window, choose_sizes, describe_shortage
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, Unavailable

GIB = 2**30


def sizes(
    *,
    model_context=131072,
    token_bytes=2**17,
    seq_bytes=0,
    spare_memory=64 * GIB,
    window=None,
    on_gpu=False,
    **settings,
):
    return choose_sizes(
        ModelSettings("m", **settings),
        model_context=model_context,
        token_bytes=token_bytes,
        seq_bytes=seq_bytes,
        spare_memory=spare_memory,
        window=window,
        on_gpu=on_gpu,
    )


@pytest.mark.parametrize(
    ("given", "context", "cache"),
    [
        ({}, 16384, 16384),
        ({"model_context": 2048}, 2048, 16384),
        ({"token_bytes": 0}, 16384, 16384),
        ({"spare_memory": GIB}, 4096, 4096),
        ({"spare_memory": GIB // 4}, 2048, 2048),
        ({"spare_memory": GIB // 8, "model_context": 1000}, 1000, 1000),
        ({"spare_memory": -GIB, "context": 512}, 512, 512),
        # The window's layers hold 1,024 tokens, however large the cache.
        ({"spare_memory": 2 * GIB, "window": Window(8, 2**19)}, 4096, 4096),
        ({"context": 1000}, 1000, 16384),
        ({"context": 50000}, 50000, 50000),
        ({"cache_tokens": 100}, 100, 100),
        ({"cache_tokens": 200000, "spare_memory": GIB}, 131072, 200000),
    ],
    ids=str,
)
def test_what_is_left_open_is_modest_and_what_is_set_is_kept(given, context, cache):
    assert sizes(**given)[:2] == (context, cache)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"context": 2049, "model_context": 2048}, "Lower --context"),
        ({"context": 1025, "cache_tokens": 1024}, "Raise --cache-tokens"),
    ],
)
def test_a_context_that_cannot_be_had_is_refused(given, remedy):
    with pytest.raises(InvalidInput, match=remedy):
        sizes(**given)


@pytest.mark.parametrize(("slots", "max_seqs"), [(1, 9), (32, 64), (200, 256), (256, 256)])
def test_spare_sequences_exist_only_for_the_prefix_cache(slots, max_seqs):
    assert sizes(slots=slots).max_seqs == max_seqs
    assert sizes(slots=slots, prefix_cache=False).max_seqs == slots


@pytest.mark.parametrize(
    ("spare_gib", "max_seqs", "cache"), [(64, 64, 16384), (10, 40, 16384), (5, 34, 3072)]
)
def test_recurrent_states_cost_spare_sequences_first_and_then_cache(spare_gib, max_seqs, cache):
    assert sizes(seq_bytes=GIB // 8, spare_memory=spare_gib * GIB)[1:] == (cache, max_seqs)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, r"leave 100 MiB of memory, .* 2048 tokens needs 256 MiB\. .* memory_limit"),
        ({"on_gpu": True}, r"100 MiB of the GPU's memory, .*\. Free some of it, use smaller"),
        ({"token_bytes": 0, "seq_bytes": 2**22}, "lower --slots"),
    ],
)
def test_too_little_memory_for_a_useful_context_is_an_error(given, message):
    with pytest.raises(Unavailable, match=message):
        sizes(spare_memory=100 * 2**20, **given)


@pytest.mark.parametrize(
    ("context", "model_context", "settings", "said"),
    [
        (4096, 8192, {}, "the context is 4096 tokens instead of 8192, because memory is short"),
        (4096, 131072, {}, "instead of 16384"),
        (16384, 131072, {}, None),
        (2048, 2048, {}, None),
        (4096, 8192, {"context": 4096}, None),
        (4096, 8192, {"cache_tokens": 4096}, None),
    ],
)
def test_only_a_context_that_memory_shrank_is_reported(context, model_context, settings, said):
    info = EngineInfo("native", context=context, model_context=model_context)
    shortage = describe_shortage(ModelSettings("m", **settings), info)
    assert shortage is None if said is None else said in shortage
