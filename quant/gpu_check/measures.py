"""The measurements. Each yields the lines of its table."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.backends.check import check
from quant.backends.reference import ReferenceBackend
from quant.backends.triton import matmul
from quant.backends.triton.backend import TritonBackend
from quant.backends.triton.timing import replay_seconds
from quant.gpu_check import models
from quant.gpu_check.baseline import MODES, Bfloat16Backend
from quant.ops import Backend
from quant.options import Scheme

# The most mean KL divergence, in nats, from `reference` in the same scheme.
KL_BOUND = 2e-3

_PRODUCTS = {  # rows, depth, columns
    "ViT-B qkv, batch 32": (6304, 768, 2304),
    "ViT-B out, batch 32": (6304, 768, 768),
    "ViT-B up, batch 32": (6304, 768, 3072),
    "ViT-B down, batch 32": (6304, 3072, 768),
    "7B qkv, 512 tokens": (512, 4096, 12288),
    "7B down, 512 tokens": (512, 11008, 4096),
    "7B out, 2,048 tokens": (2048, 4096, 4096),
}
_PROMPT, _STEPS, _ROUNDS = 256, 64, 7


class Line(NamedTuple):
    what: str
    figures: str
    met: bool


def accuracy(cache_dir: Path) -> Iterator[Line]:
    """Worst-case values for each operator, then whole networks through their CUDA graphs."""
    ours, reference = TritonBackend(cache_dir), ReferenceBackend(device=torch.device("cuda"))
    small = models.llama_shape(layers=4, width=1024, hidden=2816, kv_heads=2)
    random = torch.Generator().manual_seed(0)
    pixels = torch.randn(32, 3, 224, 224, generator=random).cuda()
    tokens = torch.randint(small.vocab_size, (160,), generator=random).tolist()

    def classify(backend: Backend, scheme: Scheme) -> Tensor:
        graphs = models.vit_b(backend, scheme, cache_dir)
        graphs(-pixels)
        return graphs(pixels)[0]

    def decode(backend: Backend, scheme: Scheme) -> Tensor:
        model = models.Decoder(small, backend, scheme, cache_dir)
        chunks = [(0, 64), (64, 128), *((at, at + 1) for at in range(128, len(tokens)))]
        return torch.cat([model.logits(tokens[start:end], start) for start, end in chunks])

    for scheme in get_args(Scheme):
        check(ours, scheme)
        for name, run in {"ViT-B": classify, "decoder of 4 layers": decode}.items():
            actual, expected = (run(each, scheme).log_softmax(1) for each in (ours, reference))
            kl = float(F.kl_div(actual, expected, reduction="batchmean", log_target=True))
            yield Line(f"{name}, {scheme}", f"KL {kl:.1e}, bound {KL_BOUND:.0e}", kl <= KL_BOUND)


def products(cache_dir: Path) -> Iterator[Line]:
    """From the same int8 operands to bfloat16, with both scales and a bias."""
    backend, ratios = TritonBackend(cache_dir), []
    for name, (rows, depth, columns) in _PRODUCTS.items():
        x, codes = (torch.randn(n, depth, device="cuda").mul(30).char() for n in (rows, columns))
        x_scale, scale, bias = (torch.rand(n, device="cuda") for n in (rows, columns, columns))
        out = x.new_empty(rows, columns, dtype=torch.bfloat16)
        weight = matmul.Weight(codes, None, scale, bias, "none", False)
        fused = partial(matmul.multiply, x, x_scale, weight, None, out)
        pair = partial(_unfused, x, codes, x_scale, scale, bias)
        with backend.building_kernels(tune=True):
            fused()
        torch.testing.assert_close(out, pair(), rtol=2**-7, atol=0.01)
        floats = partial(F.linear, x.bfloat16(), codes.bfloat16(), bias.bfloat16())
        ours, theirs, plain = (replay_seconds(run, 20, 15) for run in (fused, pair, floats))
        ratios.append(theirs / ours)
        figures = (
            f"{ours * 1e6:.1f} µs ({2 * rows * depth * columns / ours / 1e12:,.0f} TOP/s); "
            f"unfused {theirs * 1e6:.1f} µs; bfloat16 {plain * 1e6:.1f} µs; "
        )
        yield _against(1.2, name, figures, ratios[-1])
    yield _against(1.2, "geometric mean", "", statistics.geometric_mean(ratios))


def _unfused(x: Tensor, codes: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return _rescale(torch._int_mm(x, codes.T), x_scale, scale, bias)


@torch.compile(dynamic=False)
def _rescale(sums: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (sums * x_scale[:, None] * scale + bias).bfloat16()


def vit(cache_dir: Path) -> Iterator[Line]:
    """From pixels on the GPU to logits on the GPU."""
    graphs = {"w8a8": models.vit_b(TritonBackend(cache_dir), "w8a8", cache_dir)}
    for mode in MODES:
        graphs[mode] = models.vit_b(Bfloat16Backend(cache_dir, mode), "none", cache_dir, whole=True)
    for batch, goal in [(32, 1.2), (1, 1.0)]:
        pixels = torch.randn(batch, 3, 224, 224, device="cuda")
        seconds = _race({name: partial(run, pixels) for name, run in graphs.items()}, calls=50)
        figures = f"{seconds['w8a8'] * 1e3:.3f} ms; {_baselines(seconds)}; "
        ratio = min(seconds[mode] for mode in MODES) / seconds["w8a8"]
        yield _against(goal, f"ViT-B, batch {batch}", figures, ratio)


def decoding(cache_dir: Path) -> Iterator[Line]:
    """Greedy steps of one stream, each from a token on the host to the next one on the host."""
    config = models.llama_shape(layers=32, width=4096, hidden=11008, kv_heads=32)
    goals: dict[Scheme, float] = {"w8a8": 1.5, "w4a8": 2.0}
    decoders: dict[str, models.Decoder] = {
        scheme: models.Decoder(config, TritonBackend(cache_dir), scheme, cache_dir)
        for scheme in goals
    }
    for mode in MODES:
        decoders[mode] = models.Decoder(config, Bfloat16Backend(cache_dir, mode), "none", cache_dir)

    def generate(model: models.Decoder) -> None:
        token = 1
        for position in range(_PROMPT, _PROMPT + _STEPS):
            token = int(model.logits([token], position).argmax())

    streams = _race({name: partial(generate, model) for name, model in decoders.items()}, calls=1)
    seconds = {name: total / _STEPS for name, total in streams.items()}
    for scheme, goal in goals.items():
        step = seconds[scheme]
        figures = (
            f"{step * 1e3:.3f} ms a token ({decoders[scheme].step_bytes / step / 1e12:.2f} TB/s "
            f"of weights); {_baselines(seconds)}; "
        )
        yield _against(goal, f"7B, {scheme}", figures, min(seconds[mode] for mode in MODES) / step)


def _race(runs: Mapping[str, Callable[[], object]], calls: int) -> dict[str, float]:
    """Seconds for a call of each: medians over rounds in which they take turns, after a first
    round that warms them."""
    rounds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + _ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            torch.cuda.synchronize()
            rounds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in rounds.items()}


def _baselines(seconds: Mapping[str, float]) -> str:
    return "bfloat16 " + ", ".join(f"{seconds[mode] * 1e3:.3f} ms ({mode})" for mode in MODES)


def _against(goal: float, what: str, figures: str, ratio: float) -> Line:
    return Line(what, f"{figures}{ratio:.2f}×, goal {goal}×", ratio >= goal)
