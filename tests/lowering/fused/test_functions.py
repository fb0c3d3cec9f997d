"""The loop's own elementary functions, against mpmath and at the ends of their ranges."""

import itertools

import mpmath
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.lowering.fused.helpers import always_fuse, in_loops

TINY, HUGE, EPS = np.finfo(float).tiny, np.finfo(float).max, np.finfo(float).eps
SIZES = [0, TINY, 1e-300, 1e-17, 0.5, 1, 1 - EPS / 2, 1 + EPS, 1.5, 2, 2.5, 3, 708.39, 709.78]
SIZES += [709.79, 746, 2.0**53, 2.0**60, 2.0**1023, HUGE, np.inf]
EDGES = np.array([*SIZES, *np.negative(SIZES), np.nan])


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    always_fuse(monkeypatch)


def applied(function, *arrays):
    """The arrays are no data, on which the host would work."""
    return in_loops(lambda data, *xs: function(*xs), [], *arrays)[1]


def softplus_part(x):
    return lax.log1p(lax.exp(-lax.abs(x)))


def spread(low, high):
    rng = np.random.default_rng(0)
    sizes = np.exp(np.concatenate([rng.uniform(-700, 709, 300), rng.uniform(-40, 7, 600)]))
    near_one = 1 + np.outer([-1, 1], np.exp(rng.uniform(-36, 0, 100))).ravel()
    x = np.concatenate([sizes, near_one, rng.uniform(0, 3, 400), rng.uniform(690, 710, 100)])
    x = np.concatenate([x, -x])
    return x[(low < x) & (x < high)]


@pytest.mark.parametrize(
    ("function", "exact", "low", "high"),
    [
        (lax.exp, mpmath.exp, -708.39, 709.78),
        (lax.expm1, mpmath.expm1, -1e300, 709.78),
        (lax.log, mpmath.log, 0, np.inf),
        (lax.log1p, mpmath.log1p, -1, np.inf),
        (lax.tanh, mpmath.tanh, -1e300, 1e300),
        (lax.logistic, lambda x: 1 / (1 + mpmath.exp(-x)), -700, 1e300),
        (softplus_part, lambda x: mpmath.log1p(mpmath.exp(-abs(x))), -700, 700),
    ],
)
def test_a_function_is_right_to_three_roundings(function, exact, low, high):
    x = spread(low, high)
    with mpmath.workdps(40):
        expected = [float(exact(mpmath.mpf(value))) for value in x]
    np.testing.assert_allclose(applied(function, x), expected, rtol=3 * EPS, atol=0)


def test_a_powers_error_is_that_of_rounding_its_exponent():
    rng = np.random.default_rng(1)
    x, y = np.exp(rng.normal(0, 10, 1000)), rng.normal(0, 4, 1000)
    error = np.abs(applied(lax.pow, x, y) / x**y - 1)
    assert (error <= 2 * EPS * (1 + np.abs(y * np.log(x)))).all()


UNARY = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.tanh: np.tanh,
    lax.logistic: special.expit,
    softplus_part: lambda x: np.log1p(np.exp(-np.abs(x))),
    lax.sqrt: np.sqrt,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
    lax.sign: np.sign,
    lax.floor: np.floor,
    lax.ceil: np.ceil,
    lax.is_finite: np.isfinite,
    lax.round: lambda x: np.where(np.abs(x % 1) == 0.5, x + np.sign(x) / 2, np.rint(x)),
    lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN): np.rint,
    lambda x: lax.integer_pow(x, -3): lambda x: 1 / (x * x * x),
    lambda x: lax.pow(x, 3.0): lambda x: x * x * x,
    lambda x: lax.clamp(-1.0, x, 2.0): lambda x: np.clip(x, -1, 2),
    lax.erf: special.erf,
    **{getattr(lax, f): getattr(np, f) for f in ("sin", "cos", "tan", "sinh", "cosh")},
    **{
        getattr(lax, f): getattr(np, f) for f in ("asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
}


def assert_same_but_for_subnormals(found, expected, rtol):
    """XLA has the processor take those for 0, in the loop as in its own code."""
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=TINY)


def test_functions_of_one_number_are_right_at_zeros_infinities_and_nan():
    results = applied(lambda x: [function(x) for function in UNARY], EDGES)
    with np.errstate(all="ignore"):
        for found, oracle in zip(results, UNARY.values(), strict=True):
            assert_same_but_for_subnormals(found, oracle(EDGES), 4 * EPS)


def test_functions_of_two_numbers_are_right_at_zeros_infinities_and_nan():
    pairs = {lax.pow: np.power, lax.max: np.maximum, lax.min: np.minimum, lax.atan2: np.arctan2}
    pairs |= {lax.lt: np.less, lax.ge: np.greater_equal, lax.eq: np.equal, lax.ne: np.not_equal}
    x, y = np.array(list(itertools.product(EDGES, EDGES))).T
    results = applied(lambda x, y: [function(x, y) for function in pairs], x, y)
    with np.errstate(all="ignore"):
        for found, oracle in zip(results, pairs.values(), strict=True):
            # The largest power of a number is an exp of 709, which magnifies rounding as much.
            assert_same_but_for_subnormals(found, oracle(x, y), 1500 * EPS)


def test_subnormal_numbers_count_as_zero():
    x = np.array([5e-324, 1e-310, -1e-310, 0, 2e-308])
    logs, powers = applied(lambda x: (lax.log(x), lax.exp(x - 720)), x)
    assert (logs == -np.inf).all()
    assert not powers.any()
