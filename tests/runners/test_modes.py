"""What becomes of a chain that is caught in a mode of its own."""

import logging
from functools import cache

import numpy as np
import pymc as pm
import pytest

from tests.fitting import assert_normal, fit


@cache
def trap():
    """Starts above 0.5 fall into a mode with a share of exp(-100) of the mass."""
    with pm.Model() as model:
        x = pm.Flat("x")
        sides = -0.5 * (100 * (x + 4.5)) ** 2, -0.5 * (100 * (x - 5.5)) ** 2 - 100
        pm.Potential("wells", pm.math.maximum(*sides))
    return model


def test_a_chain_in_a_mode_without_mass_is_moved_and_that_is_said_and_recorded(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="caught in a region"):
            result = fit(trap(), chains=8, store=tmp_path)
        assert 1 <= len(result.posterior.attrs["moved_chains"]) < 4
    assert_normal(result.posterior["x"], -4.5, 0.01)


def test_a_chain_that_the_user_has_placed_stays_and_the_modes_are_named(caplog):
    starts = [{"x": -4.5}] * 3 + [{"x": 5.5}]
    with caplog.at_level(logging.INFO, "pymc"):
        result = fit(trap(), 500, initvals=starts, compute_convergence_checks=True)
    np.testing.assert_allclose(result.posterior["x"].mean("draw"), [-4.5] * 3 + [5.5], atol=0.01)
    assert "moved_chains" not in result.posterior.attrs
    assert "separate modes of 'x'" in caplog.text
    assert "ake more draws" not in caplog.text
