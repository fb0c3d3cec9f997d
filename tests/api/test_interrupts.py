"""Ctrl-C, sent as a real signal once the run has reached a given point."""

import signal
import threading
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytensor.tensor as pt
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
    assert type(caught.value) is KeyboardInterrupt
    assert not own_threads()


def test_an_interrupted_store_goes_on_as_if_unbroken(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "PARTING_SECONDS", 0)
    interrupt_when(monkeypatch, is_sampling)
    with pytest.warns(UserWarning, match="interrupted"):
        made = fit(shared_grouped(), ENDLESS, store=tmp_path).posterior.sizes["draw"]
    monkeypatch.undo()
    resumed = fit(shared_grouped(), made + 50, store=tmp_path)
    xr.testing.assert_equal(resumed, fit(shared_grouped(), made + 50))


class Interrupting(pt.Op):
    """The identity, which is interrupted in its evaluation of the given number."""

    itypes = otypes = (pt.dscalar,)

    def __init__(self, number):
        self.left = number

    def perform(self, node, inputs, outputs):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt
        outputs[0][0] = np.array(inputs[0])

    def pullback(self, inputs, outputs, changes):
        return changes


def around(op, in_density=True):
    with pm.Model() as model:
        x = pm.Normal("x")
        if in_density:
            pm.Normal("y", op(x), 0.01, observed=1.0)
        else:
            pm.Deterministic("y", op(x))
    return model


CALLS = {
    "one thread": lambda model: fit(model, chains=1),
    "threads": fit,
    "vectorised": lambda model: fit(model, chain_method="vectorized"),
    "smc": lambda model: lj.sample_smc(100, model=model, progressbar=False),
    "forward": lambda model: lj.sample_prior_predictive(100, model, progressbar=False),
    "logp": lambda model: [*map(lj.compile(model).logp, [{"x": 0.0}] * 100)],
}


@pytest.mark.filterwarnings("ignore:.*calls back to the host")
@pytest.mark.parametrize(
    "call",
    [pytest.param(c, marks=[pytest.mark.exhaustive] * (c in ("vectorised", "smc"))) for c in CALLS],
)
def test_ctrl_c_inside_a_python_op_is_a_plain_interrupt(call, caplog):
    with pytest.raises(KeyboardInterrupt) as caught:
        CALLS[call](around(Interrupting(40)))
    assert type(caught.value) is KeyboardInterrupt
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert not own_threads()


@pytest.mark.filterwarnings("ignore:.*calls back to the host")
def test_ctrl_c_in_a_deterministic_after_the_last_draw_costs_no_draw(monkeypatch):
    monkeypatch.setattr(storage, "KEEP_SECONDS", np.inf)
    monkeypatch.setattr(storage, "PARTING_SECONDS", 0)
    monkeypatch.setattr(storage, "BLOCK_BYTES", 8 * 4 * 11 * 20)
    with pytest.warns(UserWarning, match="first 100 of 100 draws"):
        posterior = fit(around(Interrupting(150), in_density=False), 100).posterior
    np.testing.assert_array_equal(posterior["y"], posterior["x"])
