"""The input `image`. An element is a picture's file, or a URL, since JSON cannot hold a file."""

from functools import partial

from serve.frontend.call import Call
from serve.frontend.image_urls import is_url, read_images
from serve.frontend.oip.tensors import Inputs


async def read_pictures(call: Call, inputs: Inputs) -> list[bytes]:
    if "image" not in inputs:
        return []
    elements, urls = await call.offload(partial(_split, inputs), call.size, only_copies=True)
    files = await read_images(call, {f"image[{n}]": url for n, url in urls.items()})
    return [files[urls[n]] if n in urls else each for n, each in enumerate(elements)]


def _split(inputs: Inputs) -> tuple[list[bytes], dict[int, str]]:
    elements = inputs.strings("image")
    urls = {n: each.decode(errors="replace") for n, each in enumerate(elements) if is_url(each)}
    return elements, urls
