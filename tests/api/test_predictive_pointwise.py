"""Log likelihoods and Deterministics of a fit."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj
from tests.forward import REFERENCE, assert_same_layout

X = np.linspace(-1, 1, 30)
Y = np.random.default_rng(0).normal(X, 0.5)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"row": range(100, 130)}) as model:
        mean = pm.Deterministic("mean", pm.Normal("slope") * X, dims="row")
        noise = pm.HalfNormal("noise")
        pm.Deterministic("variance", noise**2)
        pm.Normal("y", mean, noise, observed=Y, dims="row")
    return model


@pytest.fixture(scope="module")
def fit(model):
    return lj.sample(
        200,
        model=model,
        random_seed=0,
        idata_kwargs={"log_likelihood": True, "log_prior": ["noise"]},
        progressbar=False,
        compute_convergence_checks=False,
    )


def test_sample_adds_the_log_densities_without_a_jacobian(fit):
    mean, noise = fit.posterior["mean"].values, fit.posterior["noise"].values
    expected = stats.norm.logpdf(Y, mean, noise[..., None])
    np.testing.assert_allclose(fit.log_likelihood["y"], expected, rtol=1e-10, atol=1e-12)
    assert list(fit.log_prior) == ["noise"]
    np.testing.assert_allclose(fit.log_prior["noise"], stats.halfnorm.logpdf(noise), rtol=1e-10)


def test_loo_equals_that_on_pymcs_log_likelihood(model, fit):
    bare = fit.drop_nodes("log_likelihood")
    theirs = pm.compute_log_likelihood(bare.copy(), model=model, progressbar=False, **REFERENCE)
    ours = lj.compute_log_likelihood(bare, model=model)
    assert ours is bare
    assert_same_layout(ours, theirs)
    ours, theirs = az.loo(ours, pointwise=True), az.loo(theirs, pointwise=True)
    # Fitting the tails magnifies the rounding of the log likelihoods.
    xr.testing.assert_allclose(ours.elpd_i, theirs.elpd_i, rtol=1e-9)
    xr.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-8)


def test_a_log_likelihood_that_cannot_be_had_is_refused_before_sampling(model):
    with pytest.raises(lj.LeapjetError, match="log_likelihood needs 'noise'"):
        lj.sample(10**8, model=model, var_names=["slope"], idata_kwargs={"log_likelihood": True})


def test_an_impossible_parameter_has_a_log_likelihood_of_minus_infinity(model):
    draws = xr.Dataset({"slope": ("draw", [1.0, 1.0]), "noise": ("draw", [1.0, -1.0])})
    found = lj.compute_log_likelihood(
        draws, model=model, sample_dims=["draw"], extend_inferencedata=False
    )
    np.testing.assert_allclose(found["y"], [stats.norm.logpdf(Y, X), np.full(30, -np.inf)])


def test_deterministics_are_returned_alone_or_added(model, fit):
    expected = fit.posterior.to_dataset()
    bare = xr.DataTree.from_dict({"posterior": expected[["slope", "noise"]]})
    alone = lj.compute_deterministics(bare, model=model, var_names=["variance"])
    xr.testing.assert_allclose(alone, expected[["variance"]])
    assert "variance" not in bare.posterior
    with pytest.warns(FutureWarning, match="merge_dataset"):
        merged = lj.compute_deterministics(bare, model=model, merge_dataset=True)
    xr.testing.assert_allclose(merged, expected)
    assert lj.compute_deterministics(bare, model=model, extend_dataset=True) is bare
    xr.testing.assert_allclose(bare.posterior.to_dataset(), expected)
