import logging

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from leapjet.results import convergence
from leapjet.results.diagnostics import rhat_and_ess, tail_ess
from tests.fitting import fit
from tests.results.synthetic import SHAPE, correlated, result, said, troubles


@given(st.integers(0, 999), st.floats(0, 0.9), st.integers(400, 700), st.booleans())
def test_rhat_and_ess_equal_arvizs(seed, memory, draws, ties):
    values = correlated(np.random.default_rng(seed), (4, draws), memory)
    values = values.round() if ties else np.exp(values)
    rhat, ess = rhat_and_ess(values[None])
    np.testing.assert_allclose(rhat, az.rhat(values), atol=1e-5)
    # ArviZ also counts half of the first negative pair of autocorrelations.
    np.testing.assert_allclose(ess, az.ess(values), rtol=0.05)
    tails = az.ess(values, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(tail_ess(values[None]), tails, rtol=0.05)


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
    assert bool(troubles({"x": values})) == (fault is not None)


def found_in(values, build):
    with pm.Model() as model:
        build()
    return troubles({"x": values}, model=model)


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


def test_sticky_tails_are_found_in_one_entry_among_many():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(*SHAPE, 200))
    entry = values[..., 17]
    for chain in entry:
        # The lowest draws come in two runs, one in each half, which R-hat does not see.
        ordered = np.sort(chain)
        chain[:] = np.insert(rng.permutation(ordered[50:]), [200, 700] * 25, ordered[:50])
    assert troubles({"x": values}) == ["under 100 effective draws a chain in the tails"]
    assert "in 'x[17]'. The chains mix slowly there" in said({"x": values})


def test_a_clean_fit_looks_for_no_cause(monkeypatch):
    for name in ("explain_divergences", "explain_energy", "find_ridges", "in_separate_modes"):
        monkeypatch.delattr(convergence, name)
    x, energy = np.random.default_rng(0).normal(size=(2, *SHAPE))
    assert said({"x": x}, energy=energy) == ""


def test_a_check_that_fails_is_reported_and_keeps_the_earlier_findings(monkeypatch):
    monkeypatch.delattr(convergence, "tail_ess")
    found = troubles({"x": np.zeros(SHAPE)}, diverging=np.ones(SHAPE, bool))
    assert found == ["divergences", "convergence checks that failed"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (4, 7), (1, 101), (3, 250)])
@pytest.mark.parametrize("odd", [np.nan, np.inf, 0.0, 1e300])
@pytest.mark.parametrize("kept", [["scale", "x", "count", "none", "bounded"], ["count"], ["twice"]])
def test_every_symptom_is_reported_whatever_the_draws_hold(shape, odd, kept):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        pm.Deterministic("twice", 2 * pm.Normal("x", shape=60))
        pm.Poisson("count", 1)
        pm.Normal("none", shape=0)
        pm.Uniform("bounded", 0, scale)
    x = rng.normal(size=(*shape, 60)).cumsum(axis=1)
    x[:, :, 0], x[0, 0, 1:30] = odd, odd
    draws = {
        "scale": np.abs(x[..., 1]),
        "bounded": rng.random(shape).astype(np.float32),
        "count": rng.poisson(1, shape),
        "none": x[..., :0],
        "x": x,
        "twice": x,
    }
    always = np.ones(shape, bool)
    statistics = {"diverging": always, "reached_max_treedepth": always, "energy": x[..., 2]}
    text = said({name: draws[name] for name in kept}, model=model, **statistics)
    assert "divergence" in text and "maximum tree depth" in text


def test_a_result_in_a_store_gets_the_same_warnings(tmp_path):
    rng = np.random.default_rng(0)
    a = correlated(rng, (*SHAPE, 30, 2), 0.98)
    draws = {"a": a, "b": rng.normal(-a, 0.01)}
    held, graphs = result(draws, diverging=rng.random(SHAPE) < 0.1, energy=a[..., 0, 0])
    held.to_zarr(tmp_path, consolidated=False)
    stored = xr.open_datatree(tmp_path, engine="zarr", consolidated=False, chunks=None, cache=False)
    assert "a ridge" in convergence.troubles(stored, graphs)
    assert convergence.troubles(stored, graphs) == convergence.troubles(held, graphs)


def wall():
    pm.Potential("wall", pm.math.switch(pm.Normal("a") > -1, 0, -np.inf))


def product():
    seen = np.random.default_rng(0).normal(3, 1, 1000)
    pm.Normal("y", pm.Normal("a", 0, 10) * pm.Normal("b", 0, 10), observed=seen)


@pytest.mark.parametrize(
    ("build", "phrase"), [(wall, "none is where 'a' is below -1."), (product, "only the product")]
)
def test_a_fit_names_the_cause_of_its_trouble(build, phrase, caplog):
    with pm.Model() as model:
        build()
    # Chains of both signs disagree however well they are sampled.
    starts = [{"a": 2.0, "b": 1.5}, {"a": -2.0, "b": -1.5}] * 2 if build is product else None
    with caplog.at_level(logging.INFO, "pymc"):
        fit(model, 1000, initvals=starts, compute_convergence_checks=True)
    assert phrase in caplog.text
