"""What decides a forward draw, and what its errors blame."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj

PLAIN = {"random_seed": 1, "progressbar": False, "return_inferencedata": False}


@pytest.mark.parametrize(
    "draw",
    [
        lambda **options: lj.sample_prior_predictive(5, **options),
        lambda **options: lj.sample_posterior_predictive([{"mu": 0.0}], **options),
    ],
    ids=["prior", "posterior"],
)
def test_seeded_draws_do_not_depend_on_the_order_of_var_names(draw):
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Normal("a", mu, observed=0.0)
        pm.Normal("b", mu, observed=0.0)
        default = draw(**PLAIN)
        backwards = draw(var_names=[*default][::-1], **PLAIN)
    for name, values in default.items():
        np.testing.assert_allclose(backwards[name], values)


@pytest.mark.parametrize("family", [pm.ZeroInflatedPoisson, pm.HurdleLogNormal])
def test_a_weight_above_one_is_named(family):
    with pm.Model(), pytest.raises(lj.LeapjetError, match=r"'y'.*psi must be in \[0, 1\]"):
        family("y", psi=pm.Uniform("psi", 1.1, 2), mu=2, observed=0)
        lj.sample_prior_predictive(5, **PLAIN)
