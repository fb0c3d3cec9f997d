"""Truncated and censored counts are sampled as counts."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import leapjet as lj
from leapjet.model.graphs import ModelGraphs, resolve_model


def test_bounded_counts_have_integer_draws_of_the_right_law():
    with pm.Model() as model:
        cut = pm.Truncated("cut", pm.Geometric.dist(0.3), lower=2, upper=6)
        pm.Censored("capped", pm.Poisson.dist(3), lower=None, upper=4.0)
        pm.Normal("y", cut, 2, observed=5.0)
    before = list(model.value_vars)
    quiet = {"random_seed": 1, "progressbar": False, "compute_convergence_checks": False}
    draws = lj.sample(1500, chains=2, model=model, **quiet).posterior

    assert model.value_vars == before
    k = np.arange(7)
    laws = {
        "cut": (k >= 2) * stats.geom.pmf(k, 0.3) * stats.norm.pdf(5, k, 2),
        "capped": np.r_[stats.poisson.pmf(k[:4], 3), stats.poisson.sf(3, 3), 0, 0],
    }
    for name, law in laws.items():
        assert draws[name].dtype == np.int64
        shares = np.bincount(draws[name].values.ravel(), minlength=7) / 3000
        # Four standard errors of a share.
        np.testing.assert_allclose(shares, law / law.sum(), atol=0.035)


def test_a_count_censored_at_a_fraction_is_refused():
    with pm.Model(), pytest.raises(lj.LeapjetError, match=r"'capped'.*whole number"):
        pm.Censored("capped", pm.Poisson.dist(3), lower=None, upper=4.5)
        lj.sample()


def geometric_model(**bounds):
    with pm.Model() as model:
        cut = pm.Truncated("cut", pm.Geometric.dist(0.3), **bounds)
        pm.Normal("y", cut, 2, observed=pm.Data("seen", 5.0))
    return model


def test_the_copy_of_a_model_is_kept_and_follows_the_model():
    model = geometric_model(lower=2)
    twin = resolve_model(model)
    terms = ModelGraphs(twin).terms()
    assert ModelGraphs(resolve_model(model)).terms() is terms
    assert resolve_model(twin) is twin
    assert twin.data_vars == [model["seen"]]

    model.set_initval(model["cut"], 4)
    assert resolve_model(model).rvs_to_initial_values[twin["cut"]] == 4
    model.check_bounds = False
    assert not resolve_model(model).check_bounds
    with model:
        pm.Potential("more", -model["cut"])
    assert [owner.name for owner in ModelGraphs(resolve_model(model)).terms()][-1] == "more"


@pytest.mark.exhaustive
def test_the_copy_does_not_keep_the_model_alive():
    model = geometric_model(lower=2)
    ModelGraphs(resolve_model(model)).terms()
    references = weakref.ref(model), weakref.ref(resolve_model(model))
    del model
    # The first collection frees the model, and with it the entry that holds the copy.
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.exhaustive
def test_forward_draws_stay_between_fractional_bounds():
    model = geometric_model(lower=2.5, upper=4.5)
    draws = lj.sample_prior_predictive(2000, model=model, random_seed=1).prior["cut"].values
    assert set(draws.ravel()) == {3, 4}
    # Four standard errors of a share.
    assert (draws == 3).mean() == pytest.approx(1 / 1.7, abs=0.045)
