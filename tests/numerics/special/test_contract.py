import inspect
import itertools

import jax
import numpy as np
import pytest
from pytensor.scalar import math as ops
from pytensor.scalar.basic import ScalarOp
from pytensor.scalar.loop import ScalarLoop

from leapjet.lowering.special_functions import FUNCTIONS
from tests.numerics.special.cases import BY_NAME, LONG, evaluate
from tests.oracle import IS_OLD

OPS = {op.__name__: op for op in FUNCTIONS}
each_function = pytest.mark.parametrize("name", BY_NAME)

NEGATIVE = {"Log1mexp", "NdtriExp"}
EDGES = [-np.inf, -3, -2, -1.5, -1, -0.0, 0, 0.5, 1, 2, 2.5, np.inf, np.nan]


def arity(name):
    return len(inspect.signature(BY_NAME[name]).parameters)


def impl(name, *args):
    with np.errstate(all="ignore"):
        return np.array([OPS[name].impl(None, *point) for point in zip(*args, strict=True)])


def is_specified(name, args):
    """False where SciPy's answer is an accident of its algorithm."""
    match name, args:
        case "GammaIncInv" | "GammaIncCInv", (a, p):
            return ~((a == 0) & ((p < 0) | (p > 1)))
        case "Jv" | "PolyGamma", (order, _):
            return ~np.isinf(order)
        case "BetaIncInv", (a, b, _):
            return np.isinf(a) == np.isinf(b)
        case "Hyp2F1", (a, b, c, _):
            # A series that ends on the very term of its pole is 0 / 0.
            ambiguous = (c <= 0) & (c == np.floor(c)) & ((a == c) | (b == c))
            return np.isfinite(args).all(axis=0) & ~ambiguous
    return np.ones(args.shape[1], bool)


def test_every_special_op_of_pytensor_has_a_function():
    defined = {
        op
        for op in vars(ops).values()
        if isinstance(op, type) and issubclass(op, ScalarOp) and op.__module__ == ops.__name__
    }
    missing = {op for op in defined - FUNCTIONS.keys() if not issubclass(op, ScalarLoop)}
    assert missing == {ops.Sigmoid, ops.Softplus}


@pytest.mark.skipif(IS_OLD, reason="The older Ops give other values outside their domains")
@each_function
def test_edges_of_the_domain_match_the_op(name):
    args = np.array(list(itertools.product(EDGES, repeat=arity(name)))).T
    args = args[:, is_specified(name, args)]
    actual, expected = evaluate(name, *args), impl(name, *args)
    if name == "Hyp2F1":
        # SciPy's infinity for "no value" comes with either sign.
        expected[expected == -np.inf] = np.inf
        # It also gives NaN at the exact zeros of a polynomial with a negative integer c.
        expected[np.isnan(expected) & (actual == 0)] = 0
    # The absolute tolerance admits rounding at the exact zeros of polynomial cases.
    np.testing.assert_allclose(actual, expected, rtol=LONG, atol=1e-13)


@each_function
@pytest.mark.quick_every(3)
def test_float32_broadcasts_under_vmap_with_no_float64_in_the_program(name):
    values = np.float32([-0.25, 0.125, 0.75, np.nan])
    args = [np.float32([[1], [3]]) + k for k in range(arity(name) - 1)]
    with jax.enable_x64():
        lowered = jax.jit(jax.vmap(lambda x: BY_NAME[name](*args, x))).lower(values)
        assert "f64" not in lowered.as_text()
        actual = np.asarray(lowered.compile()(values))

    assert actual.dtype == np.float32
    points = np.broadcast_arrays(*args, values[:, None, None] if args else values)
    assert actual.shape == points[0].shape
    expected = impl(name, *(point.ravel().astype(float) for point in points))
    # Some tens of float32 roundings.
    np.testing.assert_allclose(actual.ravel(), expected, rtol=1e-5)


@each_function
def test_extreme_arguments_end_and_do_not_disturb_their_neighbours(name):
    ordinary = [*(2.0, 1.5, 3.25)[: arity(name) - 1], -0.5 if name in NEGATIVE else 0.5]
    extremes = itertools.product([-1e300, 1e-300, 1e300], repeat=arity(name))
    together = evaluate(name, *np.array([ordinary, *extremes]).T)
    assert together[0] == evaluate(name, *ordinary)[0]
