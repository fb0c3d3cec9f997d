"""Each scalar random variable, its CDF, and rows of ordinary and extreme parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pymc.distributions import continuous as pm
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.tensor.random import basic as pt
from scipy import special, stats

from leapjet.lowering.random import IMPROPER

# These have no draws, or draw by a Python function.
NO_SAMPLER = (*IMPROPER, CustomDistRV, SimulatorRV)

inf = np.inf


class Case(NamedTuple):
    op: Any
    cdf: Callable
    rows: list[tuple]
    float64_rows: tuple[tuple, ...] = ()


def _triangular(x, left, mode, right):
    return stats.triang.cdf(x, (mode - left) / (right - left), left, right - left)


def _truncated_normal(x, loc, scale, lower, upper):
    return stats.truncnorm.cdf(x, (lower - loc) / scale, (upper - loc) / scale, loc, scale)


def _von_mises(x, mu, kappa):
    kappa = max(kappa, 1e-12)
    return stats.vonmises.cdf(x - mu, kappa) - stats.vonmises.cdf(-np.pi - mu, kappa)


def _wald(x, mean, lam, shift=0):
    return stats.invgauss.cdf(x, mean / lam, shift, lam)


def _hypergeometric(x, good, bad, n):
    mean = n * good // (good + bad)
    if mean < 1e5:
        return stats.hypergeom.cdf(x, good + bad, good, n)
    # With a standard deviation in the thousands, the normal CDF is off by less than 1e-4.
    law = stats.hypergeom(float(good + bad), float(good), float(n))
    return stats.norm.cdf(x + 0.5, law.mean(), law.std())


def _beta_binomial(x, n, a, b):
    if n < 1e6:
        return np.cumsum(stats.betabinom.pmf(np.arange(-1, n + 1), n, a, b))[x + 1]
    # The binomial's share of the variance is about 1 / n.
    return stats.beta.cdf(x / n, a, b)


def _poisson(x, rate):
    if rate < 1e8:
        return stats.poisson.cdf(x, rate)
    # The normal CDF is off by 0.07 / sqrt(rate) at most.
    return stats.norm.cdf((x - int(rate) + 0.5) / np.sqrt(rate))


def _integers(x, low, high):
    return (x.astype(object) + 1 - low).astype(float).clip(0) / (high - low)


def _polya_gamma(x, h, z):
    """The density's alternating series of inverse Gaussians (Polson et al. 2013), integrated."""
    if h > 10:
        weights = 1 / (2 * np.pi**2 * (np.arange(10**5) + 0.5) ** 2 + z**2 / 2)
        mean, variance, third = (h * np.sum(weights**k) for k in (1, 2, 3))
        return stats.pearson3.cdf(x, 2 * third / variance**1.5, mean, variance**0.5)
    n, z = np.arange(200)[:, None], abs(z)
    level, root = n + h / 2, np.sqrt(x)
    passage = special.ndtr(z * root - level / root) + np.exp(
        2 * level * z + special.log_ndtr(-z * root - level / root)
    )
    weights = special.binom(n + h - 1, n) * (-1.0) ** n * np.exp(-n * z)
    return (1 + np.exp(-z)) ** h * (weights * passage).sum(axis=0)


_LOC_SCALE = [(0, 1), (-3, 0.1), (1e6, 1e5), (0, 1e-20)]
_BETA = [(2, 3), (0.5, 0.5), (1, 1), (1e-3, 2e-3), (0.01, 50), (1e6, 3e6)]
_COUNT_MEANS = [0, 1e-3, 0.7, 4, 9.99, 10, 10.5, 37.2, 1e4, 1e7, 1e9]

CASES = [
    Case(pt.uniform, lambda x, a, b: stats.uniform.cdf(x, a, b - a), [(0, 1), (-1e30, 1e20)]),
    Case(pt.triangular, _triangular, [(0, 1, 4), (-1, -1, 1), (2, 3, 3)]),
    Case(pt.normal, stats.norm.cdf, _LOC_SCALE),
    Case(pt.halfnormal, stats.halfnorm.cdf, _LOC_SCALE),
    Case(pt.gumbel, stats.gumbel_r.cdf, _LOC_SCALE),
    Case(pt.laplace, stats.laplace.cdf, _LOC_SCALE),
    Case(pt.logistic, stats.logistic.cdf, _LOC_SCALE),
    Case(pt.cauchy, stats.cauchy.cdf, _LOC_SCALE),
    Case(pt.halfcauchy, stats.halfcauchy.cdf, _LOC_SCALE),
    Case(pm.MoyalRV(), stats.moyal.cdf, _LOC_SCALE),
    Case(pt.lognormal, lambda x, m, s: stats.lognorm.cdf(x, s, 0, np.exp(m)), [(1, 0.5), (-9, 9)]),
    Case(pt.exponential, lambda x, s: stats.expon.cdf(x, 0, s), [(2,), (1e-20,), (1e20,)]),
    Case(pt.truncexpon, stats.truncexpon.cdf, [(2, 1, 3), (1e-12, 0, 1), (1e4, 0, 1)]),
    Case(pt.weibull, stats.weibull_min.cdf, [(0.1,), (1.5,), (200,)]),
    Case(pt.pareto, lambda x, b, s: stats.pareto.cdf(x, b, 0, s), [(3, 2), (0.3, 1), (200, 5)]),
    Case(
        pm.SkewNormalRV(),
        lambda x, m, s, a: stats.skewnorm.cdf(x, a, m, s),
        [(1, 2, 3), (0, 1, -0.5), (0, 1, 0), (0, 1, 1e4)],
    ),
    Case(pm.RiceRV(), lambda x, b, s: stats.rice.cdf(x, b, 0, s), [(0, 1), (2, 3), (100, 0.1)]),
    Case(pt.wald, _wald, [(1, 1), (3, 0.2), (1e6, 1e-4), (1, 1e5)]),
    Case(pm.WaldRV(), _wald, [(2, 3, 1), (0.5, 10, 0)]),
    Case(pt.vonmises, _von_mises, [(0, 0), (1, 1e-9), (3, 2), (-8, 0.5), (0, 1e4), (0, 1e18)]),
    Case(
        pm.TruncatedNormalRV(),
        _truncated_normal,
        [
            (0, 1, -inf, inf),
            (1, 2, 0, inf),
            (0, 1, -0.3, 2),
            (0, 1, 1, 1.5),
            (0, 1, -inf, -40),
            (-1e4, 1, 0, inf),
            (0, 1e6, 1, 2),
        ],
        ((0, 1, 8, 8 + 1e-7),),
    ),
    Case(
        pt.GammaRV(),
        lambda x, a, s: stats.gamma.cdf(x, a, 0, s),
        [(1e-3, 1), (0.1, 2), (0.99, 1), (1, 1), (2.5, 3), (100, 1), (1e7, 1)],
        ((1e14, 1),),
    ),
    Case(
        pt.invgamma,
        lambda x, a, s: stats.invgamma.cdf(x, a, 0, s),
        [(3, 2), (0.2, 1e-3), (1e6, 1)],
    ),
    Case(
        pt.gengamma,
        lambda x, a, p, s: stats.gengamma.cdf(x, a / p, p, 0, s),
        [(3, 2, 1.5), (-2, -1, 1), (0.5, 20, 2)],
    ),
    Case(pt.beta, stats.beta.cdf, _BETA),
    Case(pm.BetaClippedRV(), stats.beta.cdf, _BETA[:3]),
    Case(pt.t, stats.t.cdf, [(4, 1, 2), (0.3, 0, 1), (1e12, 0, 1), (inf, 0, 1)]),
    Case(
        pm.SkewStudentTRV(),
        stats.jf_skew_t.cdf,
        [(2, 5, 1, 2), (0.5, 3, 0, 1), (1e4, 1e4, 0, 1)],
    ),
    Case(
        pm.PolyaGammaRV(),
        _polya_gamma,
        [(1, 0), (1, 2), (0.05, 0), (2.7, -1), (1, 100), (15, 3), (5000, 0), (5000, 3)],
    ),
    Case(pt.bernoulli, stats.bernoulli.cdf, [(0,), (0.3,), (1,)]),
    Case(pt.geometric, stats.geom.cdf, [(1,), (0.7,), (0.3,), (0.01,), (3e-8,)], ((1e-17,),)),
    Case(pt.poisson, _poisson, [(m,) for m in _COUNT_MEANS], ((1e18,),)),
    Case(
        pt.binomial,
        stats.binom.cdf,
        [(0, 0.5), (5, 0), (5, 1), (1, 0.3), (19, 0.5), (20, 0.5), (100, 0.93), (1000, 0.6)]
        + [(10**9, mean / 10**9) for mean in (3, 30, 1e8)],
        ((10**10, 0.1), (10**14, 0.7)),
    ),
    Case(
        pt.nbinom,
        stats.nbinom.cdf,
        [(5, 0.2), (0.05, 0.01), (3, 1), (2, 1e-7), (1e9, 0.5)],
        ((1e12, 0.1),),
    ),
    Case(
        pt.betabinom,
        _beta_binomial,
        [(10, 2, 3), (200, 1e-3, 2e-3), (0, 1, 1), (1000, 50, 5), (10**9, 2, 3)],
        ((10**12, 5, 2),),
    ),
    Case(
        pt.hypergeometric,
        _hypergeometric,
        [
            (5, 7, 4),
            (1, 1, 1),
            (0, 4, 2),
            (6, 3, 9),
            (70, 30, 80),
            (30, 70, 80),
            (700, 300, 100),
            (3, 10**5, 10**4),
            (4 * 10**8, 6 * 10**8, 3 * 10**8),
        ],
    ),
    Case(
        pt.IntegersRV(),
        _integers,
        [(0, 1), (-3, 4), (-(2**30), 2**31 - 1)],
        ((-(2**62), 2**63 - 1), (2**62, 2**62 + 3)),
    ),
    Case(
        DiscreteUniformRV(),
        lambda x, lower, upper: _integers(x, lower, upper + 1),
        [(2, 2), (-1, 5), (-(2**31), 2**31 - 1)],
    ),
]


def name_of(case):
    kind = type(case.op)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
