"""Squared distances from the differences of the inputs, in place of PyMC's expansion."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import equal_computations
from scipy import stats

import leapjet as lj
from leapjet.model.passes.distances import MOST_UNROLLED, with_distances_from_differences
from tests.oracle import assert_matches, target_of

X = np.random.default_rng(0).uniform(0, 5, (12, MOST_UNROLLED + 1))
Y = np.sin(X[:, 0])
COV = pm.gp.cov


def length(*shape):
    return pm.Gamma("length", 4, 2, shape=shape)


KERNELS = {
    "one input": lambda: COV.Matern32(1, length())(X[:, :1]),
    "a shared length": lambda: COV.ExpQuad(3, length())(pm.Data("x", X[:, :3])),
    "a length for each": lambda: COV.Matern52(2, length(2))(X[:, :2]),
    "inverse lengths": lambda: COV.RatQuad(2, 1.5, ls_inv=length(2))(pm.Data("x", X[:, :2])),
    "scaled lengths": lambda: COV.ExpQuad(2, 0.3 * length(2))(X[:, :2]),
    "active inputs": lambda: COV.ExpQuad(5, length(2), active_dims=[3, 1])(X),
    "integers": lambda: COV.ExpQuad(1, length())(np.arange(12)[:, None]),
    "scaled data": lambda: COV.Matern52(1, length())((pm.Data("x", X[:, :1]) - 2) / 3),
    "many inputs": lambda: COV.Matern52(5, length(5))(X),
    "many with one length": lambda: COV.ExpQuad(5, length())(pm.Data("x", X)),
    "unknown inputs": lambda: COV.ExpQuad(1, length())(pm.Normal("x", shape=(12, 1))),
    "many unknown inputs": lambda: COV.ExpQuad(5, length(5))(pm.Normal("x", X, 1)),
    "projected inputs": lambda: COV.ExpQuad(1, 1.0)(X @ pm.Normal("w", 1, shape=(5, 1))),
    "gibbs": lambda: COV.Gibbs(1, lambda x, s: s + 0.1 * x, (length(),))(X[:, :1]),
    "two sets": lambda: (cross := COV.ExpQuad(2, length(2))(X[:, :2], X[:5, 2:4])) @ cross.T,
}


def observing(kernel):
    with pm.Model() as model:
        pm.MvNormal("y", 0 * Y, kernel() + 0.1 * np.eye(len(Y)), observed=Y)
    return model


def is_replaced(outputs):
    return not equal_computations(with_distances_from_differences(outputs), outputs)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.quick_every(3)
def test_the_density_and_gradient_are_pymcs(name):
    model = observing(KERNELS[name])
    assert is_replaced([model["y"].owner.inputs[-1]])
    assert_matches(model)


@pytest.mark.parametrize(
    ("cross", "first", "second", "is_square"),
    [(-2, 1, 1, True), (-6, 3, 3, True), (-2, 1, 2, False), (-1, 1, 1, False), (2, 1, 1, False)],
)
def test_only_complete_squares_are_replaced(cross, first, second, is_square):
    scaled = X[:, :2] / pt.vector("length", shape=(2,))
    squares = pt.sqr(scaled).sum(1)
    matrix = cross * pt.dot(scaled, scaled.T) + first * squares[:, None] + second * squares
    assert is_replaced([pt.clip(matrix, 0, np.inf)]) == is_square


def far_from_zero(origin):
    x = origin + np.arange(12)[:, None] / 4
    with pm.Model() as model:
        kernel = COV.ExpQuad(1, length())
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, Y, 0.3, jitter=0)
    return model


@pytest.mark.parametrize(
    ("precision", "origin", "tolerance"), [("float64", 1.7e9, 1e-12), ("float32", 2020, 1e-5)]
)
def test_years_and_timestamps_give_the_exact_density(precision, origin, tolerance):
    target = target_of(far_from_zero(origin), precision=precision)
    point = {"length_log__": np.log(0.7)}
    logp, _ = target.logdensity_and_grad(*target.coordinates.from_model(point))
    gaps = np.subtract.outer(np.arange(12), np.arange(12)) / 4
    covariance = np.exp(-0.5 * (gaps / 0.7) ** 2) + 0.09 * np.eye(12)
    prior = stats.gamma.logpdf(0.7, 4, scale=0.5) + np.log(0.7)
    exact = prior + stats.multivariate_normal.logpdf(Y, cov=covariance)
    np.testing.assert_allclose(logp, exact, rtol=tolerance)


def test_a_latent_process_is_reported_with_the_covariance_that_was_sampled():
    gaps = np.arange(6) / 4
    with pm.Model():
        pm.gp.Latent(cov_func=COV.Matern32(1, length())).prior("f", 1.7e9 + gaps[:, None])
        draws = lj.sample(5, tune=5, chains=1, random_seed=1, quiet=True).posterior
    draw = draws.isel(chain=0, draw=-1)
    r = np.sqrt(3 * (np.subtract.outer(gaps, gaps) / draw["length"].item()) ** 2 + 3e-12)
    factor = np.linalg.cholesky((1 + r) * np.exp(-r) + 1e-6 * np.eye(6))
    np.testing.assert_allclose(draw["f"], factor @ draw["f_rotated_"].values, rtol=1e-8)
