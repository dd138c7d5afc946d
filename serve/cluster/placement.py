"""Which node a new replica goes to. Plain arithmetic on Ray's resource names."""

from collections.abc import Sequence
from dataclasses import dataclass

from quant.system import size_text
from serve.settings import ModelSettings

Resources = dict[str, float]  # CPU, GPU and memory, in bytes.

_SHARED_GPU = 0.01
_SLACK = 1e-6


@dataclass
class Node:
    id: str
    total: Resources
    free: Resources  # What our replicas have not reserved.
    siblings: int = 0  # Replicas of the version that is being placed.
    replicas: int = 0

    def fits(self, demand: Resources) -> bool:
        # A node with no CPUs is a head or a frontend's, and is not meant for work.
        return self.total.get("CPU", 0) > 0 and all(
            self.free.get(name, 0) + _SLACK >= amount for name, amount in demand.items()
        )

    def reserve(self, demand: Resources, sibling: bool) -> None:
        for name, amount in demand.items():
            self.free[name] = self.free.get(name, 0) - amount
        self.siblings += sibling
        self.replicas += 1


def demand_of(settings: ModelSettings, nodes: Sequence[Node], embedded: bool) -> Resources:
    """What one replica reserves.

    On an embedded Ray the default is no CPU, and a share of an only GPU. Otherwise a second model,
    or a model's next version, could never be placed on a small machine.
    """
    cpus, gpus = settings.cpus, settings.gpus
    if cpus is None:
        cpus = 0 if embedded else settings.threads or 1
    if gpus is None:
        present = sum(node.total.get("GPU", 0) for node in nodes)
        if settings.device == "cpu" or (settings.device == "auto" and not present):
            gpus = 0
        else:
            gpus = _SHARED_GPU if embedded and present == 1 else 1
    demand = {"CPU": cpus, "GPU": gpus, "memory": settings.memory or 0}
    return {name: float(amount) for name, amount in demand.items() if amount}


def place(demand: Resources, nodes: Sequence[Node]) -> Node | None:
    """Reserve room on the node with the fewest siblings, so that losing a node costs least."""
    node = min(
        (node for node in nodes if node.fits(demand)),
        key=lambda node: (
            node.siblings,
            "GPU" not in demand and "GPU" in node.total,
            node.replicas,
            -node.free.get("CPU", 0),
        ),
        default=None,
    )
    if node is not None:
        node.reserve(demand, sibling=True)
    return node


def explain_no_room(demand: Resources, nodes: Sequence[Node]) -> str:
    workers = [node for node in nodes if node.total.get("CPU", 0) > 0]
    if not workers:
        return "no room: the Ray cluster has no node with CPUs. Add a worker node"
    most = {name: max(max(node.free.get(name, 0), 0) for node in workers) for name in demand}
    return (
        f"no room: a replica needs {describe(demand)}, and the most that any of {len(workers)} "
        f"node(s) has free is {describe(most)}. Add a node, or lower replicas, cpus, gpus or memory"
    )


def describe(resources: Resources) -> str:
    parts = [
        f"{size_text(int(amount))} of memory"
        if name == "memory"
        else f"{round(amount, 4):g} {name}"
        for name, amount in resources.items()
    ]
    return " and ".join(parts) or "a process"
