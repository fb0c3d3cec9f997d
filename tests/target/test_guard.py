"""An optimisation that is wrong only where the posterior lies costs time, never the answer."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import leapjet as lj
from leapjet.lowering.fused import functions
from leapjet.model.passes import least_squares
from leapjet.options.fused_loop import FUSED_LOOP
from tests.fitting import QUIET, assert_normal, fit
from tests.lowering.fused.helpers import always_fuse

SEEN = np.random.default_rng(0).normal(1e4, 1, 200)
SD = 200**-0.5
exhaustive = pytest.mark.exhaustive


def far_mean(through_a_scan=False):
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, 1e6)
        if through_a_scan:
            mean = pytensor.scan(lambda x: x + 0, None, [mean], n_steps=3, return_updates=False)[-1]
        pm.Normal("y", mean, 1, observed=pm.Data("seen", SEEN))
    return model


@pytest.fixture
def faulty(monkeypatch):
    """It moves the mean by one standard deviation. At a start that is lost in the rounding."""
    summarised = least_squares.summarised

    def shifted(logp, unknowns, shapes):
        tilt = pt.switch(unknowns[0] > 9000, (unknowns[0] - 1e4) / SD, 0)
        summary = summarised(logp, unknowns, shapes)
        return None if summary is None else summary + tilt

    monkeypatch.setattr(least_squares, "summarised", shifted)


def assert_plain(result, reasons):
    assert result.posterior.attrs["optimizations"] == []
    assert_normal(result.posterior["mean"], SEEN.mean(), SD)
    assert "With 'sufficient_statistics', the log density at the draws" in reasons.text


def test_the_attr_lists_the_optimisations_and_they_can_be_turned_off(reasons):
    model = far_mean()
    for optimize, names in ((True, ["sufficient_statistics"]), (False, [])):
        result = fit(model, optimize=optimize)
        assert result.posterior.attrs["optimizations"] == names
        assert_normal(result.posterior["mean"], SEEN.mean(), SD)
    (result,) = lj.sample_many(model, [{}], draws=5, optimize=False, **QUIET)
    assert result.posterior.attrs["optimizations"] == []
    assert not reasons.text
    with pytest.raises(lj.LeapjetError, match="optimize"):
        fit(model, optimize="no")


@pytest.mark.parametrize(
    ("through_a_scan", "arguments"),
    [
        (False, {}),
        pytest.param(True, {}, marks=exhaustive),
        pytest.param(False, {"engine": "blackjax"}, marks=exhaustive),
        pytest.param(False, {"tune": 0, "initvals": {"mean": 1e4}}, marks=exhaustive),
    ],
)
def test_the_fit_is_made_again_on_the_plain_graph(faulty, reasons, through_a_scan, arguments):
    model = far_mean(through_a_scan)
    result, plain = (fit(model, optimize=optimize, **arguments) for optimize in (True, False))
    xr.testing.assert_equal(result.posterior.dataset, plain.posterior.dataset)
    assert result.posterior.attrs["optimizations"] == []
    assert "standard deviations" in reasons.text


def test_a_store_holds_the_plain_run_and_resumes_it(faulty, reasons, tmp_path):
    model, options = far_mean(), {"discard_tuned_samples": False}
    fit(model, 50, store=tmp_path, **options)
    resumed, plain = fit(model, store=tmp_path, **options), fit(model, optimize=False, **options)
    assert_plain(resumed, reasons)
    xr.testing.assert_equal(resumed, plain)


@pytest.mark.parametrize("chain_method", ["parallel", pytest.param("vectorized", marks=exhaustive)])
def test_of_many_fits_only_the_one_at_fault_does_without(faulty, reasons, chain_method):
    datasets = [{"seen": SEEN}, {"seen": SEEN - 1e4}]
    options = {"draws": 200, "random_seed": 1, "chain_method": chain_method, **QUIET}
    far, near = lj.sample_many(far_mean(), datasets, **options)
    assert_plain(far, reasons)
    assert near.posterior.attrs["optimizations"] == ["sufficient_statistics"]


@exhaustive
def test_smc_is_guarded_at_its_particles(faulty, reasons):
    result = lj.sample_smc(500, model=far_mean(), chains=2, random_seed=1, progressbar=False)
    # A thousand particles give the mean to about a twentieth of a standard deviation.
    assert abs(result.posterior["mean"].mean() - SEEN.mean()) < 0.25 * SD
    assert "standard deviations" in reasons.text


def test_the_fused_loop_is_guarded_too(reasons, monkeypatch):
    always_fuse(monkeypatch)
    monkeypatch.setitem(vars(FUSED_LOOP), "least_cost", 0)
    # At a start every row lies above the centre, so there this makes no difference.
    monkeypatch.setitem(functions.OF_REALS, "abs", lambda x: x)
    with pm.Model() as model:
        centre = pm.Normal("centre", 0, 100)
        pm.Laplace("y", centre, 1, observed=np.linspace(50, 60, 30))
        pm.Normal("near", centre, 1, observed=55.0)
    result = fit(model)
    assert result.posterior.attrs["optimizations"] == []
    assert "With 'fused_loop'" in reasons.text
    assert abs(result.posterior["centre"].mean() - 55) < 0.1
