from dataclasses import replace

import pytest

from quant.errors import ModelError
from serve.engines.generate.kv_cache import KvCacheSpec
from serve.engines.generate.memory import GIB, MIB, Footprint, plan_memory

FULL = KvCacheSpec(16, (0,), 256)
SMALL = Footprint(140 * MIB, 32 * 1024, FULL, max_positions=8192, max_sequences=64)
LARGE = Footprint(7 * GIB, 128 * 1024, FULL, max_positions=131072, max_sequences=64)


def plan(model, limit, on_gpu=False, kv_cache=None, max_context=None):
    return plan_memory(model, limit, on_gpu=on_gpu, kv_cache=kv_cache, max_context=max_context)


def test_the_default_cache_is_modest_on_a_large_machine():
    assert plan(SMALL, 256 * GIB).summary == (
        "weights 140.0 MiB + KV cache 1.0 GiB (32,768 tokens) in 256.0 GiB of usable memory; "
        "context 8,192 tokens"
    )


def test_the_default_cache_is_no_larger_than_all_streams_can_fill():
    assert plan(replace(SMALL, max_sequences=2), 16 * GIB, max_context=64).num_blocks == 8


def test_the_default_context_is_capped_to_the_cache():
    result = plan(LARGE, 12 * GIB)
    assert (result.kv_cache_bytes, result.max_context) == (2.25 * GIB, 18432)
    assert "capped from 131,072" in result.summary
    assert plan(SMALL, 16 * GIB, kv_cache=8 * MIB).max_context == 256


def test_the_default_cache_grows_to_hold_a_context_that_was_asked_for():
    result = plan(LARGE, 12 * GIB, max_context=32768)
    assert (result.kv_cache_bytes, result.max_context) == (4 * GIB, 32768)


def test_a_window_lets_a_long_context_fit_where_it_did_not():
    assert plan(LARGE, 12 * GIB, kv_cache=GIB).max_context == 8192
    sliding = replace(LARGE, kv_spec=replace(FULL, windows=(4096,)))
    assert plan(sliding, 12 * GIB, kv_cache=GIB).max_context == 131072
    assert plan(sliding, 12 * GIB, kv_cache=GIB, max_context=100000).max_context == 100000

    # Of 2,048 blocks, three sliding groups take 81 each for 1,024 + 256 tokens.
    mixed = replace(sliding, kv_bytes_per_token=32 * 1024)
    mixed = replace(mixed, kv_spec=replace(FULL, windows=(0, 1024, 1024, 1024)))
    result = plan(mixed, 12 * GIB, kv_cache=GIB)
    assert result.max_context == (2048 - 3 * 81) * 16
    assert "(8,192 tokens, or more as windows slide)" in result.summary
    with pytest.raises(ModelError, match=r"16 tokens need 2\.0 MiB"):
        plan(mixed, 12 * GIB, kv_cache=MIB)


def test_a_gpu_gives_half_of_what_is_left_and_ignores_small_changes():
    result = plan(LARGE, 80 * GIB, on_gpu=True)
    assert result.kv_cache_bytes == 36 * GIB
    assert plan(LARGE, 80 * GIB - 9 * MIB, on_gpu=True).num_blocks == result.num_blocks
    assert "free GPU memory" in result.summary


@pytest.mark.parametrize(
    ("limit", "settings", "message"),
    [
        (6 * GIB, {}, r"weights of 7.0 GiB.* 6.0 GiB of usable memory; use a smaller"),
        (12 * GIB, {"kv_cache": 8 * GIB}, r"cache of 8.0 GiB.* 12.0 GiB.*under 4.5 GiB"),
        (12 * GIB, {"max_context": 65536}, r"8.0 GiB for 65,536 tokens.*lower --max-context"),
        (12 * GIB, {"kv_cache": GIB, "max_context": 16384}, r"16,384 tokens need 2.0 GiB"),
        (12 * GIB, {"kv_cache": 0}, r"0 B is too small: 16 tokens need 2.0 MiB"),
        (99 * GIB, {"max_context": 200000}, r"200,000, but the model has 131,072"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(limit, settings, message):
    with pytest.raises(ModelError, match=message):
        plan(LARGE, limit, **settings)
