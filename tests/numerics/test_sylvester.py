"""Sylvester's equation as a GPU solves it, against SciPy."""

import jax
import numpy as np
import pytest
import scipy.linalg

from leapjet.numerics import sylvester

SIZE = 14
RNG = np.random.default_rng(0)
A, B, C = RNG.normal(size=(3, SIZE, SIZE))
ONE = np.eye(SIZE)
STABLE = {
    "stable": (A - 6 * ONE, B - 6 * ONE),
    "unstable": (A + 6 * ONE, B + 6 * ONE),
    "defective": (np.eye(SIZE, k=1) - ONE, np.eye(SIZE, k=-1) - ONE),
    "stiff": (np.triu(A, 1) / 99 - np.diag(np.logspace(-4, 4, SIZE)), B - 6 * ONE),
    "oscillating": (A - A.T - 0.01 * ONE, B - B.T - 0.01 * ONE),
}
OTHERS = {
    "on both sides": (A, B),
    "on opposite sides": (A + 9 * ONE, B / 9 - ONE),
    "zero": (0 * A, B),
    "nilpotent": (np.eye(SIZE, k=-1), B + 5 * ONE),
    "cyclic": (np.roll(ONE, 1, axis=0), B),
    "imaginary": (A - A.T, B),
    "repeated": (np.kron(np.eye(2), A[:7, :7]), np.ones_like(B) - 5 * ONE),
    "tiny": (1e-12 * A, 1e-12 * B),
}
solve = jax.jit(jax.vmap(sylvester.without_lapack, (0, 0, None)))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(float, 1e-10), pytest.param(np.float32, 2e-3, marks=pytest.mark.exhaustive)],
)
def test_any_spectrum_is_solved_within_one_batch(dtype, tolerance):
    cases = STABLE | OTHERS | {"not finite": (A * np.nan, B)}
    with jax.enable_x64(dtype is float):
        *found, last = np.array(
            solve(*np.array([*cases.values()], dtype).swapaxes(0, 1), C.astype(dtype))
        )
    assert np.isnan(last).all()
    for x, (name, pair) in zip(found, (STABLE | OTHERS).items(), strict=True):
        exact = scipy.linalg.solve_sylvester(*pair, C)
        # The tolerance is the precision times a condition number of some ten thousand.
        np.testing.assert_allclose(x, exact, atol=tolerance * abs(exact).max(), err_msg=name)


def test_a_stationary_process_needs_no_schur_form(monkeypatch):
    monkeypatch.setattr(sylvester, "_bartels_stewart", lambda _, a, b, c: c * np.nan)
    with jax.enable_x64(True):
        alone = jax.jit(lambda a, b: sylvester.without_lapack(a, b, C))
        assert not [name for name, pair in STABLE.items() if not np.isfinite(alone(*pair)).all()]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rows", "columns"), [(1, 9), (2, 3), (60, 40)])
@pytest.mark.parametrize("unit", [0, 1j])
def test_other_shapes_and_complex_numbers(rows, columns, unit):
    shapes = (rows, rows), (columns, columns), (rows, columns)
    a, b, c = (RNG.normal(size=shape) + unit * RNG.normal(size=shape) for shape in shapes)
    with jax.enable_x64(True):
        found = jax.jit(sylvester.without_lapack)(a, b, c)
    np.testing.assert_allclose(found, scipy.linalg.solve_sylvester(a, b, c), rtol=1e-7, atol=1e-8)
