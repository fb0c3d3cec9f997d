"""The log density alone, at many positions."""

import jax
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from leapjet.target import target as target_module
from tests.oracle import target_of


@pytest.mark.parametrize("room", [1, 2**26])
def test_each_position_has_its_density_and_an_invalid_one_has_none(room, monkeypatch):
    monkeypatch.setattr(target_module, "BATCH_ENTRIES", room)
    seen = np.linspace(-1, 2, 7)
    with pm.Model() as model:
        pm.Laplace("y", pm.Flat("centre"), pm.Flat("width", initval=1), observed=seen)
    target = target_of(model)
    positions = np.array([[0.3, 1.0], [-1.0, 2.5], [0.0, -1.0]])
    with target.precision.scope():
        found = jax.jit(target.code.log_densities)(target.arguments, positions)
    expected = [stats.laplace.logpdf(seen, *position).sum() for position in positions[:2]]
    np.testing.assert_allclose(found, [*expected, -np.inf], rtol=1e-12)
