"""A model that differs from an earlier one only in its numbers runs that one's programs."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

from leapjet.backend import cache
from leapjet.lowering import reuse
from tests.fitting import assert_normal, compilations, fit
from tests.oracle import assert_matches, target_of

PRIORS = {
    "normal": lambda n: pm.Normal("x", n - 1, n),
    "vector": lambda n: pm.Normal("x", [0, n], [1, 2 * n]),
    "half normal": lambda n: pm.HalfNormal("x", n),
    "half Cauchy": lambda n: pm.HalfCauchy("x", n),
    "gamma": lambda n: pm.Gamma("x", n, 1 / n),
    "beta": lambda n: pm.Beta("x", n, 3 * n),
    "exponential": lambda n: pm.Exponential("x", n),
    "Student": lambda n: pm.StudentT("x", nu=3 * n, mu=n, sigma=n),
    "uniform": lambda n: pm.Uniform("x", 0, 2 * n),
    "truncated normal": lambda n: pm.TruncatedNormal("x", n - 1, n, lower=0),
    "truncated": lambda n: pm.Truncated("x", pm.Logistic.dist(0.5 * n, 1.5 * n), lower=0),
    "Dirichlet": lambda n: pm.Dirichlet("x", np.array([1.0, 2.0, 3.0]) * n),
    "zero sum": lambda n: pm.ZeroSumNormal("x", 1.5 * n, shape=3),
    "centred": lambda n: pm.Normal("x", pm.Normal("m", 0, n), pm.HalfNormal("s", n), shape=4),
    "label": lambda n: pm.Normal("x", pm.Bernoulli("z", 0.2 * n), n),
    "walk": lambda n: pm.GaussianRandomWalk("x", 0, n, init_dist=pm.Normal.dist(0, n), steps=3),
}


def with_prior(name, number):
    with pm.Model() as model:
        x = PRIORS[name](number)
        pm.Normal("y", x.sum(), number, observed=np.array([0.3, 1.1, 0.7]) * number)
    return model


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.quick_every(3)
def test_other_numbers_give_the_same_code_and_their_own_density(name):
    first, edited = with_prior(name, 1), with_prior(name, 2.5)
    assert_matches(first)
    assert target_of(edited).code.key == target_of(first).code.key
    with compilations() as compiled:
        assert_matches(edited)
    assert not compiled


def test_a_huge_shape_still_gets_the_formula_that_keeps_its_digits():
    def density(shape):
        with pm.Model() as model:
            pm.Gamma("x", shape, shape)
        return target_of(model).logdensity_and_grad(np.zeros(1))[0]

    density(2)
    assert density(1e18) == pytest.approx(0.5 * np.log(1e18 / (2 * np.pi)), abs=1e-9)


def test_an_edit_to_an_impossible_parameter_is_not_hidden_by_the_earlier_program():
    def density(scale):
        with pm.Model() as model:
            pm.Normal("x", 0, scale)
        return target_of(model).logdensity_and_grad(np.zeros(1))[0]

    assert [density(1.0), density(-1.0)] == [pytest.approx(-0.5 * np.log(2 * np.pi)), -np.inf]


def regression(scale, rows):
    rng = np.random.default_rng(0)
    x, group, noise = rng.normal(size=400)[:rows], np.arange(rows) % 8, rng.normal(size=400)[:rows]
    with pm.Model() as model:
        effect = pm.HalfNormal("spread", scale) * pm.Normal("offset", shape=8)
        mean = pm.Normal("slope", 0, scale) * x + effect[group]
        pm.StudentT("y", nu=4, mu=mean, sigma=scale, observed=x + group / 4 + noise)
    return model


def test_an_edit_compiles_nothing_and_has_the_draws_of_a_first_fit(monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    fit(regression(1, 380))
    with compilations() as compiled:
        edited = fit(regression(0.7, 371))
    assert not compiled
    cache._recent.clear()
    reuse._remembered.clear()
    with compilations() as compiled:
        first = fit(regression(0.7, 371))
    assert compiled
    xr.testing.assert_equal(edited.posterior.dataset, first.posterior.dataset)


@pytest.mark.parametrize("rows", [(130, 135), (300_000, 310_000)], ids=["padded", "large"])
def test_sufficient_statistics_serve_other_rows_with_their_exact_posterior(rows, monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    for count, scale in zip(rows, (1, 0.1), strict=True):
        y = np.random.default_rng(count).normal(3, 2, count)
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mean", 0, scale), 2, observed=y)
        with compilations() as compiled:
            result = fit(model, 1000).posterior
        precision = count / 4 + scale**-2
        assert result.attrs["optimizations"] == ["sufficient_statistics"]
        assert_normal(result["mean"], y.sum() / 4 / precision, precision**-0.5)
    assert not compiled
