"""How large a constraint may be."""

from serve.errors import InvalidArgument

# Of a constraint as it is compiled: with all its schemas, and without their descriptions.
MAX_CHARACTERS = 256_000
# Of a grammar in GBNF, which Python reads.
MAX_GBNF_CHARACTERS = 64_000
# Objects and arrays inside one another, in a schema's own JSON.
MAX_SCHEMA_DEPTH = 64
# Blanks in a row between JSON's tokens. Unbounded, a small model writes them until `max_tokens`.
MAX_WHITESPACE = 20


def check_size(what: str, characters: int, limit: int = MAX_CHARACTERS) -> None:
    if characters > limit:
        raise InvalidArgument(f"the {what} has {characters} characters, and the limit is {limit}")
