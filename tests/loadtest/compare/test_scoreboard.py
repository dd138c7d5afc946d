import json
import os

import pytest
from typer.testing import CliRunner

from loadtest.cli import app
from loadtest.compare import scoreboard
from loadtest.compare.isolation import in_new_process, isolated
from loadtest.compare.scoreboard import Scoreboard, fastest
from loadtest.compare.stress import _steady_rate


def test_contenders_take_turns_and_ratios_pair_their_rounds(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(scoreboard, "_SETTLE_SECONDS", 0)
    order = []

    def contender(name, values):
        values = iter(values)
        return lambda: order.append(name) or next(values)

    board = Scoreboard(rounds=2)
    for unit in ("ms", "tokens/s"):
        board.race(
            "[work]",
            unit,
            {"peer": contender("p", [999, 10, 40]), "we": contender("w", [999, 5, 10])},
        )
    board.report(tmp_path / "out.json")

    assert "".join(order[:6]) == "wppwwp"
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert [figure["ratios"] for figure in figures] == [[], [2, 4], [], [0.5, 0.25]]
    assert "3.00× (2.00–4.00)" in capsys.readouterr().out


def test_ratios_are_over_the_best_peer_of_each_round():
    board = Scoreboard(rounds=2)
    board.record("work", "s", {"a": [4, 9], "b": [8, 6], "we": [2, 2]}, peers=2)
    best, *_, we = board.figures
    assert (best.values, best.ratios, we.ratios) == ([4, 6], [], [2, 3])


def test_a_peer_runs_with_its_best_settings():
    variants = {"small": lambda: 1.0, "large": lambda: 2.0}
    assert [*fastest(variants, rate=True), *fastest(variants, rate=False)] == ["large", "small"]


def test_contenders_live_in_processes_of_their_own():
    assert in_new_process(os.getppid) == os.getpid()
    with isolated(list, [3, 1]) as remote:
        remote.sort()
        assert remote.pop() == 3


def test_a_steady_rate_does_not_depend_on_where_the_window_cuts_the_batches():
    batches = [second + row / 1000 for second in range(1, 5) for row in range(8)]
    assert _steady_rate(batches) == _steady_rate(batches[5:]) == pytest.approx(8)


def test_a_model_that_is_no_classifier_is_refused(tiny_llama):
    result = CliRunner().invoke(app, ["compare", "vision", str(tiny_llama)])
    assert "is no image classifier" in str(result.exception)
