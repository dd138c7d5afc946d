import io
import itertools
import random

import numpy as np
import pytest
from PIL import Image

from loadtest import workloads
from loadtest.errors import LoadTestError
from loadtest.inputs.pictures import read_pictures
from loadtest.inputs.trace import TraceRow
from loadtest.requests import TensorSpec
from loadtest.workloads import Lengths, TextStyle


def lengths(request):
    return len(request.prompt.split()), request.max_tokens


def test_poisson_gaps_are_exponential_at_the_asked_rate():
    times = [due for due, _ in workloads.poisson(itertools.count(), rate=50, count=20_000)]
    gaps = np.diff(times)
    assert len(times) == 20_000 and gaps.min() >= 0
    assert 399 < times[-1] <= 400
    assert np.quantile(gaps, [0.5, 0.95]) == pytest.approx(np.log([2, 20]) / 50, rel=0.03)


def test_lengths_follow_their_distribution():
    rng = random.Random(0)
    assert {Lengths.parse("3-5").draw(rng) for _ in range(100)} == {3, 4, 5}
    skewed = [Lengths.parse("200~100").draw(rng) for _ in range(10_000)]
    assert (np.mean(skewed), np.std(skewed)) == pytest.approx((200, 100), rel=0.04)


def test_a_seed_repeats_the_lengths_but_not_the_words():
    one, other = (
        list(itertools.islice(workloads.synthetic_text(*[Lengths(20, 90)] * 2, TextStyle()), 5))
        for _ in range(2)
    )
    assert list(map(lengths, one)) == list(map(lengths, other))
    assert one[0].prompt != other[0].prompt


def test_a_replay_scales_times_and_lengths_and_fits_the_context():
    trace = [TraceRow(0, 100, 0), TraceRow(8, 6000, 2000)]
    replayed = workloads.replay(trace, TextStyle(max_context=102), 0.25, 0.1)
    assert [(due, lengths(request)) for due, request in replayed] == [(0, (10, 1)), (2, (75, 25))]


def test_synthetic_pictures_differ_and_decode():
    pictures = workloads.synthetic_pictures(64, 48)
    assert len(set(pictures)) == 8
    assert Image.open(io.BytesIO(pictures[0])).size == (64, 48)


def test_a_folder_gives_its_pictures_only(tmp_path):
    (tmp_path / "cats.png").mkdir()
    for name in ("b.JPEG", "cats.png/a.png", "._b.JPEG", "labels.tsv"):
        (tmp_path / name).write_text(name)
    assert read_pictures(tmp_path) == [b"b.JPEG", b"cats.png/a.png"]
    with pytest.raises(LoadTestError, match="No such file"):
        read_pictures(tmp_path / "dogs")


def test_a_free_tensor_shape_must_be_given():
    inputs = [TensorSpec("pixels", "float16", (-1, 3, 8)), TensorSpec("ids", "int64", (-1, -1))]
    with pytest.raises(LoadTestError, match="--shape ids="):
        workloads.random_tensors(inputs, {})
    tensors = next(workloads.random_tensors(inputs, {"ids": (1, 5)})).tensors
    assert [(t.dtype, t.shape) for t in tensors.values()] == [("f2", (1, 3, 8)), ("i8", (1, 5))]


def test_unseen_pictures_differ_in_every_part():
    pictures = workloads.unseen(workloads.synthetic_pictures(64, 64, count=1))
    decoded = [np.asarray(Image.open(io.BytesIO(next(pictures)))) for _ in range(20)]
    assert len({each[-16:, -16:].tobytes() for each in decoded}) == 20
