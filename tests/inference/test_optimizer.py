"""The optimiser on densities whose modes are known, in any units."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapjet.inference.optimizer import Limits, maximize_directly


def regression(columns, rng, link=None):
    """The log likelihood of a normal or a Poisson regression, and its exact mode in Q's terms."""
    basis, root = np.linalg.qr(columns)
    mode = rng.normal(size=len(root)) * (1000 if link is None else 3)
    y = basis @ mode if link is None else np.exp(basis @ mode)

    @np.errstate(all="ignore")
    def density(b):
        eta = columns @ b
        if link is None:
            return -((y - eta) ** 2).sum() / 2, columns.T @ (y - eta)
        return (y * eta - np.exp(eta)).sum(), columns.T @ (y - np.exp(eta))

    return density, lambda b: root @ b - mode


@given(st.integers(1, 12), st.floats(0, 12), st.floats(0, 6), st.booleans(), st.integers(0, 2**32))
def test_the_mode_of_a_regression_is_found_at_any_scales_and_origins(
    size, decades, offset, is_poisson, seed
):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(60, size)) + 10 ** rng.uniform(0, offset, size)
    columns[:, 0] = 1
    columns *= 10 ** rng.uniform(-decades, decades, size)
    density, error = regression(columns, rng, np.exp if is_poisson else None)
    point, has_arrived, _ = maximize_directly(density, np.zeros(size), Limits())
    assert has_arrived
    np.testing.assert_allclose(error(point.position), 0, atol=1e-3)


def test_many_unknowns_need_no_whole_hessian():
    rng = np.random.default_rng(0)
    columns = np.c_[np.ones(1500), rng.uniform(1950, 2020, 1500), np.eye(1500, 900) * 1e-6]
    density, error = regression(columns, rng)
    point, has_arrived, steps = maximize_directly(density, np.zeros(902), Limits())
    assert has_arrived and steps < 1000
    np.testing.assert_allclose(error(point.position), 0, atol=1e-3)


@pytest.mark.parametrize("height", [30, 300, 690])
def test_an_exponential_wall_is_left_in_a_few_steps(height):
    @np.errstate(all="ignore")
    def density(x):
        wall = np.exp(height - x[0])
        return -wall - x[0] - x[1] ** 2 / 2, np.array([wall - 1, -x[1]])

    point, has_arrived, _ = maximize_directly(density, np.ones(2), Limits(200, 2, -1e4))
    assert has_arrived and point.logp > -1e4


def test_a_flat_direction_is_not_wandered_along():
    def density(x):
        return -((x.sum() - 3) ** 2) / 2, np.full(2, 3 - x.sum())

    point, has_arrived, _ = maximize_directly(density, np.zeros(2), Limits())
    assert has_arrived and point.position.sum() == pytest.approx(3)
    assert np.abs(point.position).max() < 10
