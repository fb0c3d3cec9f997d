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
