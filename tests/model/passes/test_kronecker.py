"""A `KroneckerNormal` against SciPy's normal with the whole covariance."""

from functools import reduce

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from tests import oracle

X = np.linspace(0, 3, 6)


@pytest.mark.parametrize(
    ("lengths", "rows"),
    [((4, 6), ()), pytest.param((2, 6, 3), (2,), marks=pytest.mark.exhaustive)],
)
def test_the_gradient_is_right_where_eigenvalues_are_equal(lengths, rows):
    y = np.random.default_rng(0).normal(size=(*rows, np.prod(lengths)))

    def covariances(height, period, xp):
        """The first has one eigenvalue many times over, and each other has rank two."""
        gaps = (X[:n, None] - X[:n] for n in lengths[1:])
        return [np.eye(lengths[0]) + height**2, *(height * xp.cos(gap / period) for gap in gaps)]

    def expected(position):
        mean, (height, period, noise) = position[0], np.exp(position[1:])
        whole = reduce(np.kron, covariances(height, period, np)) + noise**2 * np.eye(y.shape[-1])
        likelihood = stats.multivariate_normal(cov=whole).logpdf(y - mean).sum()
        return likelihood + stats.norm.logpdf(position).sum()

    with pm.Model() as model:
        mean = pm.Normal("mean") * np.ones(y.shape[-1])
        height, period, noise = (pm.LogNormal(name) for name in ("height", "period", "noise"))
        parts = covariances(height, period, pm.math)
        pm.KroneckerNormal("y", mean, covs=parts, sigma=noise, observed=y)
    position = np.array([0.3, -0.2, 0.1, -0.5])
    logp, gradient = oracle.target_of(model).logdensity_and_grad(position)
    slopes = [(expected(position + h) - expected(position - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(logp, expected(position), rtol=1e-10)
    # Central differences have about this error.
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6)
