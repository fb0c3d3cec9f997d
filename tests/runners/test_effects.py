"""The block update gives the posterior that quadrature does, in the tails too."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logsumexp

from leapjet.inference.effects import learning
from leapjet.inference.normal import Normal
from leapjet.options.block_update import BLOCK_LEARNING, BLOCK_UPDATE
from tests.fitting import assert_mean, fit
from tests.models import coupled

N = 60
TIME = np.arange(N)
WALK = np.minimum.outer(TIME, TIME) + 1.0


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    """These models are so small that NUTS would keep them."""
    for name in ("draw_cost", "product_cost", "evaluations", "late_steps", "least_gradients"):
        monkeypatch.setitem(vars(BLOCK_UPDATE), name, 0)


def assert_quantiles(draws, grid, log_density):
    """The share of draws below each of some quantiles of a density on a grid."""
    mass = np.exp(log_density - logsumexp(log_density))
    below = mass.cumsum() - mass / 2
    for share in (0.02, 0.16, 0.5, 0.84, 0.98):
        assert_mean(draws < np.interp(share, below, grid), share)


def series(pace):
    rng = np.random.default_rng(2)
    y = rng.normal(rng.normal(0, pace, N).cumsum(), 0.5)
    with pm.Model() as model:
        level = (pm.HalfNormal("pace", 0.5) * pm.Normal("shocks", shape=N)).cumsum()
        pm.Normal("y", pm.Deterministic("level", level), pm.HalfNormal("noise"), observed=y)
    return model, y


@pytest.mark.parametrize("pace", [0.0, pytest.param(0.3, marks=pytest.mark.exhaustive)])
def test_a_series_has_its_exact_scales_also_near_zero(pace):
    model, y = series(pace)
    result = fit(model, 1000).posterior
    assert result.attrs["kernel"] == "block"
    variances, vectors = np.linalg.eigh(WALK)
    paces, noises = np.linspace(-14, 1, 900), np.linspace(-3, 1, 400)
    signal = np.exp(2 * paces)[:, None, None] * variances
    total = signal + np.exp(2 * noises)[:, None]
    logp = stats.norm.logpdf(y @ vectors, 0, total**0.5).sum(axis=-1)
    logp += (paces - 2 * np.exp(2 * paces))[:, None] + noises - np.exp(2 * noises) / 2
    assert_quantiles(np.log(result["pace"]), paces, logsumexp(logp, axis=1))
    assert_quantiles(np.log(result["noise"]), noises, logsumexp(logp, axis=0))
    last = (signal / total * (y @ vectors)) @ vectors[-1]
    assert_mean(result["level"][..., -1], (np.exp(logp - logsumexp(logp)) * last).sum())


@pytest.mark.parametrize("likelihood", coupled.LIKELIHOODS)
@pytest.mark.parametrize("prior", coupled.PRIORS)
@pytest.mark.exhaustive
def test_treacherous_scales_and_effects_have_their_exact_quantiles(prior, likelihood):
    model, kernels = coupled.model_of(prior, likelihood), []
    for seed in range(4):
        seen = coupled.data_of(likelihood, seed)
        pm.set_data({"seen": seen}, model)
        result = fit(model, 1000, random_seed=seed).posterior
        kernels.append(result.attrs["kernel"])
        if kernels[-1] == "block":
            found = result["scale"], result["effect"][..., 0]
            expected = coupled.exact(prior, likelihood, seen)
            for draws, (values, masses) in zip(found, expected, strict=True):
                assert_quantiles(draws, values, np.log(masses + 1e-300))
    print(f"\n{prior}, {likelihood}: {kernels}")
    assert "block" in kernels


def test_a_resumed_run_has_the_draws_of_a_whole_one_on_any_threads(tmp_path):
    model, _ = series(0.3)
    fit(model, 31, store=tmp_path / "run", tune=150)
    resumed = fit(model, 70, store=tmp_path / "run", tune=150)
    whole = fit(model, 70, tune=150, chain_method="sequential", discard_tuned_samples=False)
    assert (resumed.posterior.attrs["kernel"], whole.warmup_posterior.sizes["draw"]) == (
        "block",
        150,
    )
    xr.testing.assert_equal(resumed.posterior.dataset, whole.posterior.dataset)
    assert fit(model, 20, warm_start=whole).posterior.sizes["draw"] == 20


@pytest.mark.exhaustive
def test_after_a_failed_check_the_draws_are_those_of_nuts(monkeypatch, reasons):
    monkeypatch.setitem(vars(BLOCK_LEARNING), "least_acceptance", 1.1)
    model, _ = series(0.3)
    tried, plain = fit(model), fit(model, kernel="nuts")
    assert "without the block update, since the effects or their" in reasons.text
    xr.testing.assert_equal(tried.posterior.dataset, plain.posterior.dataset)


def test_effects_with_heavy_tails_are_left_to_nuts(reasons):
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.LogNormal("scale", 0, 0.1), shape=N)
        pm.StudentT("y", nu=2, mu=effect, observed=np.r_[4, np.zeros(N - 1)])
    assert fit(model, 5).posterior.attrs["kernel"] == "nuts"
    assert "without the block update, since the density of the effects has a heavy" in reasons.text


def test_the_probes_follow_a_tail_that_bends():
    """On straight lines this density soon falls far below that of its ridge."""

    def marginal(theta):
        scale, other = theta
        ridge = np.logaddexp(-(scale**2) / 2, -6 - 0.2 * abs(scale))
        return ridge - (other - 3 * np.tanh(scale / 2)) ** 2 / 0.18

    covariance = np.array([[1, 1.5], [1.5, 2.25 + 0.09]])
    points, values = learning._probed(marginal, Normal(np.zeros(2), np.linalg.cholesky(covariance)))
    far = np.isclose(np.abs(points[:, 0]), 9)
    assert far.sum() == 2
    np.testing.assert_allclose(values[far], -6 - 0.2 * 9, atol=1e-6)
