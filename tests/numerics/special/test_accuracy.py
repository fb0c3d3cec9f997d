import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.numerics.special.cases import CASES, LONG, TAIL, evaluate, large_gamma_tail

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.region}")


def assert_within(tolerance, args, errors):
    worst = np.argmax(errors)
    assert errors[worst] <= tolerance, [float(arg[worst]) for arg in args]


@each_case
@pytest.mark.quick_every(3)
def test_agrees_with_the_oracle(case):
    assert_within(case.rtol, *case.errors(100))


@pytest.mark.exhaustive
@each_case
def test_agrees_with_the_oracle_on_a_wide_sweep(case):
    # The worst of many more points lies closer to a zero, or deeper in a tail.
    assert_within(10 * case.rtol, *case.errors(2000))


@pytest.mark.exhaustive
@each_case
def test_float32_loses_no_more_digits_than_float64(case):
    _, errors = case.errors(300, "float32")
    roundings = case.rtol / np.finfo("float64").eps
    assert errors.max() <= roundings * np.finfo("float32").eps
    # That bound is weak for the loosest cases; typical points keep four digits everywhere.
    assert np.median(errors) <= 1e-4


shapes = st.floats(0.05, 1e5)
probabilities = st.floats(1e-6, 0.5)


@given(shapes, probabilities)
def test_gamma_quantiles_invert_their_tails(a, p):
    for tail, inverse in [("GammaInc", "GammaIncInv"), ("GammaIncC", "GammaIncCInv")]:
        np.testing.assert_allclose(evaluate(tail, a, evaluate(inverse, a, p)), p, rtol=LONG)


@given(shapes, st.floats(1, 1e3), probabilities)
def test_beta_quantile_inverts_its_tail(a, b, p):
    x = evaluate("BetaIncInv", a, b, p)
    # One rounding of x moves the tail by up to `a` roundings.
    np.testing.assert_allclose(evaluate("BetaInc", a, b, x), p, rtol=LONG + a * 1e-15)


@given(st.floats(0, 80), st.floats(0.1, 1e4))
def test_modified_bessel_functions_satisfy_their_wronskian(v, x):
    i, k = evaluate("Ive", [v, v + 1], x), evaluate("Kve", [v + 1, v], x)
    np.testing.assert_allclose(x * (i @ k), 1, rtol=TAIL)


def test_gamma_quantile_is_right_in_the_far_tail_of_a_huge_shape():
    a, p = 1e8, np.array([1e-12, 1e-200])
    # One rounding of x moves a tail at z standard deviations by z sqrt(a) roundings.
    np.testing.assert_allclose(large_gamma_tail(True)(a, evaluate("GammaIncInv", a, p)), p, 1e-10)


def test_beta_quantile_below_the_smallest_float_is_zero():
    assert evaluate("BetaIncInv", 0.1, 1e-5, 1e-50) == 0


def test_hyp2f1_survives_a_series_that_would_overflow():
    expected = float(mp.hyp2f1(2000, 2, 2.1, -2))
    np.testing.assert_allclose(evaluate("Hyp2F1", 2000, 2, 2.1, -2), expected, rtol=LONG)


def test_small_factorials_are_exact():
    n = np.arange(1, 15)
    np.testing.assert_array_equal(evaluate("Gamma", n + 1), np.cumprod(n))
    np.testing.assert_array_equal(evaluate("GammaLn", [1, 2]), 0)
