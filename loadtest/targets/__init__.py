"""The servers that load can be put on: one module for each protocol."""

import itertools
from collections.abc import Sequence

from loadtest.requests import Send
from loadtest.targets.base import Address, Credentials, Target
from loadtest.targets.open_inference import OpenInferenceTarget
from loadtest.targets.openai import OpenAITarget
from loadtest.targets.warmserve import WarmserveTarget

__all__ = ["Credentials", "Target", "open_target", "round_robin"]

_PROTOCOLS: dict[str, type[Target]] = {
    "grpc": WarmserveTarget,
    "oip": OpenInferenceTarget,
    "http": OpenAITarget,
}


def open_target(url: str, credentials: Credentials | None = None) -> Target:
    """The target for `HOST:PORT`, `oip://…` or `http://…`. Call it inside the event loop."""
    address = Address.parse(url)
    return _PROTOCOLS[address.scheme.removesuffix("s")](address, credentials or Credentials())


def round_robin(senders: Sequence[Send]) -> Send:
    turns = itertools.cycle(senders)
    return lambda request: next(turns)(request)
