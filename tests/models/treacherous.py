"""Posteriors that look normal and count as costly, but are not normal along one random contrast.

Many rows inform every direction at right angles to the contrast, and the prior is the same in all
directions. So the contrast is independent of the rest, and quadrature gives its distribution. All
that varies within one kind and size is `pm.Data`, so those posteriors share their programs.
"""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import leapjet as lj

SIZES = (3, 6, 12, 30)
PRIOR, ROWS, OWN_ROWS = 30.0, 14_000, 600
GRID = np.sinh(np.linspace(-6, 6, 24_001))
LEVELS = np.array([0.01, 0.05, 0.5, 0.95, 0.99])
# A fit without a warning has this effective sample size at least.
LEAST_ESS = 400


class Kind(NamedTuple):
    """Two numbers `a` and `b` shape what is known of the contrast `u`."""

    ranges: tuple[tuple[float, float], tuple[float, float]]
    build: Callable
    exact: Callable


def _mixture(u, share, width):
    narrow, wide = stats.norm.logpdf(u), stats.norm.logpdf(u, 0, width)
    return np.logaddexp(np.log1p(-share) + narrow, np.log(share) + wide)


def _observe_mixture(u, share, width):
    parts = pt.stack([1 - share, share]), pt.stack([u, u]), pt.stack([1, width])
    pm.NormalMixture("own", *parts, observed=0.0)


def _spike(u, slab, width):
    prior = pm.NormalMixture.dist(pt.stack([1 - slab, slab]), 0, pt.stack([1, width]))
    pm.Potential("spike", pm.logp(prior, 10 * u))
    pm.Normal("own", u, 25, observed=np.zeros(OWN_ROWS))


def _events(u, count, exposure):
    seen = pt.lt(np.arange(OWN_ROWS), pt.floor(count))
    pm.Potential("own", pm.logp(pm.Poisson.dist(exposure * pt.exp(u) / OWN_ROWS), seen))


def _plateau(u, drop, reach):
    level = pt.sqrt(2 * drop / OWN_ROWS) * pt.tanh(u / reach)
    pm.Normal("own", level, 1, observed=np.resize([-1.0, 1.0], OWN_ROWS))


KINDS = {
    "heavy_tail": Kind(
        ((1, 8), (0.3, 2)),
        lambda u, nu, scale: pm.StudentT("own", nu, mu=u, sigma=scale, observed=0.0),
        lambda u, nu, scale: stats.t.logpdf(u, nu, 0, scale),
    ),
    "shoulder": Kind(((0.01, 0.2), (3, 15)), _observe_mixture, _mixture),
    "spike": Kind(
        ((0.1, 0.98), (5, 30)),
        _spike,
        lambda u, slab, width: _mixture(10 * u, slab, width) - OWN_ROWS * (u / 25) ** 2 / 2,
    ),
    # In the last two, many rows inform the contrast as well.
    "rare_event": Kind(
        ((1, 12), (0.2, 5)),
        _events,
        lambda u, count, exposure: np.floor(count) * u - exposure * np.exp(u),
    ),
    "plateau": Kind(
        ((4, 14), (0.5, 3)), _plateau, lambda u, drop, reach: -drop * np.tanh(u / reach) ** 2
    ),
}


@cache
def model_of(kind, size):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, PRIOR, shape=size)
        linear = pm.Data("x", np.zeros((ROWS, size))) @ theta
        if size == 6:
            pm.Bernoulli("y", logit_p=linear, observed=np.arange(ROWS) % 2)
        else:
            # No row reaches these limits, but they leave the model without sufficient statistics.
            pm.Normal("y", pt.clip(linear, -1e4, 1e4), 1, observed=np.resize([-1.0, 1.0], ROWS))
        contrast = pm.Data("contrast", np.zeros(size)) @ theta
        KINDS[kind].build(contrast, pm.Data("a", 2.0), pm.Data("b", 2.0))
    return model


class Posterior(NamedTuple):
    model: pm.Model
    data: dict
    masses: np.ndarray
    """Those of the contrast, at each point of `GRID`."""


def posterior(kind, size, seed):
    rng = np.random.default_rng([list(KINDS).index(kind), size, seed])
    contrast, *others = stats.ortho_group.rvs(size, random_state=rng)
    a, b = (np.exp(rng.uniform(*np.log(limits))) for limits in KINDS[kind].ranges)
    x = rng.normal(0, 0.02, (ROWS, size - 1)) @ others
    density = KINDS[kind].exact(GRID, a, b) + stats.norm.logpdf(GRID, 0, PRIOR)
    masses = special.softmax(density + np.log(np.gradient(GRID)))
    return Posterior(model_of(kind, size), {"x": x, "contrast": contrast, "a": a, "b": b}, masses)


class Outcome(NamedTuple):
    kernel: str
    is_wrong: bool
    is_warned_of: bool

    @property
    def is_silently_wrong(self):
        return self.is_wrong and not self.is_warned_of


def fitted(case, seed, **arguments):
    """A fit is wrong if its spread is off by half, or a quantile by five Monte Carlo errors."""
    told, handler = [], logging.Handler(logging.WARNING)
    handler.emit = told.append
    logging.getLogger("pymc").addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pm.set_data(case.data, case.model)
            fit = lj.sample(model=case.model, random_seed=seed, progressbar=False, **arguments)
    finally:
        logging.getLogger("pymc").removeHandler(handler)
    told += [each for each in caught if each.category is UserWarning]
    draws = (fit.posterior["theta"].values @ case.data["contrast"]).ravel()
    sd = np.sqrt(case.masses @ (GRID - case.masses @ GRID) ** 2)
    shares = (draws[:, None] < np.interp(LEVELS, case.masses.cumsum(), GRID)).mean(axis=0)
    z = (shares - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / LEAST_ESS)
    is_wrong = not (2 / 3 < draws.std() / sd < 3 / 2 and np.abs(z).max() < 5)
    return Outcome(fit.posterior.attrs["kernel"], is_wrong, bool(told))
