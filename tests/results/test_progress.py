import io

import numpy as np
import pytest
from rich.console import Console

from leapjet.inference.blocks import Status
from leapjet.results import progress
from tests.fitting import fit, shared_grouped


def show(console):
    status = Status("tuning", 100, np.array([10, 20]), np.array([0, 3]), np.array([0.25, 0.25]))
    with progress.display(True, console) as report:
        report(status)
        report(status._replace(phase="sampling", draws=np.array([100, 100])))


def test_a_log_gets_plain_lines(capsys):
    fit(shared_grouped(), tune=50, progressbar=True)
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines[:3]] == ["compiling", "tuning", "sampling"]
    assert "250/250 draws in 4 chains, 0 divergences, step size" in lines[-1]
    assert not {"\x1b", "?"} & set("".join(lines))


def test_a_terminal_gets_a_table_that_is_redrawn(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    show(Console(file=screen, force_terminal=True, width=100))
    for part in ("Tuning", "Sampling", "100/100", "Divergences", "0.25", "Time left", "\x1b[2K"):
        assert part in screen.getvalue()


def test_a_notebook_gets_one_display_that_is_updated(monkeypatch):
    display = pytest.importorskip("IPython.display")
    shown = []
    monkeypatch.setattr(display.DisplayHandle, "display", lambda _, x: shown.append("new"))
    monkeypatch.setattr(display.DisplayHandle, "update", lambda _, x: shown.append(x))
    show(Console(force_jupyter=True))
    assert shown.count("new") == 1
    assert "100/100" in shown[-1]._repr_mimebundle_(None, None)["text/html"]


def test_no_progress_prints_nothing(capsys):
    fit(shared_grouped())
    assert capsys.readouterr() == ("", "")
