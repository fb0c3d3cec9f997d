"""Truncated and censored counts are sampled as counts."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import leapjet as lj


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
