import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import digamma

from leapjet.inference.warmup import laplace


def fitted(density, starts):
    def evaluate(positions):
        yield
        return map(np.array, zip(*map(density, positions), strict=True))

    steps = laplace.fit(evaluate, starts, np.random.default_rng(0))
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@given(st.integers(1, 30), st.floats(0, 4), st.integers(0, 2**32))
def test_a_normal_is_recovered_whatever_its_scales(size, decades, seed):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-decades, decades, size)
    root = scales[:, None] * (np.eye(size) + np.tril(rng.normal(0, 0.3, (size, size)), -1))
    mean, whitening = 30 * scales * rng.normal(size=size), np.linalg.inv(root)

    def density(x):
        z = whitening @ (x - mean)
        return -z @ z / 2, -whitening.T @ z

    normal = fitted(density, rng.uniform(-1, 1, (4, size)))
    factor = whitening @ normal.factor
    # Differences of a linear gradient are exact but for rounding.
    np.testing.assert_allclose(factor @ factor.T, np.eye(size), atol=1e-4)
    np.testing.assert_allclose(whitening @ (normal.mean - mean), 0, atol=1e-4)


def test_the_centre_of_a_skewed_density_is_nearer_its_mean_than_its_mode_is():
    normal = fitted(lambda x: ((10 * x - np.exp(x)).sum(), 10 - np.exp(x)), np.zeros((2, 3)))
    assert (np.abs(normal.mean - digamma(10)) < (np.log(10) - digamma(10)) / 5).all()


def test_a_start_at_the_mode_is_no_obstacle():
    normal = fitted(lambda x: (-2 * x @ x, -4 * x), np.array([[0.0, 0], [1, 1]]))
    np.testing.assert_allclose(normal.deviations, 0.5)


def test_a_density_without_a_mode_or_with_a_flat_direction_has_no_fit():
    starts = np.random.default_rng(0).uniform(-1, 1, (4, 2))
    assert fitted(lambda x: (x.sum(), np.ones(2)), starts) is None
    assert fitted(lambda x: (-(x.sum() ** 2) / 2, -np.full(2, x.sum())), starts) is None
