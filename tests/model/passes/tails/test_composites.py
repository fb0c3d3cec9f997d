"""Where PyMC is right, distributions that are built from others still agree with it."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj
from tests.oracle import reference

pytestmark = pytest.mark.exhaustive

BASES = {
    "hurdle": lambda p: pm.HurdlePoisson.dist(p, 4 * p),
    "inflated": lambda p: pm.ZeroInflatedBinomial.dist(p, 9, p),
    "mixture": lambda p: pm.NormalMixture.dist([p, 1 - p], [p, 2], 1.0),
    "truncated_normal": lambda p: pm.TruncatedNormal.dist(p, 2, lower=0, upper=9),
    "truncated_gamma": lambda p: pm.Truncated.dist(pm.Gamma.dist(2, p), 0.5, 9),
    "categorical": lambda p: pm.Categorical.dist(pm.math.softmax(p * np.arange(5))),
    "ordered": lambda p: pm.OrderedLogistic.dist(p, np.arange(4.0)),
}


@pytest.mark.parametrize("name", BASES)
def test_a_censored_composite_agrees_with_pymc_in_the_bulk(name):
    with pm.Model() as model:
        pm.Censored("y", BASES[name](pm.Flat("p")), lower=1, upper=3, observed=[1, 2, 3])
    point = {"p": np.float64(0.4)}
    (logp, slopes), (right, right_slopes) = (
        evaluate(point) for evaluate in (lj.compile(model).logp_and_grad, reference(model))
    )
    np.testing.assert_allclose([logp, slopes["p"]], [right, right_slopes["p"]], rtol=1e-6)
