"""The log densities of families whose formula in PyMC fails near a limit, or at infinity.

As its shapes grow, a gamma or a beta distribution tends to a normal one, and terms of the shapes'
size cancel near its peak. There a series takes the place of PyMC's formula, which serves elsewhere.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import binomln, i0e, logpow
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable

from leapjet.model.passes.formula import applied
from leapjet.model.passes.scalar_ops import log1p_excess, log_rising
from leapjet.model.passes.sweeps import Outputs, replaced
from leapjet.model.patterns import (
    Builder,
    addends,
    arguments_of,
    is_below,
    is_data,
    like,
    op_and_inputs,
    same,
    unpadded,
)
from leapjet.numerics.special.distribution_tails import ex_gaussian_density

# The series serves for shapes above the first, within this share of the peak's place. PyMC's
# formula is then good to 1e-9 of itself everywhere else.
LARGE_SHAPE = 1e4
NEAR = 0.01


def with_stable_families(outputs: Outputs) -> Outputs:
    """Replace each of these log densities, under PyMC's own check of its parameters."""
    return replaced(outputs, _density)


def log_peak(shape: Variable) -> Variable:
    """Give `a log(a) - a - gammaln(a)` for a large shape `a`."""
    shape = pt.maximum(shape, LARGE_SHAPE)
    return 0.5 * pt.log(shape / (2 * math.pi)) - 1 / (12 * shape)


def near_peak(shape: Variable, gap: Variable) -> tuple[Variable, Variable]:
    """Give where the series serves, and there `a log(m) - m - gammaln(a)`, for `m = a + gap`."""
    large = pt.maximum(shape, LARGE_SHAPE)
    share = gap / large
    is_near = (shape > LARGE_SHAPE) & (abs(share) < NEAR)
    return is_near, log_peak(shape) + large * log1p_excess(pt.switch(is_near, share, 0))


def logit_of(p: Variable) -> Variable | None:
    """Give the logit of a probability that is written as a sigmoid, or as `a / (a + b)`."""
    match op_and_inputs(unpadded(p)):
        case ps.Sigmoid(), logit:
            return like(p, logit)
        case ps.TrueDiv(), part, whole:
            parts = addends(unpadded(whole))
            others = [other for other in parts if not same(other, part)]
            if others and len(others) == len(parts) - 1:
                return like(p, pt.log(part / pt.add(*others)))
    return None


def _density(node: Apply) -> Variable | None:
    if not isinstance(node.op, CheckParameterValue):
        return None
    (checked,), (plain, *conditions) = node.outputs, node.inputs
    for builder, ndims in _candidates(checked.type.ndim):
        if found := arguments_of(builder, checked, ndims):
            value, *parameters = (each.astype("float64") for each in found)
            new = _STABLE[builder](plain, value, *parameters) if builder in _STABLE else plain
            if builder in _NAN_AT_INFINITY and is_data(value) and not is_below(value, np.inf):
                new = pt.switch(pt.isinf(value), -np.inf, new)
            return None if new is plain else node.op(like(plain, new), *conditions)
    return None


def _candidates(ndim: int) -> Iterator[tuple[Builder, tuple[int, ...]]]:
    for builder in dict.fromkeys([*_STABLE, *_NAN_AT_INFINITY]):
        if builder is pm.Dirichlet.logp:
            ranks = itertools.product(range(1, ndim + 2), repeat=2)
            yield from ((builder, ndims) for ndims in ranks if max(ndims) == ndim + 1)
        else:
            yield builder, ()


def _gamma(plain: Variable, x: Variable, shape: Variable, scale: Variable) -> Variable:
    if is_below(shape, LARGE_SHAPE):
        return plain
    is_near, series = near_peak(shape, x / scale - shape)
    return pt.switch(is_near, series - pt.log(x), plain)


def _inverse_gamma(plain: Variable, x: Variable, shape: Variable, scale: Variable) -> Variable:
    if is_below(shape, LARGE_SHAPE):
        return plain
    is_near, series = near_peak(shape, scale / x - shape)
    return pt.switch(is_near, series - pt.log(x), plain)


def _beta_peak(a: Variable, b: Variable, gap: Variable) -> tuple[Variable, Variable]:
    """Give `a log(x) + b log(1 - x) - betaln(a, b)` near its peak, for `gap = (a + b) x - a`."""
    (is_near, one), (is_near_too, other) = near_peak(a, gap), near_peak(b, -gap)
    return is_near & is_near_too, one + other - log_peak(a + b)


def _beta(plain: Variable, x: Variable, a: Variable, b: Variable) -> Variable:
    if is_below(a, LARGE_SHAPE) or is_below(b, LARGE_SHAPE):
        return plain
    is_near, series = _beta_peak(a, b, b * x - a * (1 - x))
    return pt.switch(is_near, series - pt.log(x) - pt.log1p(-x), plain)


def _skew_student_t(
    _: Variable, x: Variable, a: Variable, b: Variable, mu: Variable, sigma: Variable
) -> Variable:
    """It is the density of a Beta(a, b) variable whose logit is `2 arcsinh(t)`."""
    t = (x - mu) / (sigma * pt.sqrt(a + b))
    logit = 2 * pt.arcsinh(t)
    log_y, log_rest = -pt.softplus(-logit), -pt.softplus(logit)
    plain = a * log_y + b * log_rest - (pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b))
    is_near, series = _beta_peak(a, b, ((b - a) + (a + b) * pt.tanh(logit / 2)) / 2)
    slope = (log_y + log_rest - pt.log(a + b)) / 2 + math.log(4) - pt.log(sigma)
    return pt.switch(is_near, series, plain) + slope


def _dirichlet(plain: Variable, x: Variable, a: Variable) -> Variable:
    """It is the density of gamma variables with the rate `sum(a)`, over that of their sum."""
    if is_below(a, LARGE_SHAPE):
        return plain
    total = a.sum(-1, keepdims=True)
    is_near, series = near_peak(a, total * x - a)
    far = logpow(x, a - 1) + a * pt.log(total) - total * x - pt.gammaln(a)
    parts = pt.switch(is_near, series - pt.log(x), far).sum(-1)
    total, excess = total[..., 0], x.sum(-1) - 1
    # PyMC allows a value off the simplex, but what rounding alone has put there does not count.
    stable = parts - log_peak(total) + total * pt.switch(abs(excess) < 1e-14, 0, excess)
    return pt.switch((total > LARGE_SHAPE) & ~pt.isinf(plain), stable, plain)


def _negative_binomial(_: Variable, k: Variable, n: Variable, p: Variable) -> Variable:
    """PyMC turns to a Poisson at a shape of 1e10, which large counts can tell from this."""
    p = p if (logit := logit_of(p)) is None else pt.sigmoid(logit)
    count = k.owner.inputs[0] if isinstance(op_and_inputs(k)[0], ps.Cast) else k
    ways = pt.gammaln(count + n) - pt.gammaln(n) - pt.gammaln(k + 1)
    return pt.switch(k < 0, -np.inf, ways + logpow(1 - p, k) + logpow(p, n))


def _hypergeometric(
    plain: Variable, k: Variable, good: Variable, bad: Variable, n: Variable
) -> Variable:
    """Of the many ways to pair its `gammaln` terms, this one keeps the digits of a small sample."""
    if is_below(good, LARGE_SHAPE) and is_below(bad, LARGE_SHAPE):
        return plain
    ways = binomln(n, k) + log_rising(good - k + 1, k) + log_rising(bad - (n - k) + 1, n - k)
    is_possible = (k >= 0) & (k <= good) & (k <= n) & (n - k <= bad)
    return pt.switch(is_possible, ways - log_rising(good + bad - n + 1, n), -np.inf)


def _ex_gaussian(_: Variable, *arguments: Variable) -> Variable:
    """PyMC turns to a normal below `nu = sigma / 20`, which leaves `nu` without a gradient."""
    return applied(ex_gaussian_density, *arguments)


def _von_mises(_: Variable, x: Variable, mu: Variable, kappa: Variable) -> Variable:
    """The cosine rounds to 1 near the peak, and PyMC 6.3 overflows from a `kappa` of 710."""
    large = pt.maximum(kappa, LARGE_SHAPE)
    # The gradient of the scaled Bessel function is a difference, which cancels as `kappa` grows.
    series = 0.5 * pt.log(2 * math.pi / large) + (1 / 8 + 1 / (16 * large)) / large
    normaliser = pt.switch(kappa > LARGE_SHAPE, series, pt.log(2 * math.pi * i0e(kappa)))
    log = -2 * kappa * pt.sin((x - mu) / 2) ** 2 - normaliser
    return pt.switch((x >= -math.pi) & (x <= math.pi), log, -np.inf)


_STABLE: dict[Builder, Callable[..., Variable]] = {
    pm.Beta.logp: _beta,
    pm.Dirichlet.logp: _dirichlet,
    pm.ExGaussian.logp: _ex_gaussian,
    pm.Gamma.logp: _gamma,
    pm.HyperGeometric.logp: _hypergeometric,
    pm.InverseGamma.logp: _inverse_gamma,
    pm.NegativeBinomial.logp: _negative_binomial,
    pm.SkewStudentT.logp: _skew_student_t,
    pm.VonMises.logp: _von_mises,
}
"""Each takes PyMC's formula and then its arguments, and gives the formula to use."""

_NAN_AT_INFINITY = [
    kind.logp
    for kind in (
        *(pm.ExGaussian, pm.Gamma, pm.Gumbel, pm.InverseGamma, pm.Logistic, pm.LogNormal),
        *(pm.Moyal, pm.Rice, pm.SkewNormal, pm.SkewStudentT, pm.Wald, pm.Weibull),
    )
]
