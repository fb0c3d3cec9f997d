import itertools

import jax
import numpy as np
import pymc as pm
import pytest
from pymc.distributions.multivariate import CARRV, MatrixNormalRV, StickBreakingWeightsRV
from pytensor.tensor.random import basic as pt
from scipy import stats

from leapjet.lowering.random import invalid
from tests.lowering.random.helpers import DRAWS, assert_follows, sample, tolerance

COV = np.array([[2, 0.9, -0.4], [0.9, 1, 0], [-0.4, 0, 0.5]])
PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
CHOICE = pt.ChoiceWithoutReplacement(signature="(),(1)->(s)", dtype="int64")
WEIGHTED = pt.ChoiceWithoutReplacement(signature="(a),(a),(1)->(s)", dtype="int64")

precisions = pytest.mark.parametrize(
    "x64", [True, pytest.param(False, marks=pytest.mark.exhaustive)]
)


def assert_normal(values, mean, cov):
    for direction in np.random.default_rng(0).normal(size=(8, len(mean))):
        law = stats.norm(direction @ mean, np.sqrt(direction @ cov @ direction))
        assert_follows(values @ direction, law.cdf)


def assert_frequencies(rows, probabilities):
    found, counts = np.unique(rows, axis=0, return_counts=True)
    assert set(map(tuple, found)) == set(probabilities)
    expected = [probabilities[tuple(row)] for row in found]
    # A frequency is the difference of two values of the empirical CDF.
    np.testing.assert_allclose(counts / len(rows), expected, atol=2 * tolerance(len(rows)))


@precisions
@pytest.mark.parametrize("method", ["cholesky", "svd", "eigh"])
def test_multivariate_normal_has_each_covariance_of_a_batch(method, x64):
    mean = np.array([1, 2, 3])
    other = 4 * COV if method == "cholesky" else np.outer(mean, mean)
    values = sample(pt.MvNormalRV(method=method), (DRAWS, 2), mean, [[COV, other]], x64=x64)
    assert_normal(values[:, 0], mean, COV)
    assert_normal(values[:, 1], mean, other)


@precisions
def test_matrix_normal_has_a_kronecker_covariance(x64):
    rows, columns = np.array([[1, 0], [2, 0.5]]), np.linalg.cholesky(COV)
    mean = np.arange(6).reshape(2, 3)
    values = sample(MatrixNormalRV(), (DRAWS,), mean, rows, columns, x64=x64)
    assert_normal(values.reshape(-1, 6), mean.ravel(), np.kron(rows @ rows.T, COV))


@precisions
def test_car_has_the_covariance_of_its_density(x64):
    mean, precision = np.array([1.0, 2.0, 3.0]), 3 * (np.diag(PATH.sum(0)) - 0.7 * PATH)
    law = stats.multivariate_normal(mean, np.linalg.inv(precision))
    ours = sample(CARRV(), (DRAWS,), mean, PATH, 0.7, 3.0, True, x64=x64)
    assert_normal(ours, law.mean, law.cov)
    density = pm.logp(pm.CAR.dist(mean, PATH, 0.7, 3.0), ours[0])
    # PyMC leaves out the constants, which a difference between two points does not have.
    peak = pm.logp(pm.CAR.dist(mean, PATH, 0.7, 3.0), mean)
    expected = law.logpdf(ours[0]) - law.logpdf(mean)
    np.testing.assert_allclose((density - peak).eval(mode="FAST_COMPILE"), expected)


def test_pymcs_own_car_sampler_squares_the_precision():
    params = [np.asarray(p) for p in (np.zeros(3), PATH, 0.7, 3.0, True)]
    theirs = CARRV.rng_fn(np.random.default_rng(0), *params, (3000,))
    precision = 3 * (np.diag(PATH.sum(0)) - 0.7 * PATH)
    assert_normal(theirs, np.zeros(3), np.linalg.inv(precision @ precision))


@pytest.mark.parametrize("length", [5, 40])
def test_categorical_from_unordered_cutpoints_draws_as_pymc_does(length):
    cdf = np.append(np.random.default_rng(0).uniform(size=length - 1), 1)
    p = np.diff(cdf, prepend=0)
    with jax.enable_x64():
        assert not invalid(pt.categorical, [p])
    grid = [np.searchsorted(cdf, u) for u in (np.arange(20_000) + 0.5) / 20_000]
    found = np.bincount(sample(pt.categorical, (DRAWS,), p), minlength=length) / DRAWS
    expected = np.bincount(grid, minlength=length) / len(grid)
    np.testing.assert_allclose(found.cumsum(), expected.cumsum(), atol=tolerance(DRAWS))


@precisions
def test_dirichlet_has_beta_marginals_however_small_the_concentrations(x64):
    a = np.array([[1, 2, 3], [1e-3, 2e-3, 1e-3], [1e5, 1e5, 3e5]])
    values = sample(pt.dirichlet, (DRAWS, 3), a, x64=x64)
    np.testing.assert_allclose(values.sum(axis=-1), 1, rtol=1e-6)  # float32 rounding
    for i, j in np.ndindex(a.shape):
        assert_follows(values[:, i, j], stats.beta(a[i, j], a[i].sum() - a[i, j]).cdf, (i, j))


@precisions
def test_multinomial_has_binomial_marginals_and_sums(x64):
    n = np.array([7, 300, 10**10 if x64 else 10**9])
    p = np.array([[0.2, 0, 0.5, 0.3], [0.6, 0.4, 0, 0], [0.1, 0.5, 0.4 - 1e-9, 1e-9]])
    values = sample(pt.multinomial, (DRAWS, 3), n, p, x64=x64)
    assert (values.sum(axis=-1) == n).all()
    for i, kept in itertools.product(range(3), ([0], [1], [2], [3], [0, 2])):
        law = stats.binom(n[i], p[i, kept].sum())
        assert_follows(values[:, i, kept].sum(axis=-1), law.cdf, (i, kept))


@precisions
def test_stick_breaking_takes_beta_shares_of_what_is_left(x64):
    alpha = np.array([1, 20])
    values = sample(StickBreakingWeightsRV(), (DRAWS, 2), alpha, [[3]], known=[1], x64=x64)
    assert values.shape == (DRAWS, 2, 4)
    np.testing.assert_allclose(values.sum(axis=-1), 1, rtol=1e-6)  # float32 rounding
    for i, j in np.ndindex(2, 3):
        assert_follows(values[:, i, j] / values[:, i, j:].sum(-1), stats.beta(1, alpha[i]).cdf)


@precisions
def test_permutations_are_equally_likely(x64):
    op = pt.PermutationRV(signature="()->(x)", dtype="int64")
    values = sample(op, (DRAWS,), [3], known=[0], x64=x64)
    assert_frequencies(values, dict.fromkeys(itertools.permutations(range(3)), 1 / 6))


def test_permutation_moves_whole_rows_within_each_batch():
    items = np.arange(24).reshape(2, 4, 3)
    values = sample(pt.PermutationRV(signature="(a,b)->(a,b)", dtype="int64"), None, items)
    assert (values != items).any()
    assert (np.diff(values) == 1).all()
    np.testing.assert_array_equal(np.sort(values, axis=1), items)


@precisions
def test_unweighted_choices_are_equally_likely(x64):
    values = sample(CHOICE, (DRAWS,), [4], [[3]], known=[0, 1], x64=x64)
    assert_frequencies(values, dict.fromkeys(itertools.permutations(range(4), 3), 1 / 24))


@pytest.mark.parametrize(("population", "count"), [(10**12, 5), (200, 150)])
def test_choices_are_distinct_and_uniform(population, count):
    values = sample(CHOICE, (2000,), [population], [[count]], known=[0, 1])
    assert (np.diff(np.sort(values)) > 0).all()
    assert_follows(values[:, -1], stats.randint(0, population).cdf)


@precisions
def test_weighted_choices_renormalize_after_each_item(x64):
    p = {10: 0.6, 20: 0.3, 30: 0.1}
    values = sample(WEIGHTED, (DRAWS,), [[*p, 40]], [[*p.values(), 0]], [[2]], known=[2], x64=x64)
    pairs = itertools.permutations(p, 2)
    assert_frequencies(values, {(a, b): p[a] * p[b] / (1 - p[a]) for a, b in pairs})


def test_choice_keeps_the_shape_of_the_items():
    op = pt.ChoiceWithoutReplacement(signature="(a,b),(2)->(s,t,b)", dtype="float64")
    assert sample(op, None, np.ones((7, 5)), [2, 3], known=[1]).shape == (2, 3, 5)


@pytest.mark.parametrize(
    ("op", "params"),
    [
        (pt.MvNormalRV(method="cholesky"), [np.zeros(3), -COV]),
        (pt.dirichlet, [[1, -1]]),
        (pt.multinomial, [-1, [0.5, 0.5]]),
        (pt.multinomial, [3, [0.7, 0.7, 0.1]]),
        (pt.multinomial, [3, [np.nan, 0.5]]),
        (CARRV(), [np.zeros(3), PATH, 1.5, 1, True]),
        (CARRV(), [np.zeros(3), PATH, 0.5, -1, True]),
        (CARRV(), [np.zeros(3), PATH, 0.5, 1, False]),
        (StickBreakingWeightsRV(), [0, 3]),
        (CHOICE, [3, [4]]),
        (WEIGHTED, [[1, 2, 3], [1.0, 0, 0], [2]]),
        (WEIGHTED, [[1, 2, 3], [0.5, 0.4, 0.3], [2]]),
    ],
)
def test_invalid_is_true_where_the_ops_own_sampler_raises(op, params):
    params = [np.asarray(p) for p in params]
    with pytest.raises((ValueError, np.linalg.LinAlgError)):
        op.rng_fn(np.random.default_rng(0), *params, None)
    with jax.enable_x64():
        assert invalid(op, params)
