"""The density of the rows is the model's, and the approximation is exact where all is normal."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from leapjet.errors import UnsupportedError
from leapjet.inference.effects.marginal import Marginal
from leapjet.target.effects import bind_effects
from tests.oracle import reference, target_of

N = 70
rng = np.random.default_rng(0)
Y, X, GROUP = rng.normal(size=N), rng.normal(size=(N, N)), rng.integers(5, size=N)
RING = np.roll(np.eye(N, dtype=int), 1, 0) + np.roll(np.eye(N, dtype=int), -1, 0)
FIRST = {"init_dist": pm.Normal.dist(0, 2), "shape": N}


def nested_sums(scale):
    slope = (scale**2 * pm.Normal("turns", shape=N)).cumsum()
    return (0.1 + slope + scale * pm.Normal("shocks", shape=N)).cumsum()


def process(scale):
    kernel = pm.gp.cov.Matern32(1, scale)(np.arange(N)[:, None] / 5)
    return pt.linalg.cholesky(kernel) @ pm.Normal("z", shape=N)


def rows_of_two(scale):
    factor = pt.stack([scale, 0, 0.5, 1]).reshape((2, 2))
    return (pm.MvNormal("pairs", np.ones(2), chol=factor, shape=(5, 2))[GROUP] * X[:, :2]).sum(1)


EFFECTS = {
    "centred": lambda s: pm.Normal("a", pm.Normal("mean"), s, shape=5)[GROUP],
    "offsets": lambda s: (s * pm.Normal("a", shape=5))[GROUP] - pm.Normal("b", shape=N) / s,
    "walk": lambda s: X[0] * pm.GaussianRandomWalk("a", sigma=s, **FIRST),
    "autoregression": lambda s: pm.AR("a", [0.5, 0.2], s, **FIRST),
    "nested sums": nested_sums,
    "sums in columns": lambda s: (s * pm.Normal("a", shape=(N // 2, 2))).cumsum(0).ravel(),
    "map": lambda s: s * pm.ICAR("a", W=RING) + pm.Normal("intercept"),
    "conditional map": lambda s: pm.CAR("a", pm.Normal("mean") + X[0], RING, s / (1 + s), tau=s),
    "precision": lambda s: pm.MvNormal("a", X[0], tau=3 * np.eye(N) - RING * s / (1 + s)),
    "zero sum": lambda s: pm.ZeroSumNormal("a", s, shape=5)[GROUP] + pm.Normal("b", shape=N),
    "basis": lambda s: X @ pm.Normal("a", 0, s, shape=N),
    "process": process,
    "rows": rows_of_two,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            n,
            marks=()
            if n in ("nested sums", "conditional map", "process")
            else pytest.mark.exhaustive,
        )
        for n in EFFECTS
    ],
)
def test_whitened_effects_are_standard_normal_under_the_models_own_density(name):
    with pm.Model() as model:
        mean = EFFECTS[name](pm.HalfNormal("scale"))
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=Y)
    target, expected = target_of(model, reparameterize=False), reference(model)
    coordinates, generator = target.coordinates, np.random.default_rng(1)
    start = generator.normal(0, 0.3, coordinates.size)
    effects, _ = bind_effects(target, start)
    assert len(effects.hyperparameters) == 2
    there = Marginal(effects, start).given(np.array([-0.7, 0.2]))
    size = len(effects.entries)
    centre, u = there.at(np.zeros(size)), generator.normal(size=size)
    point = there.at(u)
    position = there.position(point)
    values = dict(zip(coordinates.names, coordinates.to_model(position, ()), strict=True))
    assert point.logp == pytest.approx(expected(values)[0], rel=1e-9)
    assert point.logp - centre.logp == pytest.approx(-u @ u / 2, rel=1e-6)
    np.testing.assert_allclose(there.gradient(point), -u, atol=1e-5)
    np.testing.assert_allclose(there.of(position).u, u, atol=1e-7)
    columns = [there.position(there.at(axis)) - there.position(centre) for axis in np.eye(size)]
    volume = np.linalg.slogdet(np.array(columns)[:, effects.entries])[1]
    assert there.log_jacobian == pytest.approx(volume, abs=1e-6)


def test_a_model_with_many_hyperparameters_is_left_to_nuts():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("scales", shape=N)), 1, observed=Y)
    with pytest.raises(UnsupportedError, match="70 hyperparameters"):
        bind_effects(target_of(model, reparameterize=False), np.zeros(2 * N))
