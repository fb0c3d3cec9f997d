"""Ordered categories far from their cutpoints, beside mpmath."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import leapjet as lj
from tests.model.passes.tails.oracle import assert_density, logistic_mass, normal_mass

slow = pytest.mark.exhaustive
# Every category meets every place, and each row has its own weight in the gradient.
PLACES = np.repeat([-1000.0, -40.0, 0.2, 41.0, 1003.0], 4)
SEEN = np.tile(np.arange(4), 5)
STEPS = np.array([0.0, 1.0, 2.5])
POINT = {"eta": 1.0, "cut": 0.3}
FAMILIES = {"probit": (pm.OrderedProbit, normal_mass), "logit": (pm.OrderedLogistic, logistic_mass)}


def log_masses(mass, cuts, etas, firsts=SEEN, lasts=SEEN, sigma=1):
    """The log probability that each row lies in the categories from its first to its last."""
    ends = [-mp.inf, *cuts, mp.inf]
    rows = zip(etas, firsts, lasts, strict=True)
    return sum(mp.log(mass((ends[a] - x) / sigma, (ends[b + 1] - x) / sigma)) for x, a, b in rows)


def unknowns():
    return pm.Flat("eta") * PLACES, pm.Flat("cut") + STEPS


@pytest.mark.parametrize(
    ("name", "compute_p"),
    [("probit", True), ("logit", True), *(pytest.param(n, False, marks=slow) for n in FAMILIES)],
)
@pytest.mark.quick_every(2)
def test_every_category_is_right_far_from_the_cutpoints(name, compute_p):
    family, mass = FAMILIES[name]
    with pm.Model() as model:
        family("y", *unknowns(), compute_p=compute_p, observed=SEEN)

    def log_density(eta, cut):
        return log_masses(mass, cut + STEPS, eta * PLACES)

    assert_density(model, POINT, log_density, single=not compute_p)


@slow
@pytest.mark.parametrize("shape", [(), PLACES.shape])
def test_a_probit_takes_an_unknown_scale(shape):
    with pm.Model() as model:
        eta, cuts = unknowns()
        pm.OrderedProbit("y", eta, cuts, pm.Flat("sigma") * np.ones(shape), observed=SEEN)

    def log_density(eta, cut, sigma):
        return log_masses(normal_mass, cut + STEPS, eta * PLACES, sigma=sigma)

    assert_density(model, POINT | {"sigma": 0.7}, log_density)


@slow
@pytest.mark.parametrize(("name", "count"), [("probit", 1), ("probit", 2), ("logit", 1)])
def test_there_may_be_few_cutpoints_and_one_predictor(name, count):
    family, mass = FAMILIES[name]
    seen = np.arange(count + 1)
    with pm.Model() as model:
        family("y", pm.Flat("eta"), STEPS[:count], observed=seen)

    def log_density(eta):
        return log_masses(mass, STEPS[:count], [eta] * len(seen), seen, seen)

    assert_density(model, {"eta": 1000.0}, log_density)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_predictor_may_be_data_and_the_first_cutpoint_fixed(name):
    family, mass = FAMILIES[name]
    with pm.Model() as model:
        cuts = pt.stack([0.0, pm.Flat("cut"), 2.0])
        family("y", PLACES, cuts, observed=pm.Data("seen", SEEN))
    assert_density(model, {"cut": 0.3}, lambda c: log_masses(mass, [0, c, 2], PLACES))


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_both_tails_and_the_mass_are_right_in_a_potential(name):
    family, mass = FAMILIES[name]
    with pm.Model() as model:
        base = family.dist(*unknowns())
        pm.Potential("y", pm.logcdf(base, SEEN) + 2 * pm.logccdf(base, 1) + pm.logp(base, SEEN))

    def log_density(eta, cut):
        rows, ones = (mass, cut + STEPS, eta * PLACES), np.ones_like(SEEN)
        tails = log_masses(*rows, 0 * ones, SEEN) + 2 * log_masses(*rows, 2 * ones, 3 * ones)
        return tails + log_masses(*rows)

    assert_density(model, POINT, log_density)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_categories_may_be_censored(name):
    family, mass = FAMILIES[name]
    with pm.Model() as model:
        pm.Censored("y", family.dist(*unknowns()), 1, 3, observed=np.maximum(SEEN, 1))

    def log_density(eta, cut):
        return log_masses(mass, cut + STEPS, eta * PLACES, SEEN * (SEEN > 1), np.maximum(SEEN, 1))

    assert_density(model, POINT, log_density)


@slow
@pytest.mark.parametrize("compute_p", [True, False])
def test_a_multinomial_is_right_far_from_the_cutpoints(compute_p):
    with pm.Model() as model:
        eta, cuts = unknowns()
        counts = np.eye(4)[SEEN]
        pm.OrderedMultinomial("y", eta, cuts, n=1, compute_p=compute_p, observed=counts)

    def log_density(eta, cut):
        return log_masses(logistic_mass, cut + STEPS, eta * PLACES)

    assert_density(model, POINT, log_density, single=compute_p)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_cutpoints_out_of_order_are_impossible_however_far_away(name):
    with pm.Model() as model:
        FAMILIES[name][0]("y", 1000.0, pm.Flat("cuts", shape=3), observed=3)
    assert lj.compile(model).logp_and_grad({"cuts": np.array([1.0, 0.0, 2.0])})[0] == -np.inf
