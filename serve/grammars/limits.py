"""How large a constraint may be, and what it may cost."""

from serve.errors import InvalidArgument

# Of a constraint as it is compiled: with all its schemas, and without their descriptions.
MAX_CHARACTERS = 256_000
# What compiling one may take. Real schemas take a few milliseconds.
MAX_COMPILE_SECONDS = 1.0  # Of CPU time.
MAX_COMPILE_BYTES = 512 << 20
# The CPU time of one stream's masks: on average, and in one burst. JSON's take well under 1 ms.
MAX_MASK_SECONDS = 0.02
MAX_MASK_BURST_SECONDS = 0.25
# Objects and arrays inside one another, in a schema's own JSON.
MAX_SCHEMA_DEPTH = 64
# Values of any kind in a schema's own JSON, with those of its annotations.
MAX_SCHEMA_VALUES = 50_000
# Of a schema's bounds and constants, which llguidance holds as doubles.
MAX_NUMBER = 2**53 - 1
MIN_NUMBER = 1e-12  # In size, unless it is 0.
# Of `maxLength`, `minItems` and their like.
MAX_COUNT = 1_000_000
# Of `multipleOf`, whose automaton has a state for each remainder.
MAX_MULTIPLE = 10_000
# Blanks in a row between JSON's tokens. Unbounded, a small model writes them until `max_tokens`.
MAX_WHITESPACE = 20


def check_size(what: str, characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidArgument(
            f"the {what} has {characters} characters, and the limit is {MAX_CHARACTERS}"
        )
