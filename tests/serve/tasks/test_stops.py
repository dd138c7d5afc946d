from hypothesis import given, settings
from hypothesis import strategies as st

from serve.tasks.stops import StopScanner


def scan(stops, pieces):
    scanner, sent = StopScanner(stops), []
    for piece in pieces:
        sent.append(scanner.add(piece))
        if scanner.stopped:
            break
    return sent, scanner.finish()


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.lists(st.text("abc", max_size=4), max_size=10),
)
def test_all_before_the_first_stop_is_sent_and_none_of_it(stops, pieces):
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
    sent, rest = scan(stops, pieces)
    assert "".join(sent) + rest == text


def test_only_what_may_begin_a_stop_is_held():
    assert scan(["END"], ["the E", "N", "E", "x EN"]) == (["the ", "", "EN", "Ex "], "EN")


def test_a_special_token_matches_only_where_it_is_spelt_out_and_is_never_sent():
    def read(stops, text):
        scanner, sent = StopScanner(stops), ""
        for piece in text.split():
            if not scanner.stopped:
                sent += scanner.add(piece, hidden=piece.startswith("<"))
        return sent + scanner.finish()

    assert read(["<end>"], "a <start> b <end> c") == "ab"
    assert read(["b<end>c"], "a b <end> d b <end> c e") == "abd"
    assert read(["end", "<"], "a <end> b") == "ab"
    assert read(["ab"], "x a <end> b") == "x"
