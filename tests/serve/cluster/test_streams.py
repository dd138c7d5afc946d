import asyncio
from types import SimpleNamespace

import numpy as np

from serve.cluster.routing.streams import MESSAGE_TILE_BYTES, _Channel
from serve.engines.messages import Sampling, TextRequest, Tile


def test_requests_with_pictures_travel_a_few_at_a_time_and_in_order():
    tile = Tile(0, 1, b"", np.empty(MESSAGE_TILE_BYTES // 2, np.uint8))
    messages = []

    async def call(changes):
        messages.append([request.prompt[0] for request in changes.requests])

    async def send():
        link = SimpleNamespace(active=0, call=call, fetch=lambda _: asyncio.Future())
        channel = _Channel(link)
        for number, tiles in enumerate([1, 0, 1, 3, 0, 1]):
            channel.open(TextRequest("", [number], Sampling(1, 0), tiles=(tile,) * tiles))
        await channel._sender

    asyncio.run(send())
    assert messages == [[0, 1, 2], [3], [4, 5]]
