import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from leapjet.model.graphs import ModelGraphs
from leapjet.results import convergence
from leapjet.results.diagnostics import rhat_and_ess


def correlated(rng, shape, memory):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=shape), axis=1)


@given(st.integers(0, 999), st.floats(0, 0.9), st.integers(400, 700), st.booleans())
def test_rhat_and_ess_equal_arvizs(seed, memory, draws, ties):
    values = correlated(np.random.default_rng(seed), (4, draws), memory)
    values = values.round() if ties else np.exp(values)
    rhat, ess = rhat_and_ess(values[None])
    np.testing.assert_allclose(rhat, az.rhat(values), atol=1e-5)
    # ArviZ also counts half of the first negative pair of autocorrelations.
    np.testing.assert_allclose(ess, az.ess(values), rtol=0.05)


@pytest.mark.parametrize("fault", [None, "shifted", "wide", "slow", "heavy and shifted"])
def test_one_bad_entry_among_many_is_found(fault):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 1000, 30, 20))
    entry = values[:, :, 17, 3]
    if fault == "slow":
        entry[:] = correlated(rng, (4, 1000), 0.88)
    entry[0] = entry[0] * (1.7 if fault == "wide" else 1) + 0.5 * ("shifted" in str(fault))
    if fault == "heavy and shifted":
        entry[:] = np.exp(5 * entry)
    dims, calm = ("chain", "draw"), np.zeros((4, 1000), bool)
    groups = {
        "posterior": xr.Dataset({"x": ((*dims, "a", "b"), values)}),
        "sample_stats": xr.Dataset(
            dict.fromkeys(["diverging", "reached_max_treedepth"], (dims, calm))
        ),
    }
    with pm.Model() as model:
        pm.Normal("x", shape=(30, 20))
    troubles = convergence.troubles(xr.DataTree.from_dict(groups), ModelGraphs(model))
    assert bool(troubles) == (fault is not None)


def found_in(values, build):
    dims, calm = ("chain", "draw"), np.zeros(values.shape[:2], bool)
    groups = {
        "posterior": xr.Dataset({"x": ((*dims, "entry"), values)}),
        "sample_stats": xr.Dataset(
            dict.fromkeys(["diverging", "reached_max_treedepth"], (dims, calm))
        ),
    }
    with pm.Model() as model:
        build()
    return convergence.troubles(xr.DataTree.from_dict(groups), ModelGraphs(model))


def test_separate_modes_are_told_from_chains_that_are_slow():
    rng = np.random.default_rng(0)
    apart = rng.normal(size=(4, 1000, 1)) + np.array([0, 0, 0, 3])[:, None, None]
    slow = rng.normal(size=(4, 1000, 1)).cumsum(axis=1)
    assert found_in(apart, lambda: pm.Normal("x", shape=1)) == ["chains in separate modes"]
    assert "an R-hat above 1.01" in found_in(slow, lambda: pm.Normal("x", shape=1))


def test_a_count_that_never_moves_is_found_but_a_certain_label_is_not():
    values = np.random.default_rng(0).integers(2, size=(4, 1000, 3))
    values[..., 0] = 1
    frozen = ["a discrete variable that never moves"]
    assert found_in(values, lambda: pm.Poisson("x", 1, shape=3)) == frozen
    assert found_in(values, lambda: pm.Bernoulli("x", 0.5, shape=3)) == []
    assert found_in(0 * values, lambda: pm.Bernoulli("x", 0.5, shape=3)) == frozen
