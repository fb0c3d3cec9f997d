"""`sample` as a user meets it."""

import gc
import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import jax
import matplotlib
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj
from tests.fitting import (
    assert_mean,
    assert_normal,
    compilations,
    exact_means,
    fingerprint,
    fit,
    grouped,
    shared_grouped,
)
from tests.models import core
from tests.oracle import IS_OLD, QUICK


@pytest.fixture(scope="module")
def result():
    with shared_grouped():
        return lj.sample(random_seed=1, progressbar=False)


def test_the_default_call_gives_the_posterior_with_its_labels(result):
    posterior = result.posterior
    assert dict(posterior.sizes) == {"chain": 4, "draw": 1000, "site": 3}
    assert list(posterior.data_vars) == ["mean", "width", "scaled"]
    assert posterior["site"].values.tolist() == ["north", "south", "east"]
    assert {variable.dtype for variable in posterior.data_vars.values()} == {np.dtype(float)}
    assert_normal(posterior["mean"], *exact_means(shared_grouped()))
    assert_mean(posterior["width"], 2.5)
    np.testing.assert_allclose(posterior["scaled"], posterior["mean"] * posterior["width"])
    np.testing.assert_array_equal(result.observed_data["y"], shared_grouped()["seen"].get_value())
    assert "site_of_row" in result.constant_data
    assert posterior.attrs["precision"] == "float64"
    assert all(posterior.attrs[f"{p}_time"] > 0 for p in ("compile", "tuning", "sampling"))


def test_lp_is_the_models_log_density_at_the_draw(result):
    # PyMC 6.3 rounds the constants of a density to float32.
    tolerance = 1e-8 if IS_OLD else 1e-10
    logp = shared_grouped().compile_logp(mode=QUICK)
    for chain, draw in [(0, 0), (1, 17), (3, 999)]:
        at = result.posterior.isel(chain=chain, draw=draw)
        expected = logp({"mean": at["mean"].values, "width_log__": np.log(at["width"].values)})
        np.testing.assert_allclose(result.sample_stats["lp"][chain, draw], expected, rtol=tolerance)


def test_arviz_and_pymc_take_the_result_as_it_is(result, tmp_path):
    matplotlib.use("agg")
    assert az.summary(result)["r_hat"].astype(float).max() < 1.02
    az.plot_trace(result, var_names=["width"]).savefig(tmp_path / "trace.png")
    few, model, quick = result.isel(draw=slice(5)), shared_grouped(), {"mode": QUICK}
    predicted = pm.sample_posterior_predictive(few, model, progressbar=False, compile_kwargs=quick)
    assert predicted.posterior_predictive["y"].shape == (4, 5, 12)
    pm.compute_log_likelihood(few, model=model, progressbar=False, compile_kwargs=quick)
    assert few.log_likelihood["y"].shape == (4, 5, 12)
    result.to_netcdf(tmp_path / "fit.nc")
    result.to_zarr(tmp_path / "fit.zarr")
    for name, engine in (("fit.nc", "h5netcdf"), ("fit.zarr", "zarr")):
        xr.testing.assert_equal(xr.open_datatree(tmp_path / name, engine=engine), result)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"tune": 0}, (4, 200)),
        ({"tune": 5}, (4, 200)),
        ({"draws": 1}, (4, 1)),
        ({"draws": 0}, (4, 0)),
        ({"chains": 1}, (1, 200)),
        ({"draws": 1e2, "chains": np.int64(2), "mp_ctx": "spawn", "cores": 1}, (2, 100)),
    ],
)
def test_the_smallest_runs_work(arguments, shape):
    width = fit(shared_grouped(), compute_convergence_checks=True, **arguments).posterior["width"]
    assert width.shape == shape
    assert (width > 0).all()


def test_warm_up_draws_and_chosen_variables_are_kept_when_asked_for():
    kept = fit(shared_grouped(), tune=70, discard_tuned_samples=False, var_names=["scaled"])
    assert list(kept.posterior.data_vars) == list(kept.warmup_posterior.data_vars) == ["scaled"]
    assert kept.warmup_posterior["scaled"].shape == (4, 70, 3)
    assert kept.warmup_sample_stats["lp"].shape == (4, 70)
    expected = fit(shared_grouped(), tune=70).posterior["scaled"]
    np.testing.assert_allclose(kept.posterior["scaled"], expected)


def test_target_accept_and_max_treedepth_act():
    careful = fit(shared_grouped(), 500, nuts={"target_accept": 0.98}).sample_stats
    usual = fit(shared_grouped(), 500).sample_stats
    assert 0.72 < usual["acceptance_rate"].mean() < 0.9 < 0.95 < careful["acceptance_rate"].mean()
    assert fit(shared_grouped(), max_treedepth=1).sample_stats["n_steps"].max() == 1


def test_initvals_place_each_chain():
    starts = [{"mean": [50.0 * chain] * 3} for chain in (-1, 1)]
    first = fit(shared_grouped(), 1, tune=0, chains=2, initvals=starts, max_treedepth=1)
    np.testing.assert_allclose(first.posterior["mean"][:, 0, 0], [-50, 50], atol=10)


def test_refits_compile_nothing_and_follow_the_data(monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    model = grouped()
    with compilations() as first:
        fit(model)
    with compilations() as later:
        fit(model, 300, tune=50, target_accept=0.9, random_seed=2, chains=3)
        pm.set_data({"seen": np.linspace(-9, 3, 12), "site_of_row": [0] * 10 + [1, 2]}, model)
        changed = fit(model, 1000)
    assert first
    assert not later
    assert_normal(changed.posterior["mean"], *exact_means(model))
    pm.set_data({"seen": np.linspace(0, 3, 500), "site_of_row": np.arange(500) % 2}, model)
    assert_normal(fit(model, 1000).posterior["mean"], *exact_means(model))


def test_a_fit_leaves_the_model_as_it_was_and_holds_on_to_nothing():
    model = grouped()
    before = fingerprint(model)
    result = fit(model)
    assert fingerprint(model) == before
    watched = [weakref.ref(model), weakref.ref(result.posterior["mean"].values.base)]
    del model, result
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_importing_and_sampling_change_no_global_setting():
    script = """
import os, warnings, jax, pymc as pm, pytensor, threadpoolctl, scipy.linalg
def settings():
    names = pytensor.config._config_var_dict
    blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()][:2]
    own = {name: str(getattr(pytensor.config, name)) for name in names if "blas" not in name}
    return dict(jax.config.values), own, os.environ.get("XLA_FLAGS"), blas
before = settings()
import leapjet as lj
with pm.Model():
    pm.Normal("x", initval="prior")
    fit = lj.sample(10, progressbar=False)
after = settings()
assert {name: after[0][name] for name in before[0]} == before[0] and after[1:] == before[1:]
assert fit.posterior["x"].dtype == "float64" and jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float32_as_pytensors_default_still_gives_float64_draws():
    with pytensor.config.change_flags(floatX="float32"):
        result = fit(core.normal_mean(), 1000)
    assert result.posterior["centre"].dtype == np.float64
    assert_normal(
        result.posterior["centre"], result.observed_data["readings"].sum().item() / 11, 11**-0.5
    )


def test_the_warnings_of_pymc_are_given(caplog):
    with pm.Model() as funnel:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("neck", 0, 3)), shape=5)
        # So short a run need not diverge in the neck, but it does at a wall.
        pm.Potential("wall", pm.math.switch(pm.Normal("bounded") > -1, 0, -np.inf))
    with caplog.at_level(logging.INFO, "pymc"):
        fit(funnel, 300, max_treedepth=3, reparameterize=False, compute_convergence_checks=True)
    for phrase in ("divergence", "maximum tree depth", "rhat statistic", "effective sample size"):
        assert phrase in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO, "pymc"):
        fit(shared_grouped(), 1000, compute_convergence_checks=True)
    assert not caplog.text


def test_starts_are_drawn_again_until_they_are_usable():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("wall", pm.math.switch(x > 0, 0, -np.inf))
    assert_mean(fit(model, 1000, chains=8).posterior["x"], stats.halfnorm.mean())


def _exact_splines(result):
    assert result.posterior["weights"].shape[2:] == (2, 11)
    assert abs(result.posterior["noise"].mean() - 1) < 0.06  # Four standard errors at 2,000 rows.


def _exact_walk(result):
    assert result.posterior["path"].shape[2:] == (100,)
    assert 0.17 < result.posterior["noise"].mean() < 0.33  # The data's own is 0.25.


KNOWN = {
    "normal_mean": lambda r: assert_normal(
        r.posterior["centre"], r.observed_data["readings"].sum().item() / 11, 11**-0.5
    ),
    "half_normal_alone": lambda r: assert_mean(r.posterior["width"], stats.halfnorm.mean()),
    "factor_analysis": lambda r: np.testing.assert_allclose(r.posterior["noise"].mean(), 0.5, 0.15),
    "shared_splines": _exact_splines,
    "latent_walk": _exact_walk,
    "latent_walk_jax_inner_mode": _exact_walk,
}


@pytest.mark.parametrize("name", core.CASES)
@pytest.mark.quick_every(3)
def test_the_core_models_sample_unchanged(name):
    KNOWN[name](fit(core.CASES[name](), 400, device=jax.devices("cpu")[0]))


def test_threads_that_fit_a_new_model_at_once_share_its_graphs(monkeypatch):
    built, logp, model = [], pm.Model.logp, grouped()
    monkeypatch.setattr(pm.Model, "logp", lambda *a, **k: built.append(1) or logp(*a, **k))
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(fit, [model] * 3)
    assert len(built) == 1
    assert_normal(first.posterior["mean"], *exact_means(model))
    for other in others:
        xr.testing.assert_equal(other.posterior.to_dataset(), first.posterior.to_dataset())


@pytest.mark.parametrize("stored", [False, True])
def test_all_groups_count_chains_and_draws_as_arviz_is_set_to(stored, tmp_path):
    with az.rc_context({"data.index_origin": 1}):
        found = fit(shared_grouped(), 3, chains=2, store=tmp_path if stored else None)
    for group in (found.posterior, found.sample_stats):
        assert (group["chain"].values.tolist(), group["draw"].values.tolist()) == (
            [1, 2],
            [1, 2, 3],
        )
