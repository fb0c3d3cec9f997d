"""Ctrl-C, sent as a real signal once the run has reached a given point."""

import signal
import threading
from contextlib import contextmanager

import pytest
import xarray as xr

import leapjet as lj
from leapjet.results import progress, storage
from tests.fitting import fit, shared_grouped

ENDLESS = 2_000_000


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that a shell starts in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_when(monkeypatch, condition):
    @contextmanager
    def display(enabled, note):
        sent = []

        def report(status):
            if condition(status) and not sent:
                sent.append(True)
                signal.raise_signal(signal.SIGINT)

        yield report

    monkeypatch.setattr(progress, "display", display)


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("leapjet")]


def is_sampling(status):
    return status.phase == "sampling" and status.draws.min() > 300


@pytest.mark.parametrize("chain_method", ["parallel", "sequential", "vectorized"])
def test_the_draws_so_far_are_returned(monkeypatch, chain_method):
    expected = fit(shared_grouped(), 100, chain_method=chain_method).posterior.to_dataset()
    interrupt_when(monkeypatch, is_sampling)
    with pytest.warns(UserWarning, match="interrupted.*first [0-9]+ of 2000000 draws"):
        result = fit(shared_grouped(), ENDLESS, chain_method=chain_method)
    assert result.posterior.sizes["draw"] == result.sample_stats.sizes["draw"] < ENDLESS
    xr.testing.assert_equal(result.posterior.dataset.isel(draw=slice(100)), expected)
    assert (result.sample_stats["n_steps"] >= 1).all()
    assert not own_threads()


def test_warm_up_stops_and_says_so(monkeypatch):
    interrupt_when(monkeypatch, lambda status: status.draws.min() > 50)
    with pytest.raises(KeyboardInterrupt, match="during warm-up") as caught:
        fit(shared_grouped(), tune=ENDLESS)
    assert isinstance(caught.value, lj.LeapjetError)
    assert not own_threads()


def test_an_interrupted_store_goes_on_as_if_unbroken(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "PARTING_SECONDS", 0)
    interrupt_when(monkeypatch, is_sampling)
    with pytest.warns(UserWarning, match="interrupted"):
        made = fit(shared_grouped(), ENDLESS, store=tmp_path).posterior.sizes["draw"]
    monkeypatch.undo()
    resumed = fit(shared_grouped(), made + 50, store=tmp_path)
    xr.testing.assert_equal(resumed, fit(shared_grouped(), made + 50))
