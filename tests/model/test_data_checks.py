"""Data that would give a finite, wrong density is refused on every way in."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytest

import leapjet as lj
from tests.fitting import fit
from tests.oracle import target_of

GAP = np.array([1.0, np.nan, -1.0])


def threshold():
    with pm.Model() as model:
        mean = pm.math.switch(pm.Data("dose", np.ones(3)) > 0, pm.Normal("a"), pm.Normal("b"))
        pm.Normal("y", mean, observed=np.zeros(3))
    return model


@pytest.mark.exhaustive
def test_the_op_checks_each_data_set_that_it_is_given():
    model = threshold()
    mean = lj.posterior(model, draws=5, tune=0, chains=1)["a"].mean()
    function = pytensor.function([], mean, mode=lj.MODE)
    assert np.isfinite(function())
    model["dose"].set_value(GAP)
    with pytest.raises(lj.LeapjetError, match="'dose' holds nan"):
        function()


def test_traced_data_with_a_gap_has_no_density_and_no_draws():
    compiled, doses = lj.compile(threshold()), np.stack([np.ones(3), GAP])
    logps = jax.vmap(lambda dose: compiled.logp({"a": 0.0, "b": 0.0}, {"dose": dose}))(doses)
    assert np.isfinite(logps).tolist() == [True, False]
    draws = jax.vmap(lambda dose: compiled.sample(0, {"dose": dose}, draws=2, tune=0)[0])(doses)
    assert np.isnan(draws["a"]).all(axis=(1, 2)).tolist() == [False, True]


def test_fractions_in_a_count_are_refused_and_whole_floats_are_not():
    with pm.Model() as model:
        hits = pm.Data("hits", np.arange(3.0))
        pm.Binomial("y", 9, pm.Beta("p", 1, 1), observed=hits)
    assert np.isfinite(target_of(model).logdensity_and_grad(np.zeros(1))[0])
    pm.set_data({"hits": [5.0, 3.5, 4.0]}, model)
    prior = lj.sample_prior_predictive(2, model, var_names=["p"], progressbar=False).prior
    for call in (
        lambda: fit(model),
        lambda: lj.compile(model).logp({"p_logodds__": 0.0}),
        lambda: lj.compile(model).sample(0),
        lambda: lj.compute_log_likelihood(prior, model=model, extend_inferencedata=False),
    ):
        with pytest.raises(lj.LeapjetError, match=r"'y' takes whole numbers, but 'hits'.* 3\.5"):
            call()
