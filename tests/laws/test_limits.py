"""A family has mpmath's density and gradient all the way to its limit, and its draws follow it."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import strategies as st
from scipy import stats

import leapjet as lj
from tests.laws.law import law

G = mp.loggamma


def student(x, c, size=1):
    return (
        G((c + size) / 2)
        - G(c / 2)
        - size * mp.log(c * mp.pi) / 2
        - (c + size) / 2 * mp.log1p(x / c)
    )


def dirichlet(x, a):
    return G(sum(a)) + sum((each - 1) * mp.log(v) - G(each) for v, each in zip(x, a, strict=True))


def polya(k, a):
    parts = (G(each + n) - G(each) - G(n + 1) for n, each in zip(k, a, strict=True))
    return G(sum(k) + 1) + G(sum(a)) - G(sum(a) + sum(k)) + sum(parts)


def gamma(x, a, rate):
    return a * mp.log(rate * x) - rate * x - G(a) - mp.log(x)


def negative_binomial(k, c):
    return G(k + c) - G(c) - G(k + 1) + c * mp.log(c / (c + 8)) + k * mp.log(8 / (c + 8))


def skew_t(x, a, b):
    s = x / mp.sqrt(a + b + x * x)
    return dirichlet([(1 + s) / 2, (1 - s) / 2], [a, b]) + mp.log(
        (1 - s * s) ** 1.5 / mp.sqrt(a + b) / 2
    )


def ex_gaussian(x, c):
    return mp.log(c) + c * c / 2 - c * x + mp.log(mp.ncdf(x - c))


def wishart(x, c):
    """Of a diagonal matrix [x, x] under the scale I / c."""
    normaliser = mp.log(mp.pi) / 2 + G(c / 2) + G((c - 1) / 2)
    return (c - 3) * mp.log(x) - c * x + c * mp.log(c / 2) - normaliser


def lkj(r, c):
    return G(c + 0.5) - G(c) - mp.log(mp.pi) / 2 + (c - 1) * mp.log1p(-r * r)


def hypergeometric(k, c):
    good, total = mp.floor(c), 4 * mp.floor(c)
    return mp.log(mp.binomial(good, k) * mp.binomial(total - good, 9 - k) / mp.binomial(total, 9))


def usual(z, c):
    return z


def count(z, c):
    return int(abs(z) * 3)


def near(centre):
    """A value within a few standard deviations of a peak whose width goes as 1 / sqrt(c)."""
    return lambda z, c: centre + np.round(z / 8 / np.sqrt(c) * 2.0**50) / 2.0**50


def observe(dist, value):
    pm.modelcontext(None).register_rv(dist, "y", observed=value)


# For a shape c: the observation, the model, and the exact log density.
FAMILIES = {
    "StudentT": (
        usual,
        lambda x, c: observe(pm.StudentT.dist(c), x),
        lambda x, c: student(x * x, c),
    ),
    "HalfStudentT": (
        lambda z, c: abs(z),
        lambda x, c: observe(pm.HalfStudentT.dist(c), x),
        lambda x, c: mp.log(2) + student(x * x, c),
    ),
    "MvStudentT": (
        usual,
        lambda x, c: observe(pm.MvStudentT.dist(c, mu=0, scale=np.eye(3)), [x, 0, 1]),
        lambda x, c: student(x * x + 1, c, 3),
    ),
    "SkewStudentT": (
        usual,
        lambda x, c: observe(pm.SkewStudentT.dist(c, c), x),
        lambda x, c: skew_t(x, c, c),
    ),
    "ExGaussian": (usual, lambda x, c: observe(pm.ExGaussian.dist(0, 1, nu=1 / c), x), ex_gaussian),
    "Beta": (
        near(0.5),
        lambda x, c: observe(pm.Beta.dist(c, c), x),
        lambda x, c: dirichlet([x, 1 - x], [c, c]),
    ),
    "Beta with one shape": (
        lambda z, c: (1 + abs(z)) / (c + 10),
        lambda x, c: observe(pm.Beta.dist(2.5, c), x),
        lambda x, c: dirichlet([x, 1 - x], [2.5, c]),
    ),
    "Dirichlet": (
        lambda z, c: near(0.25)(z / 2, c),
        lambda x, c: observe(pm.Dirichlet.dist(c * np.array([1, 1, 2])), [x, 0.25, 0.75 - x]),
        lambda x, c: dirichlet([x, 0.25, 0.75 - x], [c, c, 2 * c]),
    ),
    "Gamma": (near(1), lambda x, c: observe(pm.Gamma.dist(c, c), x), lambda x, c: gamma(x, c, c)),
    "InverseGamma": (
        near(1),
        lambda x, c: observe(pm.InverseGamma.dist(c, c), x),
        lambda x, c: gamma(1 / x, c, c) - 2 * mp.log(x),
    ),
    "VonMises": (
        near(0),
        lambda x, c: observe(pm.VonMises.dist(0, c), x),
        lambda x, c: c * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, c)),
    ),
    "Wishart": (
        near(1),
        lambda x, c: observe(pm.Wishart.dist(nu=c + 2, V=np.eye(2) / (c + 2)), x * np.eye(2)),
        lambda x, c: wishart(x, c + 2),
    ),
    "LKJCorr": (
        near(0),
        lambda r, c: observe(pm.LKJCorr.dist(2, c), [[1, 0], [r, np.sqrt(1 - r * r)]]),
        lkj,
    ),
    "BetaBinomial": (
        count,
        lambda k, c: observe(pm.BetaBinomial.dist(0.25 * c, 0.75 * c, 40), k),
        lambda k, c: polya([k, 40 - k], [c / 4, 3 * c / 4]),
    ),
    "DirichletMultinomial": (
        count,
        lambda k, c: observe(pm.DirichletMultinomial.dist(20, c * np.arange(1, 4)), [k, 7, 13 - k]),
        lambda k, c: polya([k, 7, 13 - k], [c, 2 * c, 3 * c]),
    ),
    "NegativeBinomial": (
        count,
        lambda k, c: observe(pm.NegativeBinomial.dist(mu=8, alpha=c), k),
        negative_binomial,
    ),
    "NegativeBinomial by its probability": (
        count,
        lambda k, c: observe(pm.NegativeBinomial.dist(n=c, p=c / (c + 8)), k),
        negative_binomial,
    ),
    "a user's own": (
        count,
        lambda k, c: pm.Potential("y", pt.special.betaln(2.5, c + k) - pt.special.betaln(2.5, c)),
        lambda k, c: G(c + k) - G(c + k + 2.5) - G(c) + G(c + 2.5),
    ),
    "the CDF of StudentT": (
        usual,
        lambda x, c: pm.Potential("y", pm.logcdf(pm.StudentT.dist(c), x)),
        lambda x, c: mp.log(0.5 + mp.quad(lambda t: mp.exp(student(t * t, c)), [0, x])),
    ),
    "the CDF of NegativeBinomial": (
        count,
        lambda k, c: pm.Potential("y", pm.logcdf(pm.NegativeBinomial.dist(mu=8, alpha=c), k)),
        lambda k, c: mp.log(sum(mp.exp(negative_binomial(i, c)) for i in range(int(k) + 1))),
    ),
    "the CDF of BetaBinomial": (
        count,
        lambda k, c: pm.Potential("y", pm.logcdf(pm.BetaBinomial.dist(c, 3 * c, 40), k)),
        lambda k, c: mp.log(sum(mp.exp(polya([i, 40 - i], [c, 3 * c])) for i in range(int(k) + 1))),
    ),
    "a normal truncated to a sliver": (
        lambda z, c: 1.5 + z / 8,
        lambda x, c: observe(pm.TruncatedNormal.dist(0, c, lower=1, upper=2), x),
        lambda x, c: mp.log(mp.npdf(x, 0, c) / (mp.ncdf(2, 0, c) - mp.ncdf(1, 0, c))),
    ),
    "a Cauchy truncated to a sliver": (
        lambda z, c: 1.5 + z / 8,
        lambda x, c: observe(pm.Truncated.dist(pm.Cauchy.dist(0, c), 1, 2), x),
        lambda x, c: mp.log(c / (c * c + x * x) / (mp.atan(2 / c) - mp.atan(1 / c))),
    ),
}


def assert_exact(family, log_c, z):
    value, build, exact = FAMILIES[family]
    x = value(z, np.exp(log_c))
    with pm.Model() as model:
        build(x, pt.exp(pm.Flat("log_c")))
    logp, slopes = lj.compile(model).logp_and_grad({"log_c": np.float64(log_c)})
    with mp.workdps(120):
        step = mp.mpf(10) ** -30
        right, ahead = (exact(mp.mpf(x), mp.exp(log_c + h)) for h in (0, step))
        expected = [float(right), float((ahead - right) / step)]
    # A value next to a narrow peak is itself rounded by 1e-16 sqrt(c) of the peak's width.
    slack = 1e-8 + 1e-14 * np.exp(log_c / 2) * (value not in (usual, count))
    np.testing.assert_allclose([logp, slopes["log_c"]], expected, rtol=1e-8, atol=slack)


# At a shape of exactly 1, PyMC's Beta leaves a term out of its gradient, which no posterior sees.
@law(4, 500, family=st.sampled_from(list(FAMILIES)), log_c=st.floats(1e-9, 46), z=st.floats(-3, 3))
def test_a_family_is_exact_on_the_way_to_its_limit(family, log_c, z):
    assert_exact(family, log_c, z)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_every(3)
def test_every_family_is_exact_at_a_shape_of_1e18(family):
    assert_exact(family, 41.5, 1.3)


@pytest.mark.parametrize("size", [10**6, 10**12, 10**17])
def test_counts_out_of_a_huge_number_tend_to_their_limits(size):
    with pm.Model() as model:
        pm.Binomial("few", size, pt.exp(pm.Flat("log_mean")) / size, observed=3)
        pm.HyperGeometric("drawn", 4 * size, size, 9, observed=3)
    logp = lj.compile(model).logp({"log_mean": 1.0})
    with mp.workdps(60):
        p = mp.e / size
        few = mp.log(mp.binomial(size, 3) * p**3 * (1 - p) ** (size - 3))
        np.testing.assert_allclose(logp, float(few + hypergeometric(3, size)), rtol=1e-8)


LIMITS = {
    "StudentT": (lambda c: pm.StudentT.dist(c), stats.norm()),
    "SkewStudentT": (lambda c: pm.SkewStudentT.dist(c, c), stats.norm()),
    "truncated StudentT": (
        lambda c: pm.Truncated.dist(pm.StudentT.dist(c), lower=1),
        stats.truncnorm(1, np.inf),
    ),
    "Gamma": (lambda c: (pm.Gamma.dist(c, c) - 1) * np.sqrt(c), stats.norm()),
    "Beta": (lambda c: (pm.Beta.dist(c, c) - 0.5) * np.sqrt(8 * c), stats.norm()),
    "NegativeBinomial": (lambda c: pm.NegativeBinomial.dist(mu=8, alpha=c), stats.poisson(8)),
    "ZeroInflatedNegativeBinomial": (
        lambda c: pm.ZeroInflatedNegativeBinomial.dist(1.0, mu=8, alpha=c),
        stats.poisson(8),
    ),
    "HurdleNegativeBinomial": (
        lambda c: pm.HurdleNegativeBinomial.dist(1.0, mu=30, alpha=c),
        stats.poisson(30),
    ),
    "BetaBinomial": (lambda c: pm.BetaBinomial.dist(c, 3 * c, 40), stats.binom(40, 0.25)),
    "DirichletMultinomial": (
        lambda c: pm.DirichletMultinomial.dist(40, [c, 3 * c])[0],
        stats.binom(40, 0.25),
    ),
    "LKJCorr": (lambda c: pm.LKJCorr.dist(3, c)[2, 0] * np.sqrt(2 * c), stats.norm()),
}


@law(2, 50, family=st.sampled_from(list(LIMITS)), power=st.integers(8, 20))
def test_draws_near_a_limit_are_the_limits(family, power):
    build, limit = LIMITS[family]
    with pm.Model():
        pm.Deterministic("y", build(10.0**power))
        y = lj.sample_prior_predictive(2000, random_seed=power, progressbar=False).prior["y"]
    y = y.values.ravel()
    mass = limit.pmf(y) if hasattr(limit, "pmf") else 0
    uniform = limit.cdf(y) - mass * np.random.default_rng(0).uniform(size=len(y))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-5
