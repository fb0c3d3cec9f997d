"""The reason that is given for slow mixing."""

import numpy as np
import pymc as pm
import pytest

from tests.results.synthetic import SHAPE, correlated, said


@pytest.mark.parametrize(("slow", "is_scale"), [("length", True), ("noise", False)])
def test_a_slow_hyperparameter_is_named_with_what_it_scales(slow, is_scale):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 9)[:, None]
    with pm.Model() as model:
        process = pm.gp.HSGP(m=[20], c=2, cov_func=pm.gp.cov.ExpQuad(1, pm.LogNormal("length")))
        pm.Normal("y", process.prior("f", x), pm.LogNormal("noise"), observed=x[:, 0])
    draws = {
        name: np.exp(correlated(rng, SHAPE, 0.95 * (name == slow))) for name in ("length", "noise")
    }
    text = said(draws | {"f_hsgp_coeffs": rng.normal(size=(*SHAPE, 20))}, model=model)
    assert ("sets the scale of the 20 entries of 'f_hsgp_coeffs'" in text) == is_scale
    assert ("mix slowly there" in text) != is_scale


@pytest.mark.parametrize(("slow", "advised"), [("offset", "its scale 'spread'"), ("level", None)])
def test_no_prior_but_that_of_a_scale_is_to_be_tightened(slow, advised):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        effects = pm.HalfNormal("spread") * pm.Normal("offset", shape=20)
        pm.Normal("y", pm.Normal("level") + effects, observed=np.zeros(20))
    draws = {name: correlated(rng, SHAPE, 0.95 * (name == slow)) for name in ("level", "offset")}
    draws["offset"] = np.dstack([draws["offset"], rng.normal(size=(*SHAPE, 19))])
    text = said(draws | {"spread": np.exp(rng.normal(size=SHAPE))}, model=model)
    assert "take more draws" in text
    assert f"give {advised} a more" in text if advised else "prior" not in text
