import sys

import numpy as np
import pymc as pm
import pytest
import scipy.stats

import leapjet as lj
from leapjet.config import EXTERNAL_ENGINES
from leapjet.inference.draws import SampleStats
from leapjet.options.running import CHUNKS
from leapjet.results import progress
from tests.fitting import assert_mean
from tests.models import core

QUIET = {"progressbar": False, "compute_convergence_checks": False}
ENGINES = pytest.mark.parametrize("engine", EXTERNAL_ENGINES)
METHODS = pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
SCALES = np.array([0.01, 1.0, 30.0])

with pm.Model() as KNOWN:
    pm.Normal("x", 1.0, SCALES)
    pm.Gamma("rate", 3.0, 2.0)


@ENGINES
@METHODS
@pytest.mark.quick_every(3)
def test_draws_and_statistics_of_a_known_posterior(engine, chain_method):
    fit = lj.sample(model=KNOWN, engine=engine, chain_method=chain_method, random_seed=1, **QUIET)
    x, rate, stats = fit.posterior["x"], fit.posterior["rate"], fit.sample_stats
    assert x.shape == (4, 1000, 3) and len(np.unique(x[:, 0, 0])) == 4
    assert_mean(x, 1)
    assert_mean((x - 1) ** 2, SCALES**2)
    assert_mean(rate, 1.5)
    assert fit.posterior.attrs["engine"] == engine and fit.posterior.attrs["tuning_steps"] == 1000

    assert set(stats.data_vars) == set(SampleStats._fields)
    density = scipy.stats.norm.logpdf(x, 1, SCALES).sum(-1) + np.log(rate)
    np.testing.assert_allclose(stats["lp"], density + scipy.stats.gamma.logpdf(rate, 3, scale=0.5))
    # The kinetic energy of four coordinates averages 2.
    assert_mean(stats["energy"] + stats["lp"], 2)
    depth, steps = stats["tree_depth"], stats["n_steps"]
    assert ((2 ** (depth - 1) <= steps) & (steps < 2**depth)).all()
    # Without an adapted metric these scales take hundreds of steps.
    assert steps.mean() < 15 and not stats["reached_max_treedepth"].any()
    assert (stats["step_size"] == stats["step_size"][:, 0]).all()


@ENGINES
@pytest.mark.quick_every(2)
def test_a_seed_repeats_whatever_the_chunks_and_threads(engine, monkeypatch):
    options = {"model": KNOWN, "engine": engine, "chains": 2, **QUIET}
    first, other = (lj.sample(20, random_seed=seed, **options) for seed in (1, 2))
    monkeypatch.setitem(vars(CHUNKS), "seconds", 1e-9)
    again = lj.sample(20, random_seed=1, chain_method="sequential", **options)
    np.testing.assert_array_equal(first.posterior["x"], again.posterior["x"])
    assert not np.isin(first.posterior["x"], other.posterior["x"]).any()


@ENGINES
def test_settings_reach_the_engine(engine):
    settings = {"tune": 200, "target_accept": 0.99, "max_treedepth": 2}
    fit = lj.sample(
        100,
        model=KNOWN,
        engine=engine,
        discard_tuned_samples=False,
        random_seed=1,
        **settings,
        **QUIET,
    )
    stats = fit.sample_stats
    assert fit.warmup_posterior["x"].shape == (4, 200, 3)
    assert stats["acceptance_rate"].mean() > 0.97
    assert stats["n_steps"].max() == 3 and stats["reached_max_treedepth"].mean() > 0.5


@ENGINES
def test_a_run_reports_progress_and_can_be_interrupted(engine, monkeypatch):
    interrupts = [KeyboardInterrupt]

    def interrupt_once(status, *details):
        if interrupts and status.phase == "sampling" and status.draws.min() > 1000:
            raise interrupts.pop()
        return ""

    monkeypatch.setattr(progress, "_line", interrupt_once)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    options = {"chains": 2, "model": KNOWN, "engine": engine, "random_seed": 1}
    with pytest.warns(UserWarning, match="interrupted.*first [0-9]+ of 1000000 draws"):
        made = lj.sample(10**6, **options).posterior["x"]
    expected = lj.sample(1, **options, **QUIET).posterior["x"]
    np.testing.assert_array_equal(made[:, :1], expected)


def test_a_start_is_drawn_again_and_at_last_explained():
    with pm.Model():
        edge = pm.Data("edge", 0.0)
        x = pm.Normal("x")
        pm.Potential("wall", pm.math.switch(x > edge, 0, -np.inf))
        options = {"tune": 0, "chains": 8, "engine": "numpyro", "random_seed": 1, **QUIET}
        assert (lj.sample(5, **options).posterior["x"] > 0).all()
        pm.set_data({"edge": 50.0})
        with pytest.raises(lj.LeapjetError, match="'wall'"):
            lj.sample(5, **options)


@ENGINES
def test_what_an_engine_cannot_do_is_refused_by_name(engine, monkeypatch):
    with pm.Model(), pytest.raises(lj.LeapjetError, match="discrete 'count'"):
        pm.Poisson("count", pm.Exponential("rate"))
        lj.sample(engine=engine)
    with pytest.raises(lj.LeapjetError, match="diagonal metric only"):
        lj.sample(model=KNOWN, engine=engine, metric="low_rank")
    monkeypatch.setitem(sys.modules, engine, None)
    with pytest.raises(ImportError, match=rf'pip install "leapjet\[{engine}\]"'):
        lj.sample(model=KNOWN, engine=engine)


@pytest.mark.exhaustive
@ENGINES
@METHODS
@pytest.mark.parametrize("name", core.CASES)
def test_every_core_model(name, engine, chain_method):
    model = core.CASES[name]()
    options = {"engine": engine, "chain_method": chain_method, "random_seed": 1, **QUIET}
    # The splines' level and first step are not identified, which makes full trees slow.
    depth = 6 if name == "shared_splines" else 10
    fit = lj.sample(200, tune=200, chains=2, model=model, max_treedepth=depth, **options)
    if name == "normal_mean":
        readings = fit.observed_data["readings"].values
        assert_mean(fit.posterior["centre"], readings.sum() / 11)
    elif name == "half_normal_alone":
        assert_mean(fit.posterior["width"], np.sqrt(2 / np.pi))
    else:
        truth = {"factor_analysis": 0.5, "shared_splines": 1.0}.get(name, 0.25)
        noise = fit.posterior["noise"]
        assert abs(noise.mean() - truth) < 4 * noise.std() < truth
