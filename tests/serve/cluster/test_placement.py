import pytest

from serve.cluster.placement import Node, demand_of, explain_no_room, place
from serve.settings import ModelSettings


def nodes(*resources):
    return [Node(str(index), total, dict(total)) for index, total in enumerate(resources)]


def demand(cluster, embedded=False, **options):
    return demand_of(ModelSettings(name="m", source="m", **options), cluster, embedded)


def test_replicas_spread_over_the_nodes_that_have_cpus():
    cluster = nodes({"memory": 9}, {"CPU": 8}, {"CPU": 1})
    assert [place({"CPU": 1}, cluster).id for _ in range(4)] == ["1", "2", "1", "1"]
    assert place({}, cluster).id == "2"


def test_a_replica_that_needs_no_gpu_leaves_gpu_nodes_for_last():
    assert place({"CPU": 1}, nodes({"CPU": 64, "GPU": 8}, {"CPU": 2})).id == "1"


@pytest.mark.parametrize(
    ("gpus", "embedded", "options", "expected"),
    [
        (0, True, {"threads": 4}, {}),
        (0, False, {"threads": 4, "memory": "1GiB"}, {"CPU": 4, "memory": 1 << 30}),
        (0, True, {"device": "cuda"}, {"GPU": 1}),
        (1, True, {}, {"GPU": 0.01}),
        (4, True, {}, {"GPU": 1}),
        (1, False, {}, {"CPU": 1, "GPU": 1}),
        (1, False, {"gpus": 0.5, "cpus": 0}, {"GPU": 0.5}),
        (1, False, {"device": "cpu"}, {"CPU": 1}),
    ],
)
def test_what_a_replica_reserves(gpus, embedded, options, expected):
    assert demand(nodes({"CPU": 8, "GPU": gpus}), embedded, **options) == expected


def test_a_gpu_is_shared_until_it_is_full_and_then_the_numbers_are_given():
    cluster, third = nodes({"CPU": 8, "GPU": 1}), {"CPU": 1, "GPU": 0.3}
    assert [place(third, cluster) is not None for _ in range(4)] == [True, True, True, False]
    message = explain_no_room(third, cluster)
    assert "needs 1 CPU and 0.3 GPU" in message
    assert "5 CPU and 0.1 GPU" in message
