"""Censored and truncated densities and their gradients far out, beside mpmath's."""

from pathlib import Path

import mpmath as mp
import numpy as np
import pymc as pm
import pytest

from leapjet.model.passes.tails.families import KNOWN
from tests.model.passes.tails.oracle import assert_density


def gamma_cdf(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def beta_cdf(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def t_cdf(t, a, b):
    return beta_cdf(a, b, (1 + t / mp.sqrt(a + b + t * t)) / 2)


def wald_cdf(x, mu, lam):
    root = mp.sqrt(lam / x)
    return mp.ncdf(root * (x / mu - 1)) + mp.exp(2 * lam / mu) * mp.ncdf(-root * (x / mu + 1))


def ex_gaussian_cdf(x, mu, sigma, nu):
    z, k = (x - mu) / sigma, sigma / nu
    return mp.ncdf(z) - mp.exp(k * k / 2 - k * z) * mp.ncdf(z - k)


PLACE = {"mu": 0.5, "sigma": 2.0}
SHAPES = {"alpha": 2.0, "beta": 3.0}
# The parameters, points from one far tail to the other, and the CDF.
CASES = {
    "Weibull": (SHAPES, [1e-15, 2, 90], lambda x, a, b: -mp.expm1(-((x / b) ** a))),
    "Gamma": (SHAPES, [1e-15, 1, 270], lambda x, a, b: gamma_cdf(a, b * x)),
    "Poisson": ({"mu": 800.0}, [1, 790, 2200], lambda k, mu: 1 - gamma_cdf(k + 1, mu)),
    "StudentT": (
        {"nu": 4.0, **PLACE},
        [-1e12, 0.5, 1e12],
        lambda x, nu, m, s: t_cdf((x - m) / s, nu / 2, nu / 2),
    ),
    "SkewStudentT": (
        {"a": 2.0, "b": 3.5, **PLACE},
        [-1e12, 1, 1e12],
        lambda x, a, b, m, s: t_cdf((x - m) / s, a, b),
    ),
    "Normal": (PLACE, [-80, 0.5, 80], mp.ncdf),
    "LogNormal": (PLACE, [1e-15, 1, 1e15], lambda x, m, s: mp.ncdf(mp.log(x), m, s)),
    "HalfNormal": ({"sigma": 2.0}, [1e-20, 1, 80], lambda x, s: 2 * mp.ncdf(x / s) - 1),
    "Moyal": (PLACE, [-14, 1, 300], lambda x, m, s: 2 * mp.ncdf(-mp.exp((m - x) / s / 2))),
    "Wald": ({"mu": 2.0, "lam": 3.0}, [0.002, 2, 2000], wald_cdf),
    "ExGaussian": ({**PLACE, "nu": 1.5}, [-80, 1, 1200], ex_gaussian_cdf),
    "Logistic": (
        {"mu": 0.5, "s": 2.0},
        [-1600, 0.5, 1600],
        lambda x, m, s: mp.sigmoid((x - m) / s),
    ),
    "Laplace": (
        {"mu": 0.5, "b": 2.0},
        [-1600, 1, 1600],
        lambda x, m, b: mp.exp((x - m) / b) / 2 if x < m else 1 - mp.exp((m - x) / b) / 2,
    ),
    "Cauchy": (SHAPES, [-1e17, 2, 1e17], lambda x, a, b: 0.5 + mp.atan((x - a) / b) / mp.pi),
    "HalfCauchy": ({"beta": 2.0}, [1e-17, 2, 1e17], lambda x, b: 2 * mp.atan(x / b) / mp.pi),
    "Exponential": ({"lam": 2.0}, [1e-20, 1, 400], lambda x, lam: -mp.expm1(-lam * x)),
    "Gumbel": (
        {"mu": 0.5, "beta": 2.0},
        [-13, 1, 1600],
        lambda x, m, b: mp.exp(-mp.exp((m - x) / b)),
    ),
    "Pareto": ({"alpha": 30.0, "m": 2.0}, [2.01, 3, 1e12], lambda x, a, m: 1 - (m / x) ** a),
    "InverseGamma": (SHAPES, [0.004, 1, 1e12], lambda x, a, b: 1 - gamma_cdf(a, b / x)),
    "Beta": ({"alpha": 40.0, "beta": 90.0}, [1e-9, 0.3, 0.9999], lambda x, a, b: beta_cdf(a, b, x)),
    "Kumaraswamy": (
        {"a": 40.0, "b": 90.0},
        [1e-9, 0.9, 0.9999],
        lambda x, a, b: 1 - (1 - x**a) ** b,
    ),
    "Uniform": ({"lower": 0.0, "upper": 2.0}, [1e-9, 1, 1.999], lambda x, a, b: (x - a) / (b - a)),
    "Triangular": (
        {"lower": 0.0, "c": 1.0, "upper": 3.0},
        [1e-9, 2, 2.999],
        lambda x, a, c, b: (
            (x - a) ** 2 / (b - a) / (c - a) if x < c else 1 - (b - x) ** 2 / (b - a) / (b - c)
        ),
    ),
    "Geometric": ({"p": 0.3}, [2, 5, 2200], lambda k, p: 1 - (1 - p) ** k),
    "DiscreteWeibull": (
        {"q": 0.5, "beta": 2.0},
        [1, 3, 34],
        lambda k, q, b: 1 - q ** ((k + 1) ** b),
    ),
    "NegativeBinomial": ({"n": 3.0, "p": 0.5}, [1, 4, 1200], lambda k, n, p: beta_cdf(n, k + 1, p)),
}
QUICK = ("Weibull", "Gamma")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in CASES]
)
@pytest.mark.quick_every(2)
def test_both_tails_of_a_censored_variable_are_right(name):
    point, xs, cdf = CASES[name]
    family = getattr(pm, name)
    shift = int(issubclass(family, pm.Discrete))
    with pm.Model() as model:
        base = family.dist(**{key: pm.Flat(key) for key in point})
        lower, upper = np.r_[xs, [-np.inf] * 3], np.r_[[np.inf] * 3, xs]
        pm.Censored("y", base, lower=lower, upper=upper, observed=xs + xs)

    def log_density(*parameters):
        below = [cdf(mp.mpf(x), *parameters) for x in xs]
        before = [cdf(mp.mpf(x) - 1, *parameters) for x in xs] if shift else below
        return mp.log(mp.fprod(below) * mp.fprod(1 - p for p in before))

    assert_density(model, point, log_density, 450, single=True)


@pytest.mark.parametrize("name", ["Logistic", "Normal"])
def test_an_interval_may_lie_wholly_in_either_tail(name):
    point, (left, _, right), cdf = CASES[name]
    xs = np.array([left, right], float)
    with pm.Model() as model:
        base = getattr(pm, name).dist(**{key: pm.Flat(key) for key in point})
        pm.Truncated("y", base, lower=xs - 1, upper=xs + 1, observed=xs)

    def log_density(*parameters):
        def mass(x, width):
            return cdf(x + width, *parameters) - cdf(x - width, *parameters)

        width = mp.mpf("1e-30")
        return sum(mp.log(mass(x, width) / (2 * width) / mass(x, 1)) for x in map(mp.mpf, xs))

    assert_density(model, point, log_density, 450, single=True)


def test_a_survival_in_a_potential_is_right():
    with pm.Model() as model:
        life = pm.Weibull.dist(2.5, pm.math.exp(pm.Flat("log_scale")))
        pm.Potential("alive", pm.logccdf(life, 450.0))
    assert_density(model, {"log_scale": 0.0}, lambda s: -((450 / mp.exp(s)) ** 2.5), single=True)


@pytest.mark.exhaustive
def test_a_survival_that_is_a_sum_is_right():
    with pm.Model() as model:
        base = pm.BetaBinomial.dist(pm.Flat("a"), 90, 200)
        pm.Censored("y", base, lower=None, upper=190, observed=190)

    def log_density(a):
        terms = (mp.binomial(200, k) * mp.beta(k + a, 290 - k) for k in range(190, 201))
        return mp.log(sum(terms) / mp.beta(a, 90))

    assert_density(model, {"a": 0.3}, log_density, single=True)


def test_every_log_cdf_of_pymc_is_replaced_or_documented():
    page = (Path(__file__).parents[4] / "docs" / "differences.md").read_text()
    replaced = {builder for builder, _ in KNOWN}
    kinds = {name: kind for name, kind in vars(pm.distributions).items() if isinstance(kind, type)}
    logcdfs = {name: kind.logcdf for name, kind in kinds.items() if hasattr(kind, "logcdf")}
    assert "Normal" in logcdfs
    others = [name for name, logcdf in logcdfs.items() if logcdf not in replaced]
    assert [name for name in others if f"`{name}`" not in page] == []
