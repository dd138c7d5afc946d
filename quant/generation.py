"""How a model's own files ask for its text to be generated. Imports no torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GenerationDefaults:
    # By their names in a request: temperature, top_k, top_p, min_p, repetition_penalty, max_tokens.
    sampling: dict[str, float] = field(default_factory=dict, hash=False)
    # Settings that would change the text and that cannot be followed, such as "num_beams=4".
    unsupported: tuple[str, ...] = ()
