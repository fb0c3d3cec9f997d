"""What holds for all forward draws: exact counts, separate streams, checked parameters."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pymc.pytensorf import collect_default_updates
from pytensor.graph.replace import clone_replace
from scipy import stats

import leapjet as lj
from leapjet.model import batches
from tests.lowering.random.helpers import assert_follows


def prior(model, draws, seed=0, **options):
    return lj.sample_prior_predictive(
        draws, model, random_seed=seed, return_inferencedata=False, progressbar=False, **options
    )


def walk(start, steps):
    def step(last):
        following = pm.Normal.dist(last)
        return following, collect_default_updates([following], inputs=[last])

    return pytensor.scan(step, outputs_info=[start], n_steps=steps)[0]


@pytest.fixture(scope="module")
def sources():
    """Every value in it is a standard normal, and independent of all the others."""
    with pm.Model(coords={"pair": range(2)}) as model:
        pm.Normal("a", shape=2)
        pm.Normal("b", shape=2)
        pmd.Normal("named", dims="pair")
        pm.Mixture("mixed", [0.5, 0.5], [pm.Normal.dist(), pm.Normal.dist()], shape=2)
        for name in ("steps", "other_steps"):
            pm.Deterministic(name, pt.diff(walk(pt.zeros(()), 4)))
        pm.CustomDist("custom", dist=lambda size: -pm.Normal.dist(size=size), shape=2)
    return model


def test_large_counts_have_the_right_variance():
    with pm.Model() as model:
        pm.Poisson("poisson", 1e9)
        pm.Binomial("binomial", 10**10, 0.1)
        pm.NegativeBinomial("negative", n=1e9, p=0.5)
    draws = prior(model, 20_000)
    for name, variance in {"poisson": 1e9, "binomial": 9e8, "negative": 2e9}.items():
        assert draws[name].dtype == np.int64
        assert_follows(draws[name], stats.norm(1e9, np.sqrt(variance)).cdf, name)
        # Five standard errors of a normal sample's variance.
        assert draws[name].var() == pytest.approx(variance, rel=5 * np.sqrt(2 / 20_000))


def test_variables_steps_and_draws_share_no_random_numbers(sources):
    table = np.column_stack([*prior(sources, 4000).values()])
    assert len(np.unique(table.round(13))) == table.size
    assert_follows(table.ravel(), stats.norm.cdf)
    with_next_draw = np.column_stack([table[:-1], table[1:]])
    for values in (with_next_draw, with_next_draw**2):
        correlations = np.corrcoef(values.T) - np.eye(values.shape[1])
        assert np.abs(correlations).max() < 5 / np.sqrt(len(table))  # five standard errors


def test_a_seed_repeats_the_draws_whatever_the_batch_size(sources, monkeypatch):
    first = prior(sources, 40, seed=3)
    assert not np.isin(prior(sources, 40, seed=4)["a"], first["a"]).any()
    monkeypatch.setattr(batches, "LARGEST_BATCH", 7)
    for name, values in prior(sources, 40, seed=3).items():
        # XLA may round differently in a vector loop and in its remainder.
        np.testing.assert_allclose(values, first[name], rtol=1e-12, atol=1e-14)


@given(seed=st.integers(0, 2**80), fewer=st.integers(1, 600), extra=st.integers(0, 600))
def test_more_draws_extend_fewer(sources, seed, fewer, extra):
    short, long = prior(sources, fewer, seed), prior(sources, fewer + extra, seed)
    for name, values in short.items():
        np.testing.assert_array_equal(values, long[name][:fewer])


def test_without_a_seed_and_with_a_generator_each_call_differs(sources):
    generator = np.random.default_rng(0)
    for seed in (None, generator):
        assert prior(sources, 1, seed)["a"][0, 0] != prior(sources, 1, seed)["a"][0, 0]


def test_one_seed_serves_the_prior_and_the_posterior_predictive():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), observed=0.0)
    before = lj.sample_prior_predictive(2000, model, random_seed=1).prior
    after = lj.sample_posterior_predictive(before, model, random_seed=1).posterior_predictive
    noise = (after["y"] - before["mean"]).values.ravel()
    assert abs(np.corrcoef(noise, before["mean"].values.ravel())[0, 1]) < 5 / np.sqrt(2000)


def test_a_clone_of_a_variable_is_the_same_draw():
    with pm.Model() as model:
        x = pm.Data("x", 1.0)
        effect = pm.Deterministic("effect", pm.Normal("slope", 0, 2) * x)
        pm.Deterministic("doubled", clone_replace(effect, {x: 2 * x}))
    draws = prior(model, 10)
    np.testing.assert_allclose(draws["doubled"], 2 * draws["effect"])


def test_a_scan_that_would_repeat_its_noise_is_refused():
    with pm.Model() as model:
        path = pytensor.scan(
            pm.Normal.dist, outputs_info=[pt.zeros(())], n_steps=3, return_updates=False
        )
        pm.Deterministic("path", path)
    with pytest.raises(lj.LeapjetError, match=r"'path'.*does not update an RNG"):
        prior(model, 5)


def test_a_users_own_random_function_is_called_back_with_fresh_numbers():
    with pm.Model() as model:
        pm.CustomDist("own", 3.0, random=lambda mean, rng, size: rng.normal(mean, 1, size))
    with pytest.warns(UserWarning, match="'own' has only a Python implementation"):
        draws = prior(model, 500)["own"]
    assert_follows(draws, stats.norm(3).cdf)
    np.testing.assert_array_equal(draws, prior(model, 500)["own"])


INVALID = {
    "Poisson": lambda bad: pm.Poisson("y", bad),
    "Mixture": lambda bad: pm.NormalMixture("y", [0.5, 0.5], [0, 1], bad),
    "Weibull": lambda bad: pm.Weibull("y", 1, bad),
    "Truncated": lambda bad: pm.Truncated("y", pm.Logistic.dist(0, bad), lower=0),
    "dims": lambda bad: pmd.Normal("y", 0, pmd.as_xtensor(bad)),
    "AR": lambda bad: pm.AR("y", [0.5], bad, init_dist=pm.Normal.dist(), steps=3),
}
MORE_INVALID = {
    "Binomial": lambda bad: pm.Binomial("y", 5, bad),
    "Categorical": lambda bad: pm.Categorical("y", pt.stack([bad, 1 - bad])),
    "Censored": lambda bad: pm.Censored("y", pm.Normal.dist(0, bad), lower=0, upper=1),
    "ExGaussian": lambda bad: pm.ExGaussian("y", 0, 1, nu=bad),
    "Gamma": lambda bad: pm.Gamma("y", bad, 1),
    "HalfCauchy": lambda bad: pm.HalfCauchy("y", bad),
    "HalfStudentT": lambda bad: pm.HalfStudentT("y", nu=3, sigma=bad),
    "Kumaraswamy": lambda bad: pm.Kumaraswamy("y", bad, 1),
    "LKJCorr": lambda bad: pm.LKJCorr("y", n=2, eta=bad),
    "MvNormal": lambda bad: pm.MvNormal("y", np.zeros(2), cov=bad * np.eye(2)),
    "MvStudentT": lambda bad: pm.MvStudentT("y", bad, mu=np.zeros(2), scale=np.eye(2)),
    "NegativeBinomial": lambda bad: pm.NegativeBinomial("y", mu=bad, alpha=2),
    "Normal_tau": lambda bad: pm.Normal("y", tau=bad),
    "TruncatedNormal": lambda bad: pm.TruncatedNormal("y", 0, bad, lower=0),
    "Truncated_rejection": lambda bad: pm.Truncated("y", pm.Poisson.dist(bad), lower=1),
    "Wald": lambda bad: pm.Wald("y", mu=bad, lam=1),
    "ZeroInflatedPoisson": lambda bad: pm.ZeroInflatedPoisson("y", psi=bad, mu=1),
    "ZeroSumNormal": lambda bad: pm.ZeroSumNormal("y", bad, shape=3),
}


@pytest.mark.parametrize(
    "case", [*INVALID, *(pytest.param(c, marks=pytest.mark.exhaustive) for c in MORE_INVALID)]
)
def test_an_invalid_parameter_in_one_draw_raises_an_error_that_names_the_variable(case):
    with pm.Model() as model:
        (INVALID | MORE_INVALID)[case](pm.Flat("parameter"))
    values = np.full((2, 300), 0.5)
    draws = xr.Dataset({"parameter": (("chain", "draw"), values)})
    good = lj.sample_posterior_predictive(draws, model, var_names="y", random_seed=0)
    assert np.isfinite(good.posterior_predictive["y"]).all()
    values[1, -1] = -0.5
    with pytest.raises(lj.LeapjetError, match="'y'") as caught:
        lj.sample_posterior_predictive(draws, model, var_names="y", random_seed=0)
    assert isinstance(caught.value, ValueError)


def test_invalid_data_raises_too_and_the_model_recovers():
    with pm.Model() as model:
        pm.Poisson("counts", pm.Data("rate", [1.0, -1.0]))
    with pytest.raises(lj.LeapjetError, match="Cannot draw 'counts'"):
        prior(model, 3)
    model.set_data("rate", [0.0, 1e6])
    assert (prior(model, 3)["counts"] > 0).tolist() == [[False, True]] * 3


def test_a_rejection_loop_that_does_not_end_names_its_variable():
    with pm.Model() as model:
        pm.Truncated("far", pm.SkewNormal.dist(alpha=1.0), lower=50, max_n_steps=5)
    with pytest.raises(lj.LeapjetError, match=r"'far'.*did not converge in 5 steps"):
        prior(model, 3)


def test_cutpoints_that_the_prior_draws_out_of_order_get_a_way_out():
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
        pm.OrderedProbit("rating", 0.0, cuts, observed=[0, 3], compute_p=False)
    with pytest.raises(lj.LeapjetError, match=r"'rating'.*cumulative sum"):
        prior(model, 100)
