"""Models whose marginal likelihood, and whose modes' weights, are known in closed form."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats


class Known(NamedTuple):
    model: pm.Model
    log_evidence: float
    share: float
    """The posterior probability of the event."""
    event: Callable
    """From a result's posterior to whether the event holds in each draw."""


def mixture(size=20):
    """Two normal modes of weights 0.2 and 0.8, 10 standard deviations apart in each entry."""
    with pm.Model() as model:
        x = pm.Uniform("x", -2, 2, shape=size)
        parts = [
            np.log(weight) + pm.logp(pm.Normal.dist(centre, 0.1), x).sum()
            for weight, centre in [(0.2, -0.5), (0.8, 0.5)]
        ]
        pm.Potential("modes", pt.logaddexp(*parts))
    return Known(model, -size * np.log(4), 0.2, lambda found: found["x"].values.mean(axis=-1) < 0)


def _data(size, rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, size)) + rng.normal(size=(rows, 1))
    return x, x @ rng.normal(size=size) + rng.normal(size=rows)


def _first_slope_above(mean):
    return lambda found: found["slopes"].values[..., 0] > mean


def regression(size=20, rows=100, width=3.0):
    """Correlated predictors, and a known noise."""
    x, y = _data(size, rows)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("slopes", 0, width, shape=size), 1, observed=y)
    evidence = stats.multivariate_normal(cov=np.eye(rows) + width**2 * x @ x.T).logpdf(y)
    mean = np.linalg.solve(x.T @ x + np.eye(size) / width**2, x.T @ y)
    return Known(model, evidence, 0.5, _first_slope_above(mean[0]))


def unknown_noise(size=30, rows=100, width=3.0):
    """The same, under the normal-inverse-gamma prior, which is a funnel."""
    x, y = _data(size, rows)
    with pm.Model() as model:
        noise = pt.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", x @ pm.Normal("slopes", 0, width * noise, shape=size), noise, observed=y)
    evidence = stats.multivariate_t(shape=2 / 3 * (np.eye(rows) + width**2 * x @ x.T), df=6).logpdf(
        y
    )
    mean = np.linalg.solve(x.T @ x + np.eye(size) / width**2, x.T @ y)
    return Known(model, evidence, 0.5, _first_slope_above(mean[0]))


KNOWN = {build.__name__: build for build in (mixture, regression, unknown_noise)}
