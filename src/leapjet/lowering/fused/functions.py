"""JAX's elementwise primitives, as arithmetic that a CPU does on whole vectors.

`exp`, `expm1`, `log`, `log1p` and `tanh` are good to a few units in the last place. A power is an
`exp` of a `log`, so its error is that of rounding the exponent, times a few.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from leapjet.lowering.fused.nodes import Node, Operand, where

# The first part has 32 bits, so that its product with an exponent is exact.
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)
# Adding this to a number rounds it, and leaves its biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**52 + 1023
# (expm1(r) - r) / r^2 for |r| <= log(2) / 2, as a Chebyshev approximation in powers of r.
_EXP = (
    0.5000000000000001,
    0.16666666666666669,
    0.04166666666662413,
    0.008333333333330062,
    0.0013888888917213717,
    0.00019841269863053618,
    2.4801521295954376e-05,
    2.7557268459997064e-06,
    2.7620088445409746e-07,
    2.510038549551032e-08,
)
# (2 atanh(s) / s - 2) / s^2 for |s| <= 3 - sqrt(8), likewise in powers of s^2.
_ATANH = (
    0.666666666666667,
    0.39999999999899444,
    0.2857142862600327,
    0.22222211130259878,
    0.18182889455674947,
    0.15331710618210773,
    0.14616585424888623,
)


def _bits(x: float) -> int:
    return int(np.float64(x).view(np.uint64))


def _with_bits(bits: int) -> float:
    return float(np.uint64(bits).view(np.float64))


def _fma(a: Node, b: Operand, c: Operand) -> Node:
    return a.then("fma", b, c)


def _horner(coefficients: Sequence[float], x: Node) -> Node:
    *others, last = coefficients
    return reduce(lambda total, c: _fma(total, x, c), reversed(others), x.graph.constant(last))


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    """Evaluate the even and the odd terms apart, so that neither waits for the other."""
    return _fma(x, _horner(coefficients[1::2], x * x), _horner(coefficients[::2], x * x))


def _is_at_most_zero(x: Node) -> bool:
    """Recognise -|z|, which is what a sigmoid and a softplus exponentiate."""
    return x.op == "neg" and x.operands[0].op == "abs"


def _reduced(x: Node) -> tuple[Node, Node]:
    """Write exp(x) as (1 + p) 2^k with a whole k. Give p, and k + `_ROUNDER`."""
    whole = _fma(x, 1 / math.log(2), _ROUNDER)
    k = whole - _ROUNDER
    r = _fma(k, -_LOG_2[1], _fma(k, -_LOG_2[0], x))
    return _fma(r * r, _polynomial(_EXP, r), r), whole


def _exp_parts(x: Node) -> tuple[Node, Node, Node]:
    """Write exp(x) as (1 + p) a b, with powers of two a and b that are never subnormal."""
    bounded = where(x > 710.0, 710.0, x)
    bounded = where(bounded < -746.0, -746.0, bounded)
    p, whole = _reduced(bounded)
    half = _fma(bounded, 0.5 / math.log(2), _ROUNDER)
    return p, half.then("to_exponent"), (whole - (half - _ROUNDER)).then("to_exponent")


def exp(x: Node) -> Node:
    """Compute e^x."""
    p, a, b = _exp_parts(x)
    return _fma(p, a, a) * b


def expm1(x: Node) -> Node:
    """Compute e^x - 1."""
    p, a, b = _exp_parts(x)
    # Far to the right the one does not count, and a b may overflow before the result does.
    value = where(x > 700.0, exp(x), _fma(p, a * b, a * b - 1.0))
    return value.then("copysign", x)


def _split(x: Node) -> tuple[Node, Node]:
    """Write a positive, normal x as m 2^k, with m between sqrt(1/2) and sqrt(2). Give m and k."""
    moved = x.then("add_bits", _with_bits(_bits(1) - _bits(math.sqrt(0.5))))
    m = moved.then("and_bits", _with_bits(2**52 - 1)).then("add_bits", math.sqrt(0.5))
    return m, moved.then("from_exponent").then("or_bits", 2.0**52) - (2.0**52 + 1023)


def _log_of_parts(f: Node, k: Node) -> Node:
    """Compute log((1 + f) 2^k), from log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    s = f / (f + 2.0)
    lost = _fma(s, _fma(s * s, _polynomial(_ATANH, s * s), -f), k * _LOG_2[1])
    return _fma(k, _LOG_2[0], f + lost)


def _at_the_ends(value: Node, x: Node, pole: float) -> Node:
    outside = where(x < pole, math.nan, -math.inf)
    return where(x <= pole, outside, where(x < math.inf, value, x))


def log(x: Node) -> Node:
    """Compute the natural logarithm."""
    is_subnormal = x < sys.float_info.min
    m, k = _split(where(is_subnormal, x * 2.0**54, x))
    return _at_the_ends(_log_of_parts(m - 1.0, k - where(is_subnormal, 54.0, 0.0)), x, 0.0)


def log1p(x: Node) -> Node:
    """Compute log(1 + x)."""
    m, k = _split(x + 1.0)
    # (1 + x) 2^-k - 1, without the rounding of 1 + x.
    scale = (_ROUNDER - k).then("to_exponent")
    f = where(x > 2.0**60, m - 1.0, _fma(x, scale, scale - 1.0))
    return _at_the_ends(_log_of_parts(f, k), x, -1.0)


def _log1p_of_fraction(x: Node) -> Node:
    """Compute log(1 + x) where x is between 0 and 1, or NaN, in half the operations."""
    is_large = x > math.sqrt(2) - 1
    return _log_of_parts(where(is_large, _fma(x, 0.5, -0.5), x), where(is_large, 1.0, 0.0))


def _log1p(x: Node) -> Node:
    return _log1p_of_fraction(x) if x in x.graph.fractions else log1p(x)


def _exp(x: Node) -> Node:
    if not _is_at_most_zero(x):
        return exp(x)
    # At the bound the power has the bits of 0. XLA takes any subnormal result for 0 too.
    p, whole = _reduced(where(x < -709.0, -709.0, x))
    power = whole.then("to_exponent")
    x.graph.fractions.add(result := _fma(p, power, power))
    return result


def _tanh(x: Node) -> Node:
    t = expm1(abs(x) * -2.0)
    return (t / (t + 2.0)).then("copysign", x)


def _integer_power(x: Node, y: int) -> Node:
    if y < 0:
        return 1.0 / _integer_power(x, -y)
    if y < 2:
        return x if y else x.graph.constant(1.0)
    root = _integer_power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _power(x: Node, y: Node) -> Node:
    """Compute x^y, with the special cases of C's `pow`."""
    if y.op == "constant" and y.detail in range(5):
        return _integer_power(x, int(y.detail))
    is_one = abs(x).then("eq", 1.0) & abs(y).then("eq", math.inf)
    size = exp(where(is_one | x.then("eq", 1.0) | y.then("eq", 0.0), 0.0, y * log(abs(x))))
    is_fraction = y.then("floor") < y
    is_odd = ~is_fraction & ((y * 0.5).then("floor") < y * 0.5)
    signed = where(is_odd, size.then("copysign", x), size)
    return where((x < 0.0) & (x > -math.inf) & is_fraction, math.nan, signed)


def _round(x: Node, rounding_method: int) -> Node:
    """Round to the nearest whole number. Method 1 takes a half to an even one, 0 away from zero."""
    if rounding_method:
        return x.then("rint")
    below = abs(x).then("floor")
    return where(abs(x) - below >= 0.5, below + 1.0, below).then("copysign", x)


def maximum(x: Node, y: Node) -> Node:
    """Take the larger, or NaN if either is."""
    if x.equals(-math.inf):
        return y
    return where(x.then("ne", x), x, where(x > y, x, y))


def minimum(x: Node, y: Node) -> Node:
    """Take the smaller, or NaN if either is."""
    if x.equals(math.inf):
        return y
    return where(x.then("ne", x), x, where(x < y, x, y))


def _sign(x: Node) -> Node:
    return where(abs(x) > 0.0, x.graph.apply("copysign", 1.0, x), x)


def _basic(op: str) -> Callable[..., Node]:
    return lambda x, *others: x.then(op, *others)


def _library(name: str, *operands: Node) -> Node:
    return operands[0].graph.library(name, *operands)


_SAME_NAME = "add sub mul div neg abs sqrt floor ceil lt le eq ne"
IN_LIBRARY = (
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "asin",
    "acos",
    "atan",
    "atan2",
    "asinh",
    "acosh",
    "atanh",
    "erf",
)

OF_REALS: dict[str, Callable[..., Node]] = {
    **{name: _basic(name) for name in _SAME_NAME.split()},
    **{name: partial(_library, name) for name in IN_LIBRARY},
    "add_any": operator.add,
    "gt": operator.gt,
    "ge": operator.ge,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(low, x), high),
    "sign": _sign,
    "round": _round,
    "is_finite": lambda x: abs(x) < math.inf,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1.0 / x.then("sqrt"),
    "integer_pow": _integer_power,
    "pow": _power,
    "exp": _exp,
    "expm1": expm1,
    "log": log,
    "log1p": _log1p,
    "logistic": lambda x: 1.0 / (exp(-x) + 1.0),
    "tanh": _tanh,
}
OF_BOOLEANS: dict[str, Callable[..., Node]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "xor": _basic("xor"),
    "ne": _basic("xor"),
    "eq": lambda x, y: ~x.then("xor", y),
}
PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}
"""The parameter of the primitive that follows the operands, for the functions that take one."""
