"""The updates of discrete unknowns see the density that NUTS sees, where a link saturates."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import leapjet as lj
from leapjet.backend.precision import FLOAT64
from tests.model.discrete.test_plan import assert_sound, colours, planned

X = np.array([12.0, 45.0])
# The outcome, and the log likelihood of each row's X and z.
OUTCOMES = {
    "probit": (
        lambda x, z: pm.Bernoulli("y", pm.math.invprobit(x + z), observed=0 * x),
        lambda x, z: special.log_ndtr(-x - z),
    ),
    "masked": (
        lambda x, z: pm.Bernoulli("y", z * pm.math.invprobit(pm.Flat("a") + x), observed=0 * x),
        lambda x, z: z * special.log_ndtr(-x),
    ),
    "inflated": (
        lambda x, z: pm.ZeroInflatedPoisson("y", pm.math.invprobit(z - x), 2, observed=0 * x + 1),
        lambda x, z: special.log_ndtr(z - x) + stats.poisson.logpmf(1, 2),
    ),
    "weight_at_an_end": (
        lambda x, z: pm.ZeroInflatedPoisson("y", 1.0 * z, 20 * x, observed=0 * x),
        lambda x, z: -20 * x * z,
    ),
    "ordered": (
        lambda x, z: pm.OrderedProbit("y", x + z, np.arange(3.0), observed=0 * x),
        lambda x, z: special.log_ndtr(-x - z),
    ),
}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("masked", 2),
        pytest.param("probit", 1, marks=pytest.mark.exhaustive),
        *(pytest.param(n, 2, marks=pytest.mark.exhaustive) for n in OUTCOMES if n != "masked"),
    ],
)
def test_a_discrete_update_has_the_density_of_a_saturated_link(name, rows):
    (observe, log_likelihood), x = OUTCOMES[name], X[:rows]
    with pm.Model() as model:
        observe(x, pm.Bernoulli("z", np.float64(0.5), shape=rows))
    (block,), point = planned(model)
    assert (block.independence is None) == (rows == 1)
    reals = {name: value for name, value in point.items() if name != "z"}
    for z in (np.zeros(rows, int), np.ones(rows, int)):
        with FLOAT64.scope():
            pieces, _ = block.density.trace.call(block.density.arguments, *reals.values(), z)
        total = sum(np.asarray(piece).sum() for piece in pieces)
        found = [total, lj.compile(model).logp_and_grad(point | {"z": z})[0]]
        np.testing.assert_allclose(found, np.sum(log_likelihood(x, z) + np.log(0.5)), 1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [pm.OrderedLogistic, pm.OrderedProbit])
def test_ordered_unknowns_are_updated_all_at_once(family):
    with pm.Model() as model:
        family("z", pm.Normal("mu", shape=6), np.arange(2.0), initval=np.ones(6, int))
    assert colours(assert_sound(model)) == 1
