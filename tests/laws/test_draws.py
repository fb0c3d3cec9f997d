"""Truncated draws lie between their bounds, and are uniform under the family's own CDF."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import strategies as st
from scipy import stats

import leapjet as lj
from tests.laws.law import law

# Each with points from far in its left tail to far in its right one.
FAMILIES = {
    "Normal": (lambda: pm.Normal.dist(1, 2), stats.norm(1, 2), [-70, -20, 0, 3, 25, 70]),
    "Exponential": (lambda: pm.Exponential.dist(2), stats.expon(0, 0.5), [1e-30, 0.1, 1, 25, 300]),
    "Weibull": (lambda: pm.Weibull.dist(4, 20), stats.weibull_min(4, 0, 20), [1e-6, 9, 25, 50, 90]),
    "Gamma": (lambda: pm.Gamma.dist(3, 2), stats.gamma(3, 0, 0.5), [1e-20, 0.5, 3, 30, 300]),
    "LogNormal": (lambda: pm.LogNormal.dist(0, 1), stats.lognorm(1), [1e-12, 1e-4, 1, 1e4, 1e12]),
    "Logistic": (lambda: pm.Logistic.dist(0, 1), stats.logistic(), [-500, -40, 0, 40, 500]),
    "StudentT": (lambda: pm.StudentT.dist(30), stats.t(30), [-1e4, -20, 0, 1, 20, 1e4]),
    "Beta": (lambda: pm.Beta.dist(30, 60), stats.beta(30, 60), [1e-4, 0.02, 0.3, 0.8, 0.99]),
    "Gumbel": (lambda: pm.Gumbel.dist(0, 1), stats.gumbel_r(), [-6, -3.5, 0, 45, 400]),
    "Wald": (lambda: pm.Wald.dist(2, 3), stats.invgauss(2 / 3, 0, 3), [0.01, 0.05, 2, 100, 900]),
    "Poisson": (lambda: pm.Poisson.dist(60), stats.poisson(60), [1.5, 9, 55, 70.5, 140, 300]),
    "rare Poisson": (lambda: pm.Poisson.dist(1e-5), stats.poisson(1e-5), [0.5, 2, 4, 20]),
    "Binomial": (
        lambda: pm.Binomial.dist(200, 0.3),
        stats.binom(200, 0.3),
        [2, 15.5, 60, 120, 190],
    ),
    "Geometric": (lambda: pm.Geometric.dist(0.3), stats.geom(0.3), [1, 2.5, 9, 150, 1500]),
    "NegativeBinomial": (
        lambda: pm.NegativeBinomial.dist(mu=3, alpha=2),
        stats.nbinom(2, 0.4),
        [0.5, 3, 10.5, 100, 900],
    ),
}


@st.composite
def truncations(draw):
    family = draw(st.sampled_from(list(FAMILIES)))
    points = [-np.inf, *FAMILIES[family][2], np.inf]
    first = draw(st.integers(0, len(points) - 2))
    last = draw(st.integers(first + 1, len(points) - 1 - (first == 0)))
    return family, points[first], points[last]


def assert_truncated(y, reference, lower, upper):
    assert ((y >= lower) & (y <= upper) & np.isfinite(y)).all()
    is_count = hasattr(reference, "pmf")
    start = np.ceil(lower) - 1 if is_count else lower
    # The smaller tail keeps its digits.
    tail = reference.cdf if reference.cdf(start) < 0.5 else reference.sf
    share = np.random.default_rng(0).uniform(size=len(y)) * is_count
    levels = (1 - share) * tail(y) + share * tail(y - 1)
    uniform = (levels - tail(start)) / (tail(upper) - tail(start))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-6


def prior(seed, draws=1000):
    drawn = lj.sample_prior_predictive(draws, var_names=["y"], random_seed=seed, progressbar=False)
    return drawn.prior["y"].values.ravel()


@law(4, 350, case=truncations(), is_nested=st.booleans(), seed=st.integers(0, 2**16))
def test_truncated_draws_follow_the_cdf_anywhere_in_a_tail(case, is_nested, seed):
    family, lower, upper = case
    build, reference, _ = FAMILIES[family]
    bounds = [None if np.isinf(bound) else bound for bound in (lower, upper)]
    with pm.Model():
        if is_nested:
            pm.CustomDist("y", dist=lambda size: pm.Truncated.dist(build(), *bounds, size=size))
        else:
            pm.Truncated("y", build(), *bounds)
        assert_truncated(prior(seed), reference, lower, upper)


@pytest.mark.exhaustive
def test_each_row_of_a_hurdle_has_its_own_rate():
    rates = np.array([1e-200, 1e-6, 0.4, 30])
    with pm.Model():
        pm.HurdleNegativeBinomial("y", psi=1.0, mu=pm.Data("rates", rates), alpha=2)
        y = prior(0).reshape(-1, 4)
    for column, rate in zip(y.T[1:], rates[1:], strict=True):
        assert_truncated(column, stats.nbinom(2, 2 / (2 + rate)), 1, np.inf)
    assert (y[:, 0] == 1).all()


def test_bounds_without_probability_between_them_are_named():
    with pm.Model(), pytest.raises(lj.LeapjetError, match="Cannot draw 'y': it needs bounds"):
        pm.Truncated("y", pm.Exponential.dist(1), -3, -1)
        prior(0)


@pytest.mark.parametrize("eta", [0.5, 3])
def test_every_correlation_of_an_lkj_matrix_has_its_beta_distribution(eta):
    with pm.Model():
        factor = pm.LKJCorr("factor", 4, eta)
        pm.Deterministic("y", (factor @ factor.T)[np.tril_indices(4, -1)])
        y = prior(0, 4000).reshape(-1, 6)
    for column in y.T:
        assert stats.kstest((column + 1) / 2, stats.beta(eta + 1, eta + 1).cdf).pvalue > 1e-4
