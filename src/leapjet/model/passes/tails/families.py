"""These tables say which stable formula stands for each of PyMC's log CDFs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from leapjet.model.passes.families import logit_of
from leapjet.model.passes.formula import applied
from leapjet.model.passes.scalar_ops import gated
from leapjet.model.patterns import Builder, is_data
from leapjet.numerics.special import distribution_tails as tails
from leapjet.numerics.special import standard_tails

# Where the log CDFs at its ends differ by this, both ways to an interval's mass are good to 1e-9.
NARROW = 1e-6


class Sides(NamedTuple):
    """These are the logs of a probability and of one minus it."""

    own: Variable
    opposite: Variable


_FAMILIES: dict[pm.Distribution, tails.Family] = {
    pm.Beta: tails.beta,
    pm.Cauchy: tails.cauchy,
    pm.DiscreteUniform: tails.discrete_uniform,
    pm.DiscreteWeibull: tails.discrete_weibull,
    pm.ExGaussian: tails.ex_gaussian,
    pm.Exponential: tails.exponential,
    pm.Gamma: tails.gamma,
    pm.Gumbel: tails.gumbel,
    pm.HalfCauchy: tails.half_cauchy,
    pm.HalfNormal: tails.half_normal,
    pm.InverseGamma: tails.inverse_gamma,
    pm.Kumaraswamy: tails.kumaraswamy,
    pm.Laplace: tails.laplace,
    pm.Logistic: tails.logistic,
    pm.LogNormal: tails.log_normal,
    pm.Moyal: tails.moyal,
    pm.Normal: tails.normal,
    pm.Pareto: tails.pareto,
    pm.Poisson: tails.poisson,
    pm.SkewStudentT: tails.skew_student_t,
    pm.StudentT: tails.student_t,
    pm.Triangular: tails.triangular,
    pm.Uniform: tails.uniform,
    pm.Wald: tails.wald,
    pm.Weibull: tails.weibull,
}
# The last parameter of these is a probability.
_TRIALS: dict[pm.Distribution, tails.Family] = {
    pm.Bernoulli: tails.bernoulli,
    pm.Binomial: tails.binomial,
    pm.Geometric: tails.geometric,
    pm.NegativeBinomial: tails.negative_binomial,
}


def at(family: tails.Family, *arguments: Variable) -> Sides:
    """Give the log CDF of a family, and its log survival."""
    return Sides(applied(family, *arguments, part=0), applied(family, *arguments, part=1))


def above(family: tails.Family, *arguments: Variable) -> Sides:
    """Give the log survival of a family, and its log CDF."""
    return Sides(*reversed(at(family, *arguments)))


def between(start: Sides, end: Sides) -> Variable:
    """Give log(F(end) - F(start)) from the log CDF and the log survival at both."""
    return applied(standard_tails.between, *start, *end)


def narrow_mass(
    mass: Variable, start: Sides, end: Sides, density: Builder, *arguments: Variable
) -> Variable:
    """Give `mass`, or where the CDFs at both ends cancel, the density times the width.

    The `arguments` are the two ends, and then the parameters of the log `density`.
    """
    is_close = (end.own - start.own < NARROW) & (start.opposite - end.opposite < NARROW)
    a, b, *parameters = (x if is_data(x) else gated(x, is_close) for x in arguments)
    middle = density(a + (b - a) / 2, *parameters)
    is_narrow = is_close & (b > a) & (abs(density(a, *parameters) - middle) < 100 * NARROW)
    return pt.switch(is_narrow, middle + pt.log(b - a), mass)


def _at_logit(family: tails.Family, *arguments: Variable) -> Sides:
    """A probability that has rounded to 1 does no harm, if the graph shows its logit."""
    *others, p = arguments
    p = p.astype("float64")
    logit = logit_of(p)
    return at(family, *others, pt.log(p) - pt.log1p(-p) if logit is None else logit)


def _discrete_weibull_mass(k: Variable, *parameters: Variable) -> Sides:
    """PyMC subtracts two survivals, which underflow."""
    mass = between(*(at(tails.discrete_weibull, end, *parameters) for end in (k - 1, k)))
    return Sides(mass, pt.log1mexp(mass))


def _beta_binomial(x: Variable, n: Variable, a: Variable, b: Variable) -> Sides:
    """More than k successes are at most n - k - 1 failures."""
    logcdf, k = pm.BetaBinomial.logcdf, pt.floor(pt.clip(x, -1, n))
    return Sides(logcdf(k, n, a, b), logcdf(n - k - 1, n, b, a))


def _hypergeometric(x: Variable, good: Variable, bad: Variable, n: Variable) -> Sides:
    """More than k good draws are at most n - k - 1 bad ones."""

    def logcdf(k: Variable, good: Variable, bad: Variable) -> Variable:
        least, most = pt.maximum(n - bad, 0), pt.minimum(good, n)
        counts = pt.arange(least, pt.clip(k, least, most) + 1)
        total = pt.logsumexp(pm.HyperGeometric.logp(counts, good, bad, n))
        return pt.switch(k < least, -np.inf, pt.switch(k < most, total, 0))

    k = pt.floor(x)
    return Sides(logcdf(k, good, bad), logcdf(n - k - 1, bad, good))


DENSITIES: dict[Builder, Builder] = {
    kind.logcdf: kind.logp for kind in _FAMILIES if issubclass(kind, pm.Continuous)
}
"""Each continuous log CDF is paired with the log density, which takes the same arguments."""

KNOWN: list[tuple[Builder, Callable[..., Sides]]] = [
    *((kind.logcdf, partial(at, family)) for kind, family in _FAMILIES.items()),
    *((kind.logcdf, partial(_at_logit, family)) for kind, family in _TRIALS.items()),
    (pm.Normal.logccdf, partial(above, tails.normal)),
    (pm.LogNormal.logccdf, partial(above, tails.log_normal)),
    (pm.DiscreteWeibull.logp, _discrete_weibull_mass),
    (pm.BetaBinomial.logcdf, _beta_binomial),
    (pm.HyperGeometric.logcdf, _hypergeometric),
]
"""Each of these functions of PyMC's is paired with what to build from its arguments instead."""
