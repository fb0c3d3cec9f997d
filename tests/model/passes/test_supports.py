"""A value outside the support has a log density of -inf."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions.distribution import support_point
from scipy import special, stats

from leapjet.model import pipeline
from leapjet.model.terms import pointwise_terms
from tests.model.passes.host import as_lowered, lowered, plain_density, with_gradient
from tests.models.distributions import CASES

STRAYS = [-1e6, -7, -1, -1e-9, 0, 1, 1.5, 50, 1e6]


def densities_at(name, strays):
    """The density of a case's variable, with each stray in turn as its first entry."""
    model = CASES[name]()
    y = model["y"]
    supports = [
        *map(support_point, model.free_RVs),
        *map(model.rvs_to_values.get, model.observed_RVs),
    ]
    typical = dict(zip(model.basic_RVs, as_lowered(supports, {}), strict=True))
    inputs = {rv: rv.type() for rv in model.basic_RVs}
    (term,) = pointwise_terms(model, [y], inputs)
    term = pipeline.plain_density([*inputs.values()], *pipeline.as_written([term]))
    copies = np.repeat(np.array(typical[y])[None], len(strays), axis=0)
    copies.reshape(len(strays), -1)[:, 0] = strays
    point = {inputs[rv]: value for rv, value in typical.items()}
    density = lowered([term], point)
    return [density(point | {inputs[y]: values}) for values in copies]


@pytest.mark.parametrize(
    ("name", "strays"), [("LogitNormal", [0, 1]), ("CustomDist_dist", [-1]), ("Wishart", [-1])]
)
def test_a_value_outside_the_support_is_impossible(name, strays):
    for (density,) in densities_at(name, strays):
        assert np.sum(density) == -np.inf


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_no_finite_value_has_an_undefined_density(name):
    assert not np.isnan(densities_at(name, STRAYS)).any()


def test_a_mixture_takes_a_value_at_the_end_of_one_component():
    with pm.Model() as model:
        parts = [pm.DiracDelta.dist(0.0), pm.LogitNormal.dist(pm.Flat("mu"), 1)]
        pm.Mixture("y", [0.5, 0.5], parts, observed=[0.0, 0.3])
    point = dict.fromkeys(model.value_vars, 0.0)
    found = as_lowered(with_gradient(plain_density(model), point), point)
    logit = special.logit(0.3)
    np.testing.assert_allclose(found, [np.log(0.25 * stats.norm.pdf(logit) / 0.21), logit])
