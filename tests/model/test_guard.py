"""A faulty optimising pass costs a warning and time, never the answer."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import grad_scale

import leapjet as lj
from leapjet.model.passes import branches, least_squares
from tests.fitting import assert_normal, fit
from tests.oracle import assert_matches, target_of

SEEN = np.random.default_rng(0).normal(2, 1, 200)
FAULTS = {
    "value": lambda logp: logp * 1.00001,
    "gradient": lambda logp: grad_scale(logp, 1.00001),
    "nan": lambda logp: logp + np.nan,
}


def normal_mean():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), 1, observed=pm.Data("seen", SEEN))
    return model


@pytest.mark.parametrize("fault", FAULTS)
def test_a_mismatch_brings_back_the_plain_density(fault, monkeypatch):
    monkeypatch.setattr(least_squares, "summarised", lambda logp, *_: FAULTS[fault](logp))
    model = normal_mean()
    for _ in range(2):
        with pytest.warns(UserWarning, match="plain density is used"):
            logp, gradient = target_of(model).logdensity_and_grad(np.zeros(1))
        assert logp == pytest.approx(-(SEEN**2 + np.log(2 * np.pi)).sum() / 2, rel=1e-9)
        assert gradient == pytest.approx(SEEN.sum(), rel=1e-9)


def test_every_way_in_is_guarded(monkeypatch):
    monkeypatch.setattr(branches, "swept", lambda outputs, *_: [outputs[0] / 4])
    model = normal_mean()
    with pytest.warns(UserWarning, match="plain density is used"):
        assert_normal(fit(model, 500).posterior["mean"], SEEN.mean(), 200**-0.5)
    with pytest.warns(UserWarning, match="plain density is used"):
        assert lj.compile(model).logp_and_grad({"mean": 0.0})[1]["mean"] == pytest.approx(
            SEEN.sum()
        )
    with pytest.warns(UserWarning, match="plain density is used"):
        lj.posterior(model)


def test_check_sees_the_density_that_is_sampled(monkeypatch):
    monkeypatch.setattr(least_squares, "summarised", lambda logp, *_: logp / 4)
    monkeypatch.setattr("leapjet.model.guard.agrees", lambda *_: True)
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        assert [problem.kind for problem in lj.check(normal_mean()).problems] == ["disagreement"]


@pytest.mark.filterwarnings("error:An optimisation")
def test_a_pass_that_follows_a_loop_is_kept():
    with pm.Model() as model:
        path = pytensor.scan(
            lambda last, rate: pt.tanh(last * rate + 1),
            outputs_info=[pt.zeros(())],
            non_sequences=[pm.Normal("rate")],
            n_steps=20,
            return_updates=False,
        )
        pm.Bernoulli("y", logit_p=path, observed=pm.Data("seen", np.arange(20) % 2))
    assert target_of(model).bound.verdicts["guard"]
    assert_matches(model)
