import numpy as np
import pytest

from quant.events import Padded, Recompiled, Unwarmed, Warmed
from serve.engines.cards import ImageInput
from serve.errors import FailedPrecondition, InvalidArgument
from tests.serve.engines.helpers import of_type, warmed


@pytest.fixture(scope="module")
def vit(tiny_vit, cache_dir):
    return warmed(cache_dir, source=str(tiny_vit), backend="native")


def pictures(engine, count):
    size = engine.card[ImageInput].preprocessing
    shape = (count, size.height, size.width, 3)
    return [(each,) for each in np.random.default_rng(0).integers(0, 256, shape, np.uint8)]


def same(row, other):
    return all(np.array_equal(*pair) for pair in zip(row, other, strict=True))


def test_every_batch_size_gives_the_same_bits_with_no_compile_and_no_padding(vit):
    engine, events = vit
    progress = [(each.bucket, each.done, each.total) for each in of_type(events, Warmed)]
    assert progress == [("1", 1, 4), ("2", 2, 4), ("4", 3, 4), ("8", 4, 4)]
    events.clear()
    rows = pictures(engine, 8)
    alone = [engine.run([row])[0] for row in rows]
    assert not same(alone[0], alone[1])
    assert [out.shape for out in alone[0]] == [out.spec.shape for out in engine.card.outputs]
    for size in range(9):
        results = engine.run(rows[:size])
        assert all(same(*pair) for pair in zip(results, alone[:size], strict=True))
    assert not of_type(events, Recompiled, Unwarmed, Padded)


def test_bytes_and_pixel_values_share_a_batch_and_bad_rows_fail_alone(vit):
    engine, _ = vit
    ((picture,),) = pictures(engine, 1)
    pixels = engine.card[ImageInput].preprocessing.normalize(picture)
    rows = [picture, picture[:1], np.full_like(pixels, 3e38), pixels, pixels[:1]]
    results = engine.run([(row,) for row in rows])
    assert same(results[0], results[3])
    for index, cause in [(1, "the picture is [1, "), (2, "not finite"), (4, "float32 [1, ")]:
        assert isinstance(results[index], InvalidArgument)
        assert cause in str(results[index])


def test_warming_less_changes_no_split_and_a_refusal_fails_only_its_bucket(tiny_vit, cache_dir):
    engine, events = warmed(
        cache_dir, source=str(tiny_vit), backend="native", warm=(3,), on_unwarmed="refuse"
    )
    assert [each.bucket for each in of_type(events, Warmed)] == ["1", "2"]
    results = engine.run(pictures(engine, 5))
    assert [type(result) for result in results] == [FailedPrecondition] * 4 + [tuple]
    assert [each.action for each in of_type(events, Unwarmed)] == ["refuse"]
