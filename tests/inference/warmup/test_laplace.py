import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import digamma

from leapjet.inference.normal import Normal
from leapjet.inference.warmup import laplace


def finished(function, density, *arguments):
    def evaluate(positions):
        yield
        return map(np.array, zip(*map(density, positions), strict=True))

    steps = function(evaluate, *arguments)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def fitted(density, start):
    return finished(laplace.fit, density, start, np.eye(len(start)))


@given(st.integers(1, 30), st.floats(0, 4), st.integers(0, 2**32))
def test_a_normal_is_recovered_whatever_its_scales(size, decades, seed):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-decades, decades, size)
    root = scales[:, None] * (np.eye(size) + np.tril(rng.normal(0, 0.3, (size, size)), -1))
    mean, whitening = 30 * scales * rng.normal(size=size), np.linalg.inv(root)

    def density(x):
        z = whitening @ (x - mean)
        return -z @ z / 2, -whitening.T @ z

    normal = fitted(density, rng.uniform(-1, 1, size))
    factor = whitening @ normal.factor
    # Differences of a linear gradient are exact but for rounding.
    np.testing.assert_allclose(factor @ factor.T, np.eye(size), atol=1e-4)
    np.testing.assert_allclose(whitening @ (normal.mean - mean), 0, atol=1e-4)


def test_the_centre_of_a_skewed_density_is_nearer_its_mean_than_its_mode_is():
    normal = fitted(lambda x: ((10 * x - np.exp(x)).sum(), 10 - np.exp(x)), np.zeros(3))
    assert (np.abs(normal.mean - digamma(10)) < (np.log(10) - digamma(10)) / 5).all()


def test_a_start_at_the_mode_is_no_obstacle():
    normal = fitted(lambda x: (-2 * x @ x, -4 * x), np.zeros(2))
    np.testing.assert_allclose(normal.deviations, 0.5)


def test_a_density_without_a_mode_or_with_a_flat_direction_has_no_fit():
    start = np.random.default_rng(0).uniform(-1, 1, 2)
    assert fitted(lambda x: (x.sum(), np.ones(2)), start) is None
    assert fitted(lambda x: (-(x.sum() ** 2) / 2, -np.full(2, x.sum())), start) is None


@given(st.integers(2, 60), st.integers(0, 2**32))
def test_a_heavy_tail_along_any_contrast_is_pointed_out(size, seed):
    rng = np.random.default_rng(seed)
    contrast = rng.normal(size=size)
    contrast /= np.linalg.norm(contrast)

    def density(x):
        u = contrast @ x
        logp = -(x @ x - u**2) / 2 - 10 * np.log1p(u**2 / 20)
        return logp, -x + (u - u / (1 + u**2 / 20)) * contrast

    found = finished(laplace.departures, density, Normal(np.zeros(size), np.eye(size)), rng)
    assert np.abs(found @ contrast).max() > 0.999
