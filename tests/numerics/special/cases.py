"""For each special function: where to probe it, its oracle, and the error allowed there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import mpmath as mp
import numpy as np
from scipy import special

from leapjet.lowering.special_functions import FUNCTIONS

BY_NAME = {op.__name__: function for op, function in FUNCTIONS.items()}
_COMPILED = {name: jax.jit(function) for name, function in BY_NAME.items()}

# Every call has this length, so that each function compiles once for each dtype.
BATCH = 256


def evaluate(name, *args, dtype="float64"):
    args = [np.ravel(arg).astype(dtype) for arg in np.broadcast_arrays(*args)]
    size = args[0].size
    batches = [np.resize(arg, (-(-size // BATCH), BATCH)) for arg in args]
    with jax.enable_x64():
        parts = [np.asarray(_COMPILED[name](*batch)) for batch in zip(*batches, strict=True)]
    return np.concatenate(parts)[:size]


def precisely(function):
    def one(*args):
        with mp.workdps(50):
            return float(mp.re(function(*map(mp.mpf, args))))

    return np.vectorize(one, otypes=[float])


class Draw:
    def __init__(self, size):
        self.rng, self.size = np.random.default_rng(0), size

    def even(self, low, high):
        return self.rng.uniform(low, high, self.size)

    def decades(self, low, high):
        return 10 ** self.even(low, high)

    def whole(self, low, high):
        return np.floor(self.even(low, high + 1))

    def signed(self, low, high):
        return self.decades(low, high) * self.rng.choice([-1, 1], self.size)

    def mix(self, *choices):
        return np.choose(self.rng.integers(len(choices), size=self.size), choices)

    def probability(self, depth=-300):
        return self.mix(self.even(0, 1), self.decades(depth, 0), 1 - self.decades(-15, 0))


class Case(NamedTuple):
    name: str
    region: str
    points: Callable
    oracle: Callable
    rtol: float
    # Next to a zero that is no floating-point number, errors are relative to this.
    floor: Callable | float = 0.0

    def errors(self, size, dtype="float64"):
        """The points, rounded to `dtype`, and the relative error at each."""
        with np.errstate(all="ignore"):
            drawn = np.array(self.points(Draw(size)))
            args = drawn.astype(dtype).astype(float)
            limits = np.finfo(dtype)
            # Rounding to float32 can move a point out of range, or onto a pole.
            moved = ~np.isfinite(args) | (abs(args) < limits.tiny) | (args == np.floor(args))
            args = args[:, ~((args != drawn) & moved).any(axis=0)]
            actual, expected = evaluate(self.name, *args, dtype=dtype), self.oracle(*args)
            floor = self.floor(*args) if callable(self.floor) else self.floor
            # XLA flushes subnormal numbers to zero.
            scale = np.maximum(np.maximum(abs(expected), floor), limits.tiny / limits.eps**2)
            same = (actual == expected.astype(dtype)) | (np.isnan(actual) & np.isnan(expected))
            return args, np.where(same, 0, abs(actual - expected) / scale)


def around_gamma_mean(d, low, high):
    a = d.decades(low, high)
    return a, abs(a + np.sqrt(a) * d.mix(d.even(-3, 3), d.even(-35, 35)))


def around_beta_mean(d, low, high):
    a, b = d.decades(low, high), d.decades(low, high)
    z = d.mix(d.even(-3, 3), d.even(-25, 25)) * np.sqrt(1 / a + 1 / b)
    return a, b, special.expit(np.log(a / b) + z)


def around_turning_point(d):
    v = d.signed(1, 3.5)
    return v, abs(abs(v) + d.even(-8, 8) * np.cbrt(v))


def wave_height(v, x):
    return np.where(abs(x) > abs(v), 1 / np.sqrt(1 + abs(x)), 0)


def with_integer_gap(d):
    a, b = d.whole(1, 12) / 2, d.whole(1, 12) / 2
    c = abs(a + b + d.whole(-3, 3)) + d.mix(d.decades(-13, -3), d.whole(1, 1))
    return a, b, c, hypergeometric_z(d)


def hypergeometric_z(d):
    return d.mix(d.even(-1, 1), 1 - d.decades(-12, 0), -d.decades(0, 12))


def large_gamma_tail(lower):
    """SciPy loses digits in the far tails of a large shape, and mpmath's series stall."""

    def tail(a, x):
        density = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1))
        if x < a:
            near = density * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        else:
            fraction = mp.mpf(0)
            for n in range(2000, 0, -1):
                fraction = n * (a - n) / (x - a + 2 * n + 1 + fraction)
            near = density * a / (x - a + 1 + fraction)
        return near if (x < a) == lower else 1 - near

    return precisely(tail)


# A handful of roundings.
TIGHT = 1e-14
# exp() of a rounded argument of up to 700, which loses a factor of 700.
TAIL = 1e-12
# Hundreds of steps of a recurrence, or SciPy's own error as the oracle.
LONG = 5e-11

_erfcx = precisely(lambda x: mp.erfc(x) * mp.exp(x * x))
_log1mexp = precisely(lambda x: mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x)))
_ive = precisely(lambda v, x: mp.besseli(v, x) * mp.exp(-abs(x)))
_kve = precisely(lambda v, x: mp.besselk(v, x) * mp.exp(x))
_jv = precisely(mp.besselj)
_hyp2f1 = precisely(lambda *args: mp.hyp2f1(*args, zeroprec=2000))
_betainc = precisely(lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True))
_polygamma = precisely(lambda n, x: mp.psi(int(n), x))

# fmt: off
CASES = [
    Case("Erf", "all", lambda d: [d.mix(d.even(-7, 7), d.signed(-30, 3))], special.erf, TIGHT),
    Case("Erfc", "centre", lambda d: [d.even(-7, 5)], precisely(mp.erfc), TIGHT),
    Case("Erfc", "tail", lambda d: [d.even(5, 30)], precisely(mp.erfc), TAIL),
    Case("Erfcx", "centre", lambda d: [d.mix(d.even(-5, 30), d.decades(-9, 9))], _erfcx, TIGHT),
    Case("Erfcx", "tails", lambda d: [d.mix(d.even(-30, 0), d.decades(0, 300))],
         special.erfcx, TAIL),
    Case("Erfinv", "all", lambda d: [d.probability() * d.signed(0, 0)], special.erfinv, TIGHT),
    Case("Erfcinv", "all", lambda d: [d.probability() * d.whole(1, 2)], special.erfcinv, TIGHT),
    Case("NdtriExp", "all", lambda d: [-d.mix(d.decades(-300, 300), d.decades(-2, 3))],
         special.ndtri_exp, TAIL, 1),
    Case("Owens_t", "all", lambda d: [d.mix(d.signed(-5, 1), d.even(0, 37)), d.signed(-4, 4)],
         special.owens_t, LONG),
    Case("Log1mexp", "all", lambda d: [-d.mix(d.decades(-300, 0), d.decades(-2, 2.8))],
         _log1mexp, TIGHT),
    Case("Gamma", "all", lambda d: [d.mix(d.even(-170, 175), d.signed(-30, 1))],
         special.gamma, TAIL),
    Case("GammaLn", "positive", lambda d: [d.mix(d.even(0, 12), d.decades(-300, 300))],
         precisely(mp.loggamma), TIGHT),
    Case("GammaLn", "zeros", lambda d: [d.whole(1, 2) + d.signed(-15, -1)],
         precisely(mp.loggamma), TIGHT),
    Case("GammaLn", "negative", lambda d: [-d.mix(d.even(0, 12), d.decades(-30, 4))],
         special.gammaln, TIGHT, 1),
    Case("Psi", "all", lambda d: [d.mix(d.even(-12, 12), d.decades(-300, 300), -d.decades(-9, 3))],
         precisely(mp.digamma), TIGHT, 1),
    Case("TriGamma", "all", lambda d: [d.mix(d.even(-12, 12), d.decades(-100, 100))],
         lambda x: _polygamma(1, x), TIGHT),
    Case("PolyGamma", "positive",
         lambda d: [d.mix(d.whole(1, 4), d.whole(1, 60)), d.decades(-4, 6)],
         _polygamma, TAIL),
    # The zeros of even orders lie midway between two poles, each worth n! 2^(n + 1) there.
    Case("PolyGamma", "negative", lambda d: [d.whole(0, 8), d.even(-30, 0)], _polygamma, TAIL,
         lambda n, _: special.factorial(n) * 2 ** (n + 1)),
    Case("GammaInc", "moderate", lambda d: around_gamma_mean(d, -1, 2.5), special.gammainc, LONG),
    Case("GammaIncC", "moderate", lambda d: around_gamma_mean(d, -1, 2.5), special.gammaincc, LONG),
    Case("GammaInc", "wide", lambda d: [d.decades(-12, 3), d.decades(-12, 3)],
         special.gammainc, LONG),
    Case("GammaIncC", "wide", lambda d: [d.decades(-12, 3), d.decades(-12, 3)],
         special.gammaincc, LONG),
    Case("GammaInc", "large", lambda d: around_gamma_mean(d, 2, 6), large_gamma_tail(True), TAIL),
    Case("GammaIncC", "large", lambda d: around_gamma_mean(d, 2, 6), large_gamma_tail(False), TAIL),
    Case("GammaIncInv", "all", lambda d: [d.decades(-3, 5), d.probability()],
         special.gammaincinv, LONG),
    Case("GammaIncCInv", "all", lambda d: [d.decades(-8, 5), d.probability()],
         special.gammainccinv, LONG),
    Case("BetaInc", "wide",
         lambda d: [d.decades(-10, 2.5), d.decades(-10, 2.5), d.probability(-20)],
         _betainc, TAIL),
    Case("BetaInc", "moderate", lambda d: around_beta_mean(d, -1, 2.5), _betainc, TAIL),
    # The rounding of x alone moves a tail at z standard deviations by z sqrt(shape) roundings.
    Case("BetaInc", "large", lambda d: around_beta_mean(d, 0, 7), special.betainc, 1e-9, 1e-250),
    Case("BetaIncInv", "all", lambda d: [d.decades(-2, 5), d.decades(-2, 5), d.probability(-15)],
         special.betaincinv, LONG),
    Case("Hyp2F1", "positive",
         lambda d: [*(d.decades(-2, 1.7) for _ in "abc"), hypergeometric_z(d)],
         _hyp2f1, LONG),
    # The function can be the smaller solution of its equation, which costs up to six digits.
    Case("Hyp2F1", "signed", lambda d: [*(d.even(-8, 8) for _ in "abc"), hypergeometric_z(d)],
         _hyp2f1, 1e-9),
    Case("Hyp2F1", "large", lambda d: [*(d.decades(0, 2.7) for _ in "abc"), d.even(-3, 1)],
         _hyp2f1, 1e-9),
    Case("Hyp2F1", "integer gap", with_integer_gap, _hyp2f1, LONG),
    Case("Hyp2F1", "polynomial",
         lambda d: [d.whole(-40, 0), d.even(-20, 20), d.even(0, 20), d.even(-3, 3)], _hyp2f1, LONG),
    Case("Jv", "moderate", lambda d: [d.even(-40, 40), d.decades(-3, 2.5)], _jv, LONG, wave_height),
    Case("Jv", "whole", lambda d: [d.whole(-30, 30), d.signed(-9, 9)], _jv, TAIL, wave_height),
    Case("Jv", "turning point", around_turning_point, special.jv, LONG, wave_height),
    Case("J0", "all", lambda d: [d.mix(d.even(-40, 40), d.signed(-9, 9))],
         lambda x: _jv(0, x), TIGHT, lambda x: wave_height(0, x)),
    Case("J1", "all", lambda d: [d.mix(d.even(-40, 40), d.signed(-9, 9))],
         lambda x: _jv(1, x), TIGHT, lambda x: wave_height(1, x)),
    Case("I0", "all", lambda d: [d.signed(-5, 2.8)], special.i0, TIGHT),
    Case("I1", "all", lambda d: [d.signed(-5, 2.8)], special.i1, TIGHT),
    Case("I0e", "all", lambda d: [d.signed(-9, 9)], special.i0e, TIGHT),
    Case("I1e", "all", lambda d: [d.signed(-9, 9)], special.i1e, TIGHT),
    Case("Ive", "signed", lambda d: [d.even(-70, 70), d.decades(-2, 2.5)], _ive, LONG),
    Case("Ive", "whole", lambda d: [d.whole(-9, 9), d.signed(-20, 12)],
         lambda v, x: _ive(abs(v), x), TAIL),
    Case("Ive", "wide", lambda d: [d.decades(-5, 4), d.decades(-5, 8)], special.ive, LONG),
    Case("Kve", "moderate", lambda d: [d.even(-30, 30), d.decades(-3, 3)], _kve, TAIL),
    Case("Kve", "extreme", lambda d: [d.signed(-5, 0.5), d.decades(-300, 20)], _kve, TAIL),
    Case("Kve", "wide", lambda d: [d.decades(-5, 3), d.decades(2.8, 8)], special.kve, LONG),
]
# fmt: on
