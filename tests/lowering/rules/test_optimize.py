"""`root` and `minimize` on the device, against SciPy's solutions and PyTensor's gradients."""

import jax
import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.graph import graph_replace
from pytensor.tensor.optimize import minimize, minimize_scalar, root, root_scalar

import leapjet as lj
from tests.oracle import assert_lowers

TIGHT = {"tol": 1e-13}


def solved(solver, term, start, **options):
    def build(p):
        x = pt.tensor("x", shape=np.shape(start))
        return graph_replace(
            solver(term(x, p), x, **options)[0], {x: pt.as_tensor(np.float64(start))}
        )

    return build


def kepler(x, p):
    return x - p[0] * pt.sin(x) - p[1]


def valley(x, p):
    return (p[0] - x[0]) ** 2 + 10 * p[1] * (x[1] - x[0] ** 2) ** 2


CASES = {
    "secant": solved(root_scalar, kepler, 0.0),
    "newton": solved(root_scalar, lambda x, p: x**2 - p[1], -3.0, method="newton", jac=True),
    "bracket": solved(
        root_scalar, lambda x, p: pt.exp(9 * x) - p[1], 0.0, method="brentq", bracket=(-5.0, 5.0)
    ),
    "system": solved(
        root,
        lambda x, p: pt.stack([x[0] ** 3 + x[1] - p[0], pt.exp(x[1]) - x[0] - p[1]]),
        [1.0, 1.0],
    ),
    "brent": solved(minimize_scalar, lambda x, p: pt.exp(p[0] * x) - 9 * p[1] * x, 0.0),
    "bounded": solved(
        minimize_scalar,
        lambda x, p: p[0] * x - pt.log(x) / p[1],
        *[1.0],
        method="bounded",
        bounds=(0.0, 40.0),
        optimizer_kwargs={"options": {"xatol": 1e-11}},
    ),
    "valley": solved(minimize, valley, [-1.2, 1.0], optimizer_kwargs=TIGHT),
    "box": solved(
        minimize,
        valley,
        [0.0, 0.0],
        method="L-BFGS-B",
        optimizer_kwargs={"bounds": [(None, 0.4), (-1, None)], **TIGHT},
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_every(3)
def test_solution_and_gradient_match(name):
    # SciPy's searches that use no derivative stop near the square root of the precision.
    assert_lowers(CASES[name], np.array([0.7, 1.9]), rtol=1e-6, atol=1e-7)


def test_failure_is_reported_and_a_bracket_without_a_root_gives_nan():
    x, p = pt.dscalar("x"), pt.dscalar("p")
    free = root_scalar(x**2 - p, x, method="newton", jac=True)
    within = root_scalar(x**2 - p, x, method="bisect", bracket=(0.0, 3.0))
    function = lj.function([x, p], [free[1], *within])
    with jax.enable_x64(True):
        found, roots, bracketed = jax.vmap(function)(np.ones(2), np.array([4.0, -4.0]))
    np.testing.assert_array_equal([found, bracketed], [[True, False]] * 2)
    np.testing.assert_allclose(roots, [2, np.nan], rtol=1e-14)
