"""Weights of exactly 0 or 1, and links that round to them, against mpmath."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import leapjet as lj
from leapjet.model import pipeline
from tests.model.passes.host import as_lowered, plain_density, with_gradient

FAR = [-45.0, -45.0, -9.0, -9.0, 0.0, 0.5, 9.0, 9.0, 45.0, 45.0]
EITHER = [0, 1] * 5


def logistic(z):
    return 1 / (1 + mp.exp(-z))


def poisson(y, mu):
    return mp.exp(-mu) * mu**y / mp.factorial(y)


def log_normal(y, mu):
    return mp.npdf(mp.log(y), mu) / y if y > 0 else 0


def by_hand(p, mu, y):
    zero = pt.log1p(-p) + pt.switch(pt.eq(y, 0), 0, -np.inf)
    pm.Potential("y", pt.logaddexp(zero, pt.log(p) + pm.logp(pm.Poisson.dist(mu), y)))


def mixture(p, mu, y):
    parts = [pm.Normal.dist(mu), pm.LogNormal.dist(mu)]
    pm.Mixture("y", pt.stack([1 - p, p], axis=-1), parts, observed=y)


# An outcome from a weight and a mean, and its density where `q` is `1 - p`.
OUTCOMES = {
    "bernoulli": (lambda p, mu, y: pm.Bernoulli("y", p, observed=y), lambda p, q, mu, y: [q, p][y]),
    "binomial": (
        lambda p, mu, y: pm.Binomial("y", 2, p, observed=2 * y),
        lambda p, q, mu, y: [q, p][y] ** 2,
    ),
    "zero_inflated": (
        lambda p, mu, y: pm.ZeroInflatedPoisson("y", p, mu, observed=y),
        lambda p, q, mu, y: q * (y == 0) + p * poisson(y, mu),
    ),
    "by_hand": (by_hand, lambda p, q, mu, y: q * (y == 0) + p * poisson(y, mu)),
    "hurdle": (
        lambda p, mu, y: pm.HurdleLogNormal("y", p, mu, 1, observed=y),
        lambda p, q, mu, y: p * log_normal(y, mu) if y else q,
    ),
    "mixture": (mixture, lambda p, q, mu, y: q * mp.npdf(y, mu) + p * log_normal(y, mu)),
}

# A weight from an unknown and a predictor, it and its complement, predictors and outcomes.
WEIGHTS = {
    "probit": (
        lambda a, x: pm.math.invprobit(a * x),
        lambda a, x: (mp.ncdf(a * x), mp.ncdf(-a * x)),
        FAR,
        EITHER,
    ),
    "erf": (
        lambda a, x: 0.5 + 0.5 * pt.erf(a * x),
        lambda a, x: (mp.erfc(-a * x) / 2, mp.erfc(a * x) / 2),
        FAR,
        EITHER,
    ),
    "one_probit": (
        lambda a, x: pm.math.invprobit(a * x),
        lambda a, x: (mp.ncdf(a * x), mp.ncdf(-a * x)),
        45.0,
        EITHER,
    ),
    "logit": (
        lambda a, x: pm.math.sigmoid(20 * a * x),
        lambda a, x: (logistic(20 * a * x), logistic(-20 * a * x)),
        FAR,
        EITHER,
    ),
    "absent": (
        lambda a, x: pm.math.sigmoid(a) * x,
        lambda a, x: (logistic(a) * x, 1 - logistic(a) * x),
        [0.0, 1.0, 1.0],
        [0, 0, 1],
    ),
    "masked_probit": (
        lambda a, x: pm.math.invprobit(45 * a * x) * x,
        lambda a, x: (mp.ncdf(45 * a * x) * x, 1 - x + x * mp.ncdf(-45 * a * x)),
        [0.0, 0.02, 0.5, 1.0, 1.0],
        [0, 0, 1, 0, 1],
    ),
    "at_both_ends": (lambda a, x: a + x, lambda a, x: (a + x, 1 - a - x), [-1.0, 0.0], [0, 1]),
    "one_at_zero": (lambda a, x: a + x, lambda a, x: (a + x, 1 - a - x), -1.0, [0, 0]),
    "one_at_one": (lambda a, x: a + x, lambda a, x: (a + x, 1 - a - x), 0.0, [1, 1]),
}
QUICK = [
    ("binomial", "probit"),
    ("zero_inflated", "probit"),
    ("bernoulli", "masked_probit"),
    ("hurdle", "logit"),
    ("hurdle", "at_both_ends"),
    ("mixture", "absent"),
    ("zero_inflated", "at_both_ends"),
]


def case(outcome, weight, hold):
    """The model, and its density and gradient where `a` is 1 and `mu` is 2."""
    (observe, density), (link, sides, x, y) = OUTCOMES[outcome], WEIGHTS[weight]
    with pm.Model() as model:
        p = link(pm.Flat("a"), hold("x", np.array(x)))
        observe(p, pm.Flat("mu"), hold("seen", np.array(y)))

    def logp(a, mu):
        rows = zip(np.broadcast_to(x, len(y)).tolist(), y, strict=True)
        return sum(mp.log(density(*sides(a, x), mu, y)) for x, y in rows)

    with mp.workdps(40):
        return model, [float(mp.diff(logp, (1, 2), order)) for order in ((0, 0), (1, 0), (0, 1))]


def simplified(model):
    return pipeline.passed(model.value_vars, [plain_density(model)], pipeline.SPEED).outputs[0]


def as_array(name, values):
    return values


def assert_right_on_host(outcome, weight, hold, rewrite):
    model, expected = case(outcome, weight, hold)
    point = dict(zip(model.value_vars, (1.0, 2.0), strict=True))
    found = as_lowered(with_gradient(rewrite(model), point), point)
    np.testing.assert_allclose(found, expected, 1e-10, 1e-12)


@pytest.mark.parametrize(("outcome", "weight"), QUICK)
def test_a_weight_at_an_end_has_its_density_and_gradient(outcome, weight):
    assert_right_on_host(outcome, weight, as_array, plain_density)


@pytest.mark.exhaustive
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_every_outcome_takes_every_weight(outcome, weight):
    assert_right_on_host(outcome, weight, as_array, simplified)
    assert_right_on_host(outcome, weight, pm.Data, simplified)


@pytest.mark.parametrize(("precision", "rtol"), [("float64", 1e-12), ("float32", 1e-5)])
def test_the_device_follows_a_probit_far_into_its_tails(precision, rtol):
    model, expected = case("zero_inflated", "probit", pm.Data)
    logp, gradient = lj.compile(model, precision=precision).logp_and_grad({"a": 1.0, "mu": 2.0})
    np.testing.assert_allclose([logp, gradient["a"], gradient["mu"]], expected, rtol)


def test_an_absent_component_may_be_far_likelier_than_the_rest():
    with pm.Model() as model:
        share = pm.math.sigmoid(pm.Flat("odds")) * pm.Data("possible", 0.0)
        means = pm.Flat("shift") + np.array([0.0, 100.0])
        pm.NormalMixture("y", pt.stack([1 - share, share]), means, observed=[100.0])
    point = dict.fromkeys(model.value_vars, 0.0)
    found = as_lowered(with_gradient(plain_density(model), point), point)
    np.testing.assert_allclose(found, [stats.norm.logpdf(100), 0, 100])
