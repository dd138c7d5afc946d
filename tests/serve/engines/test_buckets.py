from hypothesis import given, settings
from hypothesis import strategies as st

from serve.engines.buckets import fill, plan_splits, powers_of_two, to_warm


def test_buckets_are_powers_of_two_and_the_largest_batch():
    assert powers_of_two(1) == (1,)
    assert powers_of_two(8) == (1, 2, 4, 8)
    assert powers_of_two(12) == (1, 2, 4, 8, 12)


def test_a_cpu_splits_and_a_gpu_pads():
    assert plan_splits((1, 2, 4, 8), 8, pad=False)[5:] == [(4, 1), (4, 2), (4, 2, 1), (8,)]
    assert plan_splits((1, 2, 4, 8), 11, pad=True)[5::3] == [(8,), (8,), (8, 4)]


def test_a_cpu_avoids_padding_where_the_largest_bucket_would_force_it():
    assert plan_splits((3, 4), 6, pad=False)[6] == (3, 3)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 20), min_size=1), st.booleans())
def test_a_split_holds_every_row_and_has_no_empty_bucket(buckets, pad):
    for rows, split in enumerate(plan_splits(sorted(buckets), 40, pad=pad)):
        assert set(split) <= buckets
        assert rows == 0 or sum(split[:-1]) < rows <= sum(split)


def test_a_warm_size_that_is_no_bucket_stands_for_the_one_that_serves_it():
    buckets = (1, 2, 4, 8)
    assert to_warm("all", buckets) == [1, 2, 4, 8]
    assert to_warm("none", buckets) == []
    assert to_warm((256, 3, 4), buckets) == [4, 8]


def test_a_batch_fills_by_weight_and_a_heavy_row_goes_alone():
    spans = [(span.start, span.stop, weight) for span, weight in fill([3, 4, 20, 9, 1, 1], 10)]
    assert spans == [(0, 2, 7), (2, 3, 20), (3, 5, 10), (5, 6, 1)]
