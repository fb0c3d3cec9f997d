"""Hierarchies at the defaults, in every way that a model can be sampled."""

from functools import cache

import arviz as az
import jax
import numpy as np
import pymc as pm
import pytensor
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import xarray as xr

import leapjet as lj
from benchmarks import hard as judging
from tests import oracle
from tests.fitting import assert_mean, compilations, fit
from tests.models import hard

EFFECT = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERROR = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def build_schools():
    with pm.Model() as model:
        school = pm.Normal("school", pm.Normal("mean", 0, 5), pm.HalfCauchy("spread", 5), shape=8)
        pm.Normal("y", school, ERROR, observed=pm.Data("effect", EFFECT))
    return model


schools = cache(build_schools)


def share_below(limit, effect=EFFECT):
    """The posterior probability that `spread` is under the limit, by quadrature."""

    def density(spread):
        covariance = 25 + np.diag(ERROR**2 + spread**2)
        likelihood = scipy.stats.multivariate_normal.pdf(effect, cov=covariance)
        return likelihood / (1 + (spread / 5) ** 2)

    below, above = (
        scipy.integrate.quad(density, *ends, epsabs=0)[0] for ends in ((0, limit), (limit, np.inf))
    )
    return below / (below + above)


def assert_right(spread, effect=EFFECT, limits=(0.1, 1, 10)):
    assert az.ess(np.asarray(spread)) > 400
    for limit in limits:
        assert_mean(np.asarray(spread) < limit, share_below(limit, effect))


@pytest.fixture(scope="module")
def default():
    return fit(schools(), 1000, idata_kwargs={"include_transformed": True})


def test_the_neck_of_the_funnel_has_its_exact_mass(default):
    assert default.posterior.attrs["reparameterized"] == ["school"]
    assert not default.sample_stats["diverging"].any()
    assert_right(default.posterior["spread"])


def test_the_result_and_its_lp_are_in_the_model_s_own_variables(default):
    reference = oracle.reference(schools())
    for draw in (0, 500, 999):
        at = default.isel(chain=1, draw=draw)
        point = {value.name: at.posterior[value.name].values for value in schools().value_vars}
        np.testing.assert_allclose(at.sample_stats["lp"], reference(point)[0], rtol=1e-7)


def test_chains_start_from_initvals_in_the_model_s_own_variables():
    start = {"school": np.arange(8.0), "mean": 3.0, "spread": 2.0}
    unmoved = fit(schools(), 0, tune=0, initvals=start, init="adapt_diag")
    np.testing.assert_allclose(unmoved.sampler["position"], [[3, np.log(2), *range(8)]] * 4)


@pytest.mark.parametrize("arguments", [{"chain_method": "vectorized"}, {"precision": "float32"}])
@pytest.mark.quick_every(2)
def test_it_holds_on_the_other_driver_and_in_single_precision(arguments):
    assert_right(fit(schools(), 1000, **arguments).posterior["spread"])


def test_it_can_be_turned_off_and_takes_only_true_or_false():
    assert fit(schools(), reparameterize=False).posterior.attrs["reparameterized"] == []
    with pytest.raises(lj.LeapjetError, match="reparameterize takes True or False"):
        fit(schools(), reparameterize="auto")


def test_learning_compiles_nothing_and_keeps_no_change_that_does_not_help():
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("spread", 2), shape=20)
        seen = pm.Data("seen", np.linspace(-2, 2, 20))
        pm.Normal("y", level, pm.Data("noise", 0.01), observed=seen)
    assert fit(model).posterior.attrs["reparameterized"] == []
    pm.set_data({"noise": 5.0}, model)
    with compilations() as compiled:
        assert fit(model).posterior.attrs["reparameterized"] == ["level"]
    assert not compiled


def test_discrete_variables_are_updated_at_the_model_s_own_values():
    with pm.Model() as model:
        x = pm.Normal("x", 0, pm.LogNormal("scale", 0, 2), shape=5)
        pm.Bernoulli("is_large", pm.math.switch(x[0] > 1, 0.6, 0.4))
    result = fit(model, 1000).posterior
    assert result.attrs["reparameterized"] == ["x"]
    assert_mean(np.log(result["scale"]) ** 2, 4)
    assert_mean(result["is_large"] - np.where(result["x"][..., 0] > 1, 0.6, 0.4), 0)
    assert_mean((result["is_large"] - 0.6) * (result["x"][..., 0] > 1), 0)


def test_a_store_resumes_in_the_learnt_coordinates(tmp_path):
    for draws in (0, 70, 200):
        resumed = fit(schools(), draws, store=tmp_path)
    assert resumed.posterior.attrs["reparameterized"] == ["school"]
    xr.testing.assert_equal(resumed, fit(schools()))
    with pytest.raises(lj.LeapjetError, match="reparameterize=True, not False"):
        fit(schools(), store=tmp_path, reparameterize=False)


def test_a_warm_start_inherits_the_coordinates(default, tmp_path):
    default.to_netcdf(tmp_path / "fit.nc")
    again = fit(schools(), 1000, tune=0, warm_start=tmp_path / "fit.nc", random_seed=2).posterior
    assert again.attrs["reparameterized"] == ["school"]
    assert_right(again["spread"])
    unmoved = fit(schools(), 0, tune=0, warm_start=default)
    np.testing.assert_allclose(unmoved.sampler["position"], default.sampler["position"])
    plain = fit(schools(), warm_start=default, reparameterize=False)
    assert plain.posterior.attrs["reparameterized"] == []


@pytest.mark.parametrize(
    "chain_method", ["parallel", pytest.param("vectorized", marks=pytest.mark.exhaustive)]
)
def test_each_of_many_fits_learns_its_own(chain_method):
    effects = [EFFECT, 40 * EFFECT]
    datasets = [{"effect": effect} for effect in effects]
    weak, strong = lj.sample_many(
        schools(), datasets, random_seed=1, quiet=True, chain_method=chain_method
    )
    assert [each.posterior.attrs["reparameterized"] for each in (weak, strong)] == [["school"], []]
    assert_right(weak.posterior["spread"])
    assert_right(strong.posterior["spread"], effects[1], limits=[500])


@pytest.mark.exhaustive
def test_the_traced_sampler_learns_them_too():
    draws, stats = jax.device_get(lj.compile(schools()).sample(jax.random.key(0)))
    assert not stats["diverging"].any()
    assert_right(draws["spread"])


@pytest.mark.exhaustive
def test_so_it_does_under_masks_in_single_precision_and_in_a_graph():
    compiled = lj.compile(schools(), precision="float32")

    def spread(effect):
        return compiled.sample(0, {"effect": effect}, chain_method="vectorized")[0]["spread"]

    effects = np.array([EFFECT, -2 * EFFECT], np.float32)
    for draws, effect in zip(jax.jit(jax.vmap(spread))(effects), effects, strict=True):
        assert_right(draws, effect, limits=(1, 10))
    assert_right(pytensor.function([], lj.posterior(schools(), rng=1)["spread"], mode=lj.MODE)())


@pytest.mark.parametrize(
    "way", ["host", *(pytest.param(w, marks=pytest.mark.exhaustive) for w in ("float32", "traced"))]
)
def test_three_groups_with_slopes_beside_an_intercept_have_their_exact_scales(way):
    rng, group = np.random.default_rng(0), np.arange(60) % 3
    x = rng.normal(2, 1, 60)
    y = rng.normal(np.array([1, 0, 2])[group] + np.array([0.5, 0.6, 0.4])[group] * x, 0.3)
    with pm.Model() as model:
        level, slope = (
            pm.Normal(name, pm.Normal(f"{name}_mean", 0, 10), pm.LogNormal(f"{name}_sd"), shape=3)
            for name in ("level", "slope")
        )
        pm.Normal("y", level[group] + slope[group] * x, 0.3, observed=y)
    if way == "traced":
        draws, stats = jax.device_get(lj.compile(model).sample(jax.random.key(0)))
    else:
        result = fit(model, 1000, precision="float32" if way == "float32" else "float64")
        draws, stats = result.posterior, result.sample_stats
    assert not stats["diverging"].any()
    grid, same = np.linspace(-6, 5, 45), group[:, None] == group
    first, second = (100 + np.exp(2 * s)[..., None, None] * same for s in np.meshgrid(grid, grid))
    covariance = first + second * np.outer(x, x) + 0.09 * np.eye(60)
    deviance = np.linalg.slogdet(covariance)[1] + np.linalg.solve(covariance, y) @ y
    mass = scipy.special.softmax(-(deviance + grid**2 + grid[:, None] ** 2) / 2)
    for axis, name in enumerate(["level_sd", "slope_sd"]):
        logs = np.log(np.asarray(draws[name], float))
        assert az.ess(logs) > 1500
        for power in (1, 2):
            assert_mean(logs**power, mass.sum(axis) @ grid**power)


def test_a_refined_step_reaches_into_a_funnel_that_no_map_serves():
    with pm.Model() as model:
        height, x = pm.Normal("height", 0, 2), pm.Flat("x")
        pm.Potential("funnel", pm.logp(pm.Normal.dist(0, np.exp(height / 2)), x))
    result = fit(model, 10_000)
    assert not result.sample_stats["diverging"].any()
    assert_mean(result.posterior["height"] < -4, scipy.stats.norm.cdf(-2))
    assert_mean(result.posterior["height"] ** 2, 4)


def test_the_energy_error_is_that_of_a_reversible_step(default):
    """In equilibrium, a rise of energy is as likely as the same fall."""
    errors = default.sample_stats["energy_error"]
    assert errors.std() > 0.05
    assert_mean(errors, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", hard.CASES)
def test_hard_posteriors_are_right_at_the_defaults(name):
    model = hard.CASES[name]()
    for seed in (1, 2, 3):
        verdict = judging.judge(fit(model, None, random_seed=seed), model, name)
        assert verdict.passes, verdict


@pytest.mark.exhaustive
def test_the_factor_of_a_hierarchy_is_mapped_whether_or_not_the_warm_up_meets_its_funnel():
    model = hard.CASES["correlated_slopes"]()
    for seed in range(10, 20):
        found = lj.sample(10, model=model, random_seed=seed, quiet=True)
        assert found.posterior.attrs["reparameterized"] == ["factor", "effect"]


@pytest.mark.exhaustive
def test_the_scale_of_a_coarser_factor_mixes_and_is_exact():
    rng = np.random.default_rng(0)
    home, teacher = np.arange(120) % 6, np.arange(2400) % 120
    y = rng.normal((rng.normal(0, 0.5, 120) + rng.normal(0, 0.1, 6)[home])[teacher], 0.3)
    with pm.Model() as model:
        fine = pm.LogNormal("teacher_sd", np.log(0.5), 1e-3) * pm.Normal("teacher", shape=120)
        coarse = pm.HalfNormal("department_sd") * pm.Normal("department", shape=6)
        pm.Normal("y", fine[teacher] + coarse[home[teacher]], 0.3, observed=y)
    draws = fit(model, 1000).posterior["department_sd"]
    assert az.ess(draws.values) > 1000
    grid = np.linspace(0, 2, 4001)
    means = np.bincount(home[teacher], y)[:, None] / 400
    spread = np.sqrt(grid**2 + (0.25 + 0.09 / 20) / 20)
    masses = scipy.special.softmax(scipy.stats.norm.logpdf(means, 0, spread).sum(0) - grid**2 / 2)
    for share in (0.02, 0.5, 0.98):
        assert_mean(draws < np.interp(share, masses.cumsum(), grid), share)
