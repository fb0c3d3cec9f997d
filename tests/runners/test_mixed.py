"""Independence proposals, on posteriors that are normal and on those that only look so."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import leapjet as lj
from leapjet.inference.normal import Normal
from leapjet.inference.warmup import coverage
from leapjet.options.proposals import PROPOSALS
from leapjet.runners import mixed
from tests.fitting import QUIET, assert_mean, assert_normal, fit

MIXED = "nuts+independence"
MEAN = np.array([1e4, -3.0, 0.0, 2e-3, 1.0])
SD = np.array([300.0, 1.0, 0.2, 1e-4, 5.0])
CORRELATION = 0.9 + 0.1 * np.eye(5)
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def any_cost(monkeypatch):
    """Small models take the path of costly ones."""
    monkeypatch.setitem(vars(PROPOSALS), "least_cost", 0)
    monkeypatch.setitem(vars(PROPOSALS), "setup_cost", 0)


@cache
def correlated():
    with pm.Model() as model:
        pm.MvNormal("x", MEAN, CORRELATION * np.outer(SD, SD), initval=np.zeros(5))
    return model


def beside_normals(family, *parameters, others=5):
    with pm.Model() as model:
        family("x", *parameters)
        pm.Normal("others", shape=others)
    return model


def student(name, degrees):
    return pm.StudentT(name, degrees, mu=0, sigma=1)


def assert_tails(draws, distribution, levels=(0.01, 0.05, 0.5, 0.95, 0.99)):
    assert_mean(np.asarray(draws)[..., None] < distribution.ppf(levels), np.array(levels))


def test_a_costly_regression_needs_few_gradients_and_meets_its_closed_form():
    # Each row's exposure is its own, so no sufficient statistic makes the model cheap.
    rng = np.random.default_rng(0)
    exposure, group = rng.uniform(0.5, 2, 40_000), rng.integers(5, size=40_000)
    counts = rng.poisson(exposure * np.array([0.02, 0.3, 1, 3, 10])[group])
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1, shape=5)
        pm.Poisson("y", (np.eye(5)[group] @ rate) * exposure, observed=counts)
    result = fit(model, 500)
    assert result.posterior.attrs["kernel"] == MIXED
    # One draw in twenty is by NUTS, which takes up to seven steps on a normal.
    assert result.sample_stats["n_steps"].sum() <= 7 * 2000 / 20
    shapes, rates = 2 + np.bincount(group, counts), 1 + np.bincount(group, exposure)
    for draws, shape, rate in zip(result.posterior["rate"].T, shapes, rates, strict=True):
        assert_tails(draws.T, stats.gamma(shape, scale=1 / rate), (0.05, 0.5, 0.95))


def test_a_cheap_model_runs_nuts_alone():
    assert fit(correlated()).posterior.attrs["kernel"] == "nuts"


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_a_correlated_normal_is_right_in_its_tails(any_cost, chain_method):
    result = fit(correlated(), 1000, chain_method=chain_method)
    draws, statistics = result.posterior["x"].values, result.sample_stats
    assert result.posterior.attrs["kernel"] == MIXED
    assert_normal(draws, MEAN, SD)
    assert_tails((draws - MEAN) / SD, stats.norm)
    exact = stats.multivariate_normal(np.zeros(5), CORRELATION).logpdf((draws - MEAN) / SD)
    np.testing.assert_allclose(statistics["lp"], exact - np.log(SD).sum(), 1e-6, 1e-6)
    assert_mean(statistics["energy"] + statistics["lp"], 5 / 2)
    assert ((statistics["n_steps"] > 0) == (np.arange(1000) % 20 == 0)).all()


@pytest.mark.parametrize(
    ("family", "parameters", "exact", "kernel"),
    [
        (pm.Gamma, (8, 1), stats.gamma(8), MIXED),
        (student, (3,), stats.t(3), "nuts"),
        pytest.param(pm.Gamma, (1, 1), stats.gamma(1), "nuts", marks=exhaustive),
        pytest.param(pm.HalfNormal, (1,), stats.halfnorm(), "nuts", marks=exhaustive),
        pytest.param(pm.Beta, (10, 40), stats.beta(10, 40), MIXED, marks=exhaustive),
        pytest.param(student, (6,), stats.t(6), "nuts", marks=exhaustive),
        pytest.param(student, (30,), stats.t(30), MIXED, marks=exhaustive),
    ],
)
def test_skewed_and_heavy_tails_are_right(any_cost, family, parameters, exact, kernel):
    result = fit(beside_normals(family, *parameters), 2500)
    assert_tails(result.posterior["x"], exact)
    assert result.posterior.attrs["kernel"] == kernel


def test_the_transitions_are_exact_even_if_the_normal_is_poor(any_cost, monkeypatch):
    def poor(*_):
        yield from ()
        return Normal(np.zeros(2), np.diag([0.7, 1.2]))

    monkeypatch.setattr(mixed.Mixed, "_normal", poor)
    result = fit(beside_normals(pm.Gamma, 1.5, 1, others=1), 5000)
    assert result.posterior.attrs["kernel"] == MIXED
    assert_tails(result.posterior["x"], stats.gamma(1.5))


def test_the_warm_up_is_that_of_nuts_from_the_chains_own_starts(any_cost):
    options = {"discard_tuned_samples": False}
    result, alone = (
        fit(correlated(), 20, **options),
        fit(correlated(), 20, kernel="nuts", **options),
    )
    assert result.posterior.attrs["kernel"] == MIXED
    xr.testing.assert_equal(result.warmup_posterior.dataset, alone.warmup_posterior.dataset)


def test_a_chain_that_is_elsewhere_is_not_drawn_to_the_normal(any_cost, reasons):
    with pm.Model() as model:
        pm.NormalMixture("x", [1 - 1e-9, 1e-9], [0, 60], 1)
    result = fit(model, 100, initvals=[{"x": 0}] * 3 + [{"x": 60}])
    assert "not every chain has arrived" in reasons.text
    assert (result.posterior["x"][3] > 50).all()


@cache
def by_group(as_potential=False):
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, pm.Data("prior", 10.0), shape=8)
        rows = pm.Data("x", np.zeros((2400, 8))) @ mean
        if as_potential:
            pm.Potential("y", pm.logp(pm.Normal.dist(rows), np.zeros(2400)).sum() + 1)
        else:
            pm.Normal("y", rows, observed=np.zeros(2400))
    return model


@pytest.mark.parametrize("as_potential", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize(
    ("rows", "prior", "kernel"), [(300, 10, MIXED), (3, 10, "nuts"), (300, 0.02, "nuts")]
)
def test_a_normal_is_trusted_only_if_many_rows_inform_every_contrast(
    any_cost, reasons, as_potential, rows, prior, kernel
):
    group = np.r_[np.zeros(rows, int), 1 + np.arange(2400 - rows) % 7]
    model = by_group(as_potential)
    pm.set_data({"x": stats.ortho_group.rvs(8, random_state=0)[group], "prior": prior}, model)
    assert fit(model, 20).posterior.attrs["kernel"] == kernel
    assert ("by the prior, or by few rows" in reasons.text) == (kernel == "nuts")


def test_proposals_are_not_used_for_fewer_effective_draws(any_cost, reasons, monkeypatch):
    """Beside the time to compile a cheap model, no saving of gradients makes up for that."""
    model = beside_normals(pm.Gamma, 8, 1)
    assert fit(model, 20).posterior.attrs["kernel"] == MIXED
    monkeypatch.setitem(vars(PROPOSALS), "setup_cost", 1e12)
    monkeypatch.setattr(coverage.Trial, "tail_time", lambda *_: 2)
    assert fit(model, 20).posterior.attrs["kernel"] == "nuts"
    assert "fewer effective draws" in reasons.text


def test_a_stored_normal_that_fails_the_checks_is_dropped(any_cost, monkeypatch, tmp_path):
    model = beside_normals(student, 3, others=1)

    def unchecked(*_):
        yield from ()
        return Normal(np.zeros(2), 0.3 * np.eye(2))

    with monkeypatch.context() as patch:
        patch.setattr(mixed.Mixed, "_normal", unchecked)
        first = fit(model, 30, store=tmp_path).load()
    with pytest.warns(UserWarning, match="may lack a part of the posterior"):
        more = fit(model, 60, store=tmp_path)
    xr.testing.assert_equal(more.posterior["x"][:, :30], first.posterior["x"])
    assert (more.sample_stats["n_steps"][:, 30:] > 0).all()


def test_a_heavy_tail_of_small_mass_is_found(any_cost):
    with pm.Model() as model:
        pm.NormalMixture("x", [0.99, 0.01], 0, [1, 8])
        pm.Normal("others", shape=5)
    assert fit(model, 20).posterior.attrs["kernel"] == "nuts"


def test_a_second_mode_off_the_axes_is_found_and_nuts_runs_as_if_alone(any_cost):
    size, shift = 6, np.r_[np.full(4, 2.4), np.zeros(2)]
    with pm.Model() as model:
        x = pm.Flat("x", shape=size)
        near, far = np.log(0.9) - x @ x / 2, np.log(0.1) - (x - shift) @ (x - shift) / 2
        pm.Potential("modes", pm.math.logaddexp(near, far))
    for seed in range(5):
        result = fit(model, 50, random_seed=seed)
        assert result.posterior.attrs["kernel"] == "nuts"
    alone = fit(model, 50, random_seed=seed, kernel="nuts")
    xr.testing.assert_equal(result.posterior.dataset, alone.posterior.dataset)


@exhaustive
def test_a_funnel_and_a_hard_edge_are_left_to_nuts(any_cost):
    with pm.Model() as funnel:
        pm.Normal("x", 0, pm.LogNormal("scale", 0, 1), shape=6)
    with pm.Model() as edge:
        x = pm.Normal("x", -1, 1, initval=2)
        pm.Potential("edge", pm.math.switch(x > 0, 0, -np.inf))
    results = fit(funnel, 1000), fit(edge, 2000)
    assert [result.posterior.attrs["kernel"] for result in results] == ["nuts", "nuts"]
    assert_normal(np.log(results[0].posterior["scale"]), 0, 1)
    assert_mean(results[1].posterior["x"] < 0.5, 1 - special.ndtr(-1.5) / special.ndtr(-1))


def test_neither_threads_nor_a_resume_within_a_round_change_a_draw(any_cost, tmp_path):
    whole = fit(correlated(), 70, cores=1)
    for draws in (1, 27, 40, 70):
        resumed = fit(correlated(), draws, store=tmp_path / "run")
    assert resumed.posterior.attrs["kernel"] == MIXED
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(resumed[group].dataset, whole[group].dataset)
    with pytest.raises(lj.LeapjetError, match="kernel='auto', not 'nuts'"):
        fit(correlated(), 80, store=tmp_path / "run", kernel="nuts")


def test_chains_that_the_user_has_placed_start_there(any_cost):
    start = {"initvals": {"x": MEAN + 50 * SD}, "init": "adapt_diag"}
    result = fit(correlated(), 500, discard_tuned_samples=False, **start)
    assert (result.warmup_posterior["x"][:, 0, 1] > 20).all()
    assert result.posterior.attrs["kernel"] == MIXED
    assert_normal(result.posterior["x"], MEAN, SD)
    again = fit(correlated(), 500, warm_start=result)
    assert again.posterior.attrs["kernel"] == MIXED
    assert_normal(again.posterior["x"], MEAN, SD)


@pytest.mark.parametrize("chain_method", ["parallel", pytest.param("vectorized", marks=exhaustive)])
def test_each_of_many_fits_makes_its_own_choice(any_cost, chain_method):
    with pm.Model() as model:
        pm.Gamma("x", pm.Data("shape", 1.0), 1, shape=6)
    shapes = [100.0, 0.5]
    datasets = [{"shape": shape} for shape in shapes]
    fits = lj.sample_many(model, datasets, random_seed=1, chain_method=chain_method, **QUIET)
    assert [each.posterior.attrs["kernel"] for each in fits] == [MIXED, "nuts"]
    for each, shape in zip(fits, shapes, strict=True):
        assert_mean(each.posterior["x"], shape)


def test_an_unknown_kernel_is_refused():
    with pytest.raises(lj.LeapjetError, match="kernel"):
        fit(correlated(), kernel="hmc")
