"""`posterior`, and `CompiledModel.sample`, which is the same sampler."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytest
import scipy.stats

import leapjet as lj
from examples import calibration
from tests.fitting import assert_mean, assert_normal, compilations, exact_means, grouped
from tests.models import core
from tests.oracle import QUICK


def test_a_summary_in_the_graph_follows_new_data_without_compiling():
    model = core.factor_analysis()
    draws = lj.posterior(model, draws=200, tune=200, chains=2, rng=1)
    noise = draws["noise"]
    summary = [noise.mean(), noise.std(), draws["some_loadings"] - draws["loadings"][:, :, 1:3, 0]]
    function = pytensor.function([], summary, mode=lj.MODE)
    mean, sd, difference = function()
    assert abs(mean - 0.5) < 4 * sd < 0.15
    assert difference.shape == (2, 200, 2) and not difference.any()
    scores = model["scores"].get_value()
    pm.set_data({"scores": scores + np.random.default_rng(0).normal(size=scores.shape)}, model)
    with compilations() as events:
        mean, sd, _ = function()
    assert not events and abs(mean - np.hypot(0.5, 1)) < 4 * sd < 0.3


@pytest.mark.parametrize("mode", [QUICK, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_the_op_runs_under_other_back_ends_and_advances_its_rng(mode):
    model = grouped()
    first, second = pm.draw(lj.posterior(model)["mean"], 2, random_seed=1, mode=mode)
    assert_normal(first, *exact_means(model))
    assert not np.isin(first, second).any()


@pytest.mark.parametrize(
    "chain_method", ["sequential", pytest.param("vectorized", marks=pytest.mark.exhaustive)]
)
def test_the_pure_sampler_maps_over_keys_and_data_under_jit(chain_method):
    model = grouped()
    compiled, sets = lj.compile(model), np.random.default_rng(0).normal([[0], [3]], 1, (2, 12))

    def one(key, seen):
        return compiled.sample(key, {"seen": seen}, draws=500, tune=200, chain_method=chain_method)

    draws, stats = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0)), sets)
    assert draws["scaled"].shape == (2, 4, 500, 3) and stats["lp"].shape == (2, 4, 500)
    for i, seen in enumerate(sets):
        pm.set_data({"seen": seen}, model)
        assert_normal(draws["mean"][i], *exact_means(model))
        assert_mean(draws["width"][i], 2.5)
    point = {"mean": draws["mean"][1, 0, 0], "width_log__": np.log(draws["width"][1, 0, 0])}
    np.testing.assert_allclose(np.asarray(stats["lp"])[1, 0, 0], compiled.logp(point), rtol=1e-5)


@pytest.mark.exhaustive
def test_the_pure_sampler_in_float32():
    model = grouped()
    draws, _ = lj.compile(model, precision="float32").sample(0, draws=500, tune=200)
    assert draws["mean"].dtype == np.float32
    assert_normal(draws["mean"], *exact_means(model))


@pytest.mark.exhaustive
def test_the_pure_sampler_takes_half_steps_where_it_often_refines():
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("bend") ** 2, 0.3)
    draws, stats = jax.device_get(lj.compile(model).sample(0, draws=4000, tune=1000))
    steps = stats["step_size"]
    np.testing.assert_array_equal(steps, steps[:, [1]] * np.tile([0.5, 1, 1, 1], 1000))
    assert_normal(draws["bend"], 0, 1)


def test_what_the_pure_sampler_cannot_do_is_named():
    with pm.Model(), pytest.raises(lj.LeapjetError, match=r"discrete 'count'.*leapjet\.sample"):
        pm.Poisson("count", 3)
        lj.posterior()
    with pm.Model(), pytest.raises(lj.LeapjetError, match="'wall'"):
        pm.Potential("wall", pm.math.switch(pm.Normal("x") > 5, 0, -np.inf))
        lj.compile().sample(0, draws=2, tune=0, chains=1)


@pytest.mark.exhaustive
def test_the_sampler_is_calibrated(tmp_path):
    for name, ranks in calibration.main(tmp_path, simulations=1000).items():
        counts = np.bincount(ranks * 10 // (calibration.KEPT + 1), minlength=10)
        assert scipy.stats.chisquare(counts).pvalue > 0.001, name
    assert (tmp_path / "ranks.png").stat().st_size > 0
