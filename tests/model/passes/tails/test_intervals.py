"""Truncation to an interval in either far tail, and the censoring of counts, beside mpmath."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytest

from tests.model.passes.tails.oracle import assert_density, normal_mass
from tests.model.passes.tails.test_sweep import CASES, beta_cdf

slow = pytest.mark.exhaustive
LAWS = CASES | {
    "Binomial": ({"p": 0.5}, [1, 600, 1198], lambda k, p: beta_cdf(1200 - k, k + 1, 1 - p)),
}


def count_cdf(name, k, *parameters):
    if k < (name == "Geometric"):
        return mp.mpf(0)
    is_all = k == np.inf or (name == "Binomial" and k >= 1200)
    return mp.mpf(1) if is_all else LAWS[name][2](mp.mpf(k), *parameters)


def base_of(name):
    known = {"n": 1200} if name == "Binomial" else {}
    return getattr(pm, name).dist(**known, **{key: pm.Flat(key) for key in LAWS[name][0]})


@slow
@pytest.mark.parametrize("name", ["Gamma", "Exponential", "Weibull", "LogNormal", "StudentT"])
def test_a_continuous_interval_may_lie_wholly_in_either_tail(name):
    point, (left, _, right), cdf = LAWS[name]
    xs = np.array([left, right], float)
    lower, upper = xs - abs(xs) / 100, xs + abs(xs) / 100
    with pm.Model() as model:
        pm.Truncated("y", base_of(name), lower=lower, upper=upper, observed=xs)

    def log_density(*parameters):
        def mass(start, end):
            return cdf(mp.mpf(end), *parameters) - cdf(mp.mpf(start), *parameters)

        width = mp.mpf("1e-45")
        rows = zip(map(mp.mpf, xs), lower, upper, strict=True)
        return sum(mp.log(mass(x, x + width) / width / mass(a, b)) for x, a, b in rows)

    assert_density(model, point, log_density, digits=150 if name == "StudentT" else 500)


@slow
@pytest.mark.parametrize("name", ["Binomial", "Poisson", "NegativeBinomial", "Geometric"])
def test_a_count_may_be_truncated_in_either_tail_on_one_side_or_both(name):
    point, (left, _, right), _ = LAWS[name]
    ks = np.array([left, right])
    bounds = [(ks - 1, ks + 2), (ks, None), (None, ks + 1)]
    with pm.Model() as model:
        base = base_of(name)
        for i, (lower, upper) in enumerate(bounds):
            pm.Truncated(f"y{i}", base, lower=lower, upper=upper, observed=ks)

    def log_density(*parameters):
        def mass(first, last):
            return count_cdf(name, last, *parameters) - count_cdf(name, first - 1, *parameters)

        wholes = (mass(k - 1, k + 2) * mass(k, np.inf) * mass(0, k + 1) for k in ks.tolist())
        return mp.log(mp.fprod(mass(k, k) ** 3 for k in ks.tolist()) / mp.fprod(wholes))

    assert_density(model, point, log_density, digits=500)


@slow
def test_a_binomial_may_be_censored_in_either_tail_and_at_its_ends():
    ks = [0, 1, 1198, 1200]
    with pm.Model() as model:
        lower, upper = np.r_[ks, [-1] * 4], np.r_[[1201] * 4, ks]
        pm.Censored("y", base_of("Binomial"), lower, upper, observed=ks + ks)

    def log_density(p):
        tails = (count_cdf("Binomial", k, p) * (1 - count_cdf("Binomial", k - 1, p)) for k in ks)
        return mp.log(mp.fprod(tails))

    assert_density(model, {"p": 0.45}, log_density, digits=500)


@slow
def test_a_saturated_bernoulli_may_be_censored_and_truncated():
    with pm.Model() as model:
        base = pm.Bernoulli.dist(logit_p=pm.Flat("x"))
        pm.Censored("capped", base, [0, 1, -1, -1], [2, 2, 0, 1], observed=[0, 1, 0, 1])
        pm.Truncated("cut", base, [0, 1, 0], [0, 1, 1], observed=[0, 1, 1])
    for logit in (-800.0, 800.0):
        assert_density(model, {"x": logit}, lambda x: mp.log(mp.sigmoid(-x) * mp.sigmoid(x) ** 2))


@slow
@pytest.mark.parametrize(("below", "above"), [(1, 1), (1, None), (None, 1)])
def test_a_truncated_normal_is_right_in_either_tail(below, above):
    xs = np.array([-2000.0, -80.0, 0.3, 81.0, 2001.0])
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.Flat("sigma")
        lower, upper = below and xs - below, above and xs + above
        pm.TruncatedNormal("y", mu, sigma, lower=lower, upper=upper, observed=xs)

    def log_density(mu, sigma):
        def mass(x):
            start, end = x - (below or mp.inf), x + (above or mp.inf)
            return normal_mass((start - mu) / sigma, (end - mu) / sigma)

        return sum(mp.log(mp.npdf(x, mu, sigma) / mass(x)) for x in map(mp.mpf, xs))

    assert_density(model, {"mu": 0.5, "sigma": 2.0}, log_density)


def truncated(mu, lower, upper, size=None):
    return pm.Truncated.dist(pm.Poisson.dist(mu), lower, upper, size=size)


WAYS = {
    "observed": lambda mu, a, b: pm.Truncated("y", pm.Poisson.dist(mu), a, b, observed=[3, 5]),
    "data": lambda mu, a, b: WAYS["observed"](mu, pm.Data("a", np.float32([a, a])), b),
    "potential": lambda mu, a, b: pm.Potential("y", pm.logp(truncated(mu, a, b), [3, 5])),
    "custom": lambda mu, a, b: pm.CustomDist(
        "y", mu, dist=lambda mu, size: truncated(mu, a, b, size), observed=[3, 5]
    ),
}


@pytest.mark.parametrize(
    ("way", "upper"),
    [
        ("observed", 6.5),
        *(pytest.param(way, None, marks=slow) for way in WAYS if way != "observed"),
    ],
)
def test_fractional_bounds_keep_the_counts_between_them(way, upper):
    with pm.Model() as model:
        WAYS[way](pm.Flat("mu"), 2.5, upper)

    def log_density(mu):
        masses = [mp.exp(-mu) * mu**k / mp.factorial(k) for k in range(7)]
        whole = sum(masses[3:]) if upper else 1 - sum(masses[:3])
        return mp.log(masses[3] * masses[5] / whole**2)

    assert_density(model, {"mu": 2.0}, log_density)


@slow
def test_a_custom_distribution_may_be_built_from_censored_and_truncated_parts():
    def capped(scale, size):
        return pm.Censored.dist(pm.Weibull.dist(2, scale), None, 90.0, size=size)

    def late(scale, size):
        return 3 + pm.Truncated.dist(pm.Weibull.dist(2, scale), 100, 101, size=size)

    with pm.Model() as model:
        scale = pm.Flat("scale")
        pm.CustomDist("capped", scale, dist=capped, observed=[90.0])
        pm.CustomDist("late", scale, dist=late, observed=[103.5])

    def log_density(scale):
        def survival(x):
            return mp.exp(-((x / scale) ** 2))

        density = 201 / scale**2 * survival(100.5)
        return mp.log(survival(90) * density / (survival(100) - survival(101)))

    assert_density(model, {"scale": 2.0}, log_density)
