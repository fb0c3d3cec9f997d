"""The arithmetic behind the published ratios."""

import pytest

from benchmarks import report, short_runs, suites, switches
from benchmarks.measure import Journal


@pytest.mark.parametrize(("cores", "seconds"), [(1, 5 + 2 * 22), (2, 5 + 2 * 22), (8, 5 + 22)])
def test_a_short_run_pays_once_to_compile_and_for_each_turn_of_the_chains(cores, seconds):
    assert short_runs.Seconds(fixed=5, warm_up=10, draws=3).scaled(cores) == seconds


@pytest.mark.parametrize(("piece", "factor"), [(100, 10), (200, 8)])
def test_a_peers_short_run_gains_at_least_what_our_whole_fit_does(piece, factor):
    common = {"model": "m", "call": "cold", "gradients": 1}
    ours = {"sampler": "leapjet", "ess": 1000, "ess_of_a_piece": piece, "seconds": 1, "rhat": 1}
    peer = {"sampler": "nutpie", "ess": 50, "short": [], "seconds": 10, "rhat": 1.2}
    runs = report.scaled_up([common | ours, common | peer])
    assert report.ratio(runs, "m", "cold") == pytest.approx(1000 / (50 * factor / 10))
    assert "about" in report.cell(runs[1:]) and "about" not in report.cell(runs[:1])


def test_a_resumed_journal_repeats_no_run(tmp_path):
    for resume, made, expected in [(False, 1, 1), (True, 2, 1), (False, 3, 3)]:
        journal = Journal(tmp_path / "runs", resume, str)
        assert journal.runs({"seed": 1}, lambda x=made: [{"x": x}]) == [{"seed": 1, "x": expected}]


def test_every_switch_names_models_of_the_suites():
    if not all(suite.cases for suite in suites.suites().values()):
        pytest.skip("../shared is absent")
    known = suites.cases().keys()
    assert {name for switch in switches.SWITCHES.values() for name in switch.models} <= known
