"""The variables that a process sets before it imports Ray."""

import math
import os
import secrets
from collections.abc import Mapping

from serve.cluster import ray_private

_INT32_MAX = 2**31 - 1


def client_environment() -> dict[str, str]:
    """For a process that will join any Ray cluster."""
    defaults = _unless_set({**ray_private.TUNING, "RAY_AUTH_MODE": "token"})
    return defaults | {"RAY_USAGE_STATS_ENABLED": "0"}


def head_environment(head_timeout: float) -> dict[str, str]:
    """Ray ends a process that has lost the head for 60 s. `head_timeout` must run out first."""
    seconds = min(math.ceil(head_timeout) + 30, _INT32_MAX)
    return _unless_set({ray_private.RECONNECT_TIMEOUT: str(seconds)})


def local_environment() -> dict[str, str]:
    """For all processes of a new cluster on loopback, with a new token."""
    return {
        **client_environment(),
        **_unless_set(ray_private.LOCAL_TUNING),
        **ray_private.LOOPBACK_ONLY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """The user's own values win."""
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
