"""What a running model reports about its compiles and kernel caches. Plain picklable values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from quant.options import OnUnwarmed

Phase = Literal["warmup", "serving"]
RecompileReason = Literal[
    "new_shape", "dtype", "stride", "global_state", "first_call", "triton", "other"
]


@dataclass(frozen=True)
class Warmed:
    """One bucket was made ready before traffic: number `done` of `total`."""

    bucket: str
    seconds: float
    done: int
    total: int


@dataclass(frozen=True)
class Recompiled:
    """A compile after warm-up. `guard` and `shape` are unbounded text, for logs only."""

    reason: RecompileReason
    seconds: float
    guard: str
    shape: str


@dataclass(frozen=True)
class Unwarmed:
    """A call had a shape with no graph, and `action` was taken."""

    action: OnUnwarmed
    shape: str


@dataclass(frozen=True)
class GuardsTimed:
    """Guard evaluation, summed over one sampled forward pass."""

    seconds: float


@dataclass(frozen=True)
class Padded:
    """Rows were computed only to fill a bucket."""

    rows: int


@dataclass(frozen=True)
class OnednnMiss:
    """oneDNN created a primitive, by its own log and timing."""

    phase: Phase
    primitive: str
    impl: str
    seconds: float
    shape: str


@dataclass(frozen=True)
class OnednnHits:
    """oneDNN found `count` more primitives in its cache."""

    count: int


@dataclass(frozen=True)
class SlowFallback:
    """oneDNN chose a reference kernel, or a slower one than warm-up saw."""

    primitive: str
    impl: str
    message: str


Event = (
    Warmed | Recompiled | Unwarmed | GuardsTimed | Padded | OnednnMiss | OnednnHits | SlowFallback
)

# Called from any thread; it must not block.
Emit = Callable[[Event], None]


def discard(event: Event) -> None:
    """The `Emit` of callers that do not listen."""
