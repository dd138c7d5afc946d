"""Each of these grammars would crash or stall the process that compiled it."""

import pytest

from serve import grammars
from serve.errors import InvalidArgument
from serve.grammars import sandbox
from tests.serve.grammars.helpers import fits


def chain(length, link):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return grammars.from_json_schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (chain(7000, lambda next: next), "too long a chain"),
        (chain(30, lambda next: {"prefixItems": [{"minItems": 0, **next}] * 2}), "takes over"),
    ],
    ids=["deep", "exponential"],
)
def test_a_hostile_schema_is_refused_and_the_next_is_served(grammar, cause):
    with pytest.raises(InvalidArgument, match=cause):
        grammars.check(grammar)
    assert fits(grammars.from_choices([cause]), cause)


def test_a_process_that_died_while_idle_is_replaced():
    grammars.check(grammars.from_choices(["before"]))
    process = sandbox._idle.get_nowait()
    process.kill()
    process.wait()
    sandbox._idle.put(process)
    assert fits(grammars.from_choices(["after"]), "after")
