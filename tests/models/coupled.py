"""Treacherous posteriors for the block update: many effects, and one scale that quadrature gives.

The scale is skewed, near zero or has two modes, and the rows are far from normal. Given the scale,
the groups are independent, so two nested sums give the posterior of the scale and of any effect.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import special, stats

GROUPS = 60
# A posterior may be 0.1 wide, and interpolating between coarser points would widen its quantiles.
LOG_SCALES = np.linspace(-14, 4, 1080)
NOISE = np.linspace(-8, 8, 401)
MODES = np.array([-2.2, -0.3])


class Prior(NamedTuple):
    build: Callable
    exact: Callable
    """The log density of the scale's logarithm."""


PRIORS = {
    "near_zero": Prior(lambda: pm.HalfNormal("scale"), lambda x: x - np.exp(2 * x) / 2),
    "skewed": Prior(lambda: pm.HalfCauchy("scale", 2), lambda x: x - np.log1p(np.exp(2 * x) / 4)),
    "two_modes": Prior(
        lambda: pm.Deterministic(
            "scale", pm.math.exp(pm.NormalMixture("log_scale", [0.5, 0.5], MODES, 0.3))
        ),
        lambda x: special.logsumexp(stats.norm.logpdf(x, MODES[:, None], 0.3), axis=0),
    ),
}


class Likelihood(NamedTuple):
    rows: int
    """Those of each group."""
    observe: Callable
    given: Callable
    """SciPy's distribution of a row, given its effect."""


LIKELIHOODS = {
    "normal": Likelihood(1, lambda x, y: pm.Normal("y", x, 1, observed=y), stats.norm),
    "rare_counts": Likelihood(
        1,
        lambda x, y: pm.Poisson("y", 0.15 * pm.math.exp(x), observed=y),
        lambda x: stats.poisson(0.15 * np.exp(x)),
    ),
    "binary": Likelihood(
        2,
        lambda x, y: pm.Bernoulli("y", logit_p=x - 2, observed=y),
        lambda x: stats.bernoulli(special.expit(x - 2)),
    ),
    "outliers": Likelihood(
        6, lambda x, y: pm.StudentT("y", nu=3, mu=x, observed=y), lambda x: stats.t(3, x)
    ),
}


@cache
def model_of(prior, likelihood):
    rows, observe, given = LIKELIHOODS[likelihood]
    with pm.Model() as model:
        scale = PRIORS[prior].build()
        effect = pm.Deterministic("effect", scale * pm.Normal("z", shape=GROUPS))
        seen = pm.Data("seen", given(0.0).rvs((rows, GROUPS), 0))
        observe(effect, seen)
    return model


def data_of(likelihood, seed):
    rng = np.random.default_rng([list(LIKELIHOODS).index(likelihood), seed])
    rows, _, given = LIKELIHOODS[likelihood]
    effects = rng.normal(0, (0.02, 0.4, 0.9, 1.6)[seed % 4], GROUPS)
    seen = given(effects).rvs((rows, GROUPS), rng)
    if likelihood == "outliers":
        # Half of the first group's rows pull its effect away from where the others hold it.
        seen[: rows // 2, 0] += 3 + seed
    return seen


def exact(prior, likelihood, seen):
    """Give the values and the masses of the scale, and of the first group's effect."""
    effects = np.outer(np.exp(LOG_SCALES), NOISE)
    given = LIKELIHOODS[likelihood].given(np.clip(effects, -200, 200))
    log_term = getattr(given, "logpmf" if seen.dtype.kind == "i" else "logpdf")

    @cache
    def joint(rows):
        return sum(map(log_term, rows)) - NOISE**2 / 2

    groups = [special.logsumexp(joint(tuple(rows)), axis=1) for rows in seen.T]
    logp = sum(groups) + PRIORS[prior].exact(LOG_SCALES)
    first = special.softmax(joint(tuple(seen[:, 0])) + (logp - groups[0])[:, None]).ravel()
    order = effects.ravel().argsort()
    return (np.exp(LOG_SCALES), special.softmax(logp)), (effects.ravel()[order], first[order])
