import base64
import io
import json
import urllib.error
import urllib.request

import numpy as np
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from PIL import Image
from tritonclient.utils import np_to_triton_dtype

KEY = "an-inference-key"
ADMIN_KEY = "the-admin-key"
TIMEOUT = 300
CHAT = [{"role": "user", "content": "Hello"}]


def picture(seed=0):
    """A PNG of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks).resize((50, 40), Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def tensor(name, values):
    """An input for tritonclient. A list of strings or bytes makes a BYTES tensor."""
    array = _array(values)
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array)


def rest_tensor(name, values, binary=True):
    array = _array(values)
    made = triton_http.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary)


def _array(values):
    return np.array(values, object if isinstance(values[0], str | bytes) else None)


def text_inputs(prompt, stream=None, exclude=None, **sampling):
    inputs = [tensor("text_input", [prompt]), tensor("sampling_parameters", [json.dumps(sampling)])]
    flags = {"stream": stream, "exclude_input_in_output": exclude}
    return inputs + [tensor(name, [flag]) for name, flag in flags.items() if flag is not None]


def http(url, body=None, headers=None, context=None):
    """The status and the body. A request with a body is a POST."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {})
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT, context=context) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


def post(server, path, body, headers=None):
    """The status and the JSON."""
    status, reply = http(server.http_url + path, body, headers)
    return status, json.loads(reply)
