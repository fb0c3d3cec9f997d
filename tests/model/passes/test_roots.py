import numpy as np
import pymc as pm
import pytest

from tests import oracle

X = np.linspace(-5, 5, 20)[:, None]
PROCESSES = {
    "smooth": lambda length: pm.gp.HSGP([100], c=1.5, cov_func=pm.gp.cov.ExpQuad(1, length)),
    "sum": lambda length: pm.gp.HSGP(
        [100], c=1.5, cov_func=pm.gp.cov.ExpQuad(1, length) + 2 * pm.gp.cov.ExpQuad(1, 2 * length)
    ),
    "periodic": lambda length: pm.gp.HSGPPeriodic(150, cov_func=pm.gp.cov.Periodic(1, 3, length)),
}


@pytest.mark.parametrize("kind", PROCESSES)
@pytest.mark.quick_every(2)
def test_a_spectral_density_that_underflows_leaves_the_gradient_right(kind):
    with pm.Model() as model:
        curve = PROCESSES[kind](pm.LogNormal("length")).prior("curve", X)
        pm.Normal("y", curve, observed=np.sin(X[:, 0]))
    target = oracle.target_of(model)
    position = np.r_[np.log(4), np.random.default_rng(0).normal(size=target.coordinates.size - 1)]
    step = 1e-6 * np.eye(len(position))[0]
    up, down = (target.logdensity_and_grad(position + sign * step)[0] for sign in (1, -1))
    gradient = target.logdensity_and_grad(position)[1]
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose(gradient[0], (up - down) / 2e-6, rtol=1e-5)
