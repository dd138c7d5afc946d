"""Rotary position embeddings, and the ways in which models stretch them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quant.models.parts import ConfigReader


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians for each position, for each pair of channels.
    amplitude: float = 1.0

    def table(self, positions: int) -> Tensor:
        """float32 [positions, 2, head_dim / 2]: cosines and sines."""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.stack([angles.cos(), angles.sin()], 1) * self.amplitude


def read_rope(reader: ConfigReader, head_dim: int) -> tuple[Rope, int]:
    """The embedding, and how many positions it reaches."""
    max_positions = reader.size("max_position_embeddings", 2048)
    key = "rope_scaling" if reader.get("rope_scaling", None) else "rope_parameters"
    given: dict[str, Any] = reader.get(key, {})
    reader.require("partial_rotary_factor", 1.0)
    reader.require("rope_interleaved", False)
    try:
        given = {name: value for name, value in given.items() if value is not None}
        if given.get("partial_rotary_factor", 1.0) != 1.0:
            reader.refuse(key, "Use a model whose partial_rotary_factor is 1.")
        if any(isinstance(value, dict) for value in given.values()):
            reader.refuse(key, "Use a model with the same rotary embedding in all its layers.")
        theta = float(given.get("rope_theta", reader.number("rope_theta", 10_000)))
        plain = 1 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        trained = given.get("original_max_position_embeddings", max_positions)
        trained = reader.get("original_max_position_embeddings", trained)
        amplitude = 1.0
        match given.get("rope_type", given.get("type", "default")):
            case "default" | "dynamic":  # Dynamic scaling starts beyond the longest context served.
                stretched = torch.zeros_like(plain)
            case "linear":
                stretched = torch.ones_like(plain)
            case "llama3":
                turns = trained * plain / (2 * math.pi)
                low, high = given["low_freq_factor"], given["high_freq_factor"]
                stretched = ((high - turns) / (high - low)).clamp(0, 1)
            case "yarn":
                given.setdefault("factor", max_positions / trained)
                stretched, amplitude = _yarn(given, head_dim, theta, trained)
                # Users add YaRN to a config, and leave max_position_embeddings as it was.
                max_positions = max(max_positions, round(trained * given["factor"]))
            case _:
                reader.refuse(key, "Use a model with linear, dynamic, llama3 or yarn scaling.")
        factor = given["factor"] if stretched.any() else 1
        frequencies = torch.lerp(plain, plain / factor, stretched)
        return Rope(tuple(frequencies.tolist()), amplitude), max_positions
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        reader.refuse(key, f"Correct it ({type(error).__name__}: {error}).")


def _yarn(given: dict[str, Any], head_dim: int, theta: float, trained: int) -> tuple[Tensor, float]:
    """How far each frequency is stretched, from 0 to 1, and the amplitude (Peng et al., 2023)."""

    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

    def temperature(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(given["factor"], 1))

    first, last = (
        pair_that_turns(given.get("beta_fast") or 32),
        pair_that_turns(given.get("beta_slow") or 1),
    )
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    stretched = ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
    amplitude = temperature(1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = temperature(given["mscale"]) / temperature(given["mscale_all_dim"])
    return stretched, given.get("attention_factor", amplitude)
