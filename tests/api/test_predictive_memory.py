"""Batches that keep to a budget, the refusal of a result that cannot fit, and the progress bar."""

import io
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pymc as pm
import pytest
from rich.console import Console

import leapjet as lj
from leapjet.model import batches
from leapjet.results.tally import tally


def wide(entries):
    with pm.Model() as model:
        pm.Deterministic("total", pm.Normal("field", shape=entries).sum())
    return model


def peak_growth(function):
    """By how many bytes the process grows at most while `function` runs, and its result."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = function()
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0], result


def growth_beyond_the_result(name):
    model = wide(50_000)
    lj.sample_prior_predictive(1, model, [name])
    growth, result = peak_growth(lambda: lj.sample_prior_predictive(1000, model, [name]))
    return growth - result.prior[name].nbytes


def test_peak_memory_is_the_result_and_the_budget(monkeypatch):
    """All draws of the field take 400 MB, three times the budget, whether returned or not."""
    # By default glibc keeps freed batches for each thread, as many as their timing has it.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**20))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growths = list(fresh.map(growth_beyond_the_result, ["field", "total"]))
    assert max(growths) < batches.BUDGET_BYTES


def test_a_result_that_cannot_fit_is_refused_with_its_size_and_the_way_out():
    message = r"(?s)needs 80,000\.1 GB.*'field', of shape \(10000000, 1000000\).*fewer draws"
    with pytest.raises(MemoryError, match=message) as caught:
        lj.sample_prior_predictive(10**7, wide(10**6))
    assert isinstance(caught.value, lj.LeapjetError)


def test_progress_is_shown_only_if_asked_and_names_stay_text(capsys):
    with pm.Model():
        pm.Normal("[bold]y[red]", observed=np.zeros(2))
        lj.sample_posterior_predictive([{}] * 3, progressbar=False)
        assert capsys.readouterr().out == ""
        lj.sample_posterior_predictive([{}] * 3)
    assert "Sampling: [[bold]y[red]]: 3/3 draws" in capsys.readouterr().out


def test_a_terminal_gets_a_bar_from_the_start():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})
    with tally("[/x]", 10, console) as advance:
        assert "0/10 draws" in screen.getvalue()
        advance(10)
    assert "[/x]" in screen.getvalue()
    assert "10/10 draws" in screen.getvalue()
