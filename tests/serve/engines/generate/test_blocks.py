import pytest

from serve.engines.generate.blocks import BlockPool, hash_block


def cache(pool, hashes):
    blocks = pool.acquire(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(reversed(blocks))
    return blocks


def lookup(pool, keys):
    return [pool.cached[key] for key in keys if key in pool.cached]


def test_a_hash_covers_the_tokens_their_order_and_all_before_them():
    first = hash_block(b"", [1, 2])
    others = [hash_block(b"", [2, 1]), hash_block(b"", [12]), hash_block(first, [1, 2])]
    assert len({first, *others}) == 4
    assert hash_block(b"", [1, 2]) == first


def test_empty_blocks_go_first_then_the_tail_of_the_least_recently_used_prefix():
    pool = BlockPool(5)
    first, second = cache(pool, [b"a1", b"a2"]), cache(pool, [b"b1", b"b2"])
    pool.acquire(0, first)
    pool.release(first)
    taken = pool.acquire(2)
    assert lookup(pool, [b"a1", b"a2"]) == first
    assert lookup(pool, [b"b1", b"b2"]) == second[:1]
    pool.check([taken])


def test_a_request_that_does_not_fit_takes_nothing():
    pool = BlockPool(3)
    cached = cache(pool, [b"a1", b"a2"])
    assert pool.acquire(2, cached) is None
    assert lookup(pool, [b"a1", b"a2"]) == cached
    pool.check([])


def test_a_shared_block_is_free_only_when_its_last_holder_leaves():
    pool = BlockPool(1)
    cached = cache(pool, [b"a"])
    assert pool.acquire(0, cached) == pool.acquire(0, cached) == []
    pool.release(cached)
    assert pool.acquire(1) is None
    pool.release(cached)
    assert pool.acquire(1) == cached
    assert lookup(pool, [b"a"]) == []


def test_the_self_check_finds_a_leak_and_wrong_sharing():
    pool = BlockPool(4)
    table = pool.acquire(2)
    with pytest.raises(RuntimeError, match="lost"):
        pool.check([])
    pool.acquire(0, table)
    with pytest.raises(RuntimeError, match="unfinished block is shared"):
        pool.check([table, table])
