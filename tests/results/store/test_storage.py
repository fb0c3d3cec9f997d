import shutil
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import leapjet as lj
from leapjet.results.store import matching
from tests.fitting import fit, grouped, shared_grouped

FORMAT_1 = Path(__file__).with_name("format_1.zip")
FORMAT_1_CALL = {"draws": 20, "tune": 40, "chains": 2, "discard_tuned_samples": False}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "fit.zarr"
    fit(shared_grouped(), store=path)
    return path


def test_xarray_and_arviz_read_what_a_run_in_memory_gives(store, tmp_path):
    opened = xr.open_datatree(store, engine="zarr")
    xr.testing.assert_equal(opened, fit(shared_grouped()))
    assert opened.posterior.attrs["engine"] == "leapjet"
    assert len(az.summary(opened)) == 7
    opened.to_netcdf(tmp_path / "copy.nc")


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
@pytest.mark.quick_every(2)
def test_more_draws_extend_a_store_and_fewer_leave_it_whole(tmp_path, chain_method):
    for draws in (0, 130, 720, 720, 50):
        result = fit(shared_grouped(), draws, store=tmp_path, chain_method=chain_method)
        assert not result.posterior["mean"].variable._in_memory or not draws
        expected = fit(shared_grouped(), draws, chain_method=chain_method)
        xr.testing.assert_equal(result.drop_nodes("sampler"), expected.drop_nodes("sampler"))
    assert xr.open_datatree(tmp_path, engine="zarr").posterior.sizes["draw"] == 720


def test_discrete_unknowns_and_random_deterministics_resume_too(tmp_path):
    with pm.Model() as model:
        count = pm.Poisson("count", pm.Gamma("rate", 20, 1))
        pm.Deterministic("noisy", count + pm.Normal.dist())
    fit(model, 37, store=tmp_path, random_seed=4)
    resumed = fit(model, 80, store=tmp_path, random_seed=None)
    xr.testing.assert_equal(resumed, fit(model, 80, random_seed=4))


def other_deterministic():
    model = grouped()
    with model:
        pm.Potential("far_wall", pm.math.switch(model["width"] < 1e6, 0, -np.inf))
    return model


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (lambda: grouped(prior_scale=3), {}, "another model"),
        (other_deterministic, {}, "another model"),
        (lambda: grouped(shift=1e-9), {}, "other data.*'seen'"),
        (shared_grouped, {"chains": 2}, "chains=4, not 2"),
        (shared_grouped, {"tune": 100}, "tune=None, not 100"),
        (shared_grouped, {"target_accept": 0.9}, "target_accept"),
        (shared_grouped, {"random_seed": 2}, "another random_seed"),
        (shared_grouped, {"var_names": ["mean"]}, "var_names"),
        (shared_grouped, {"initvals": {"width": 1.0}}, "another initvals"),
    ],
)
def test_another_call_is_refused(store, model, arguments, words):
    before = (store / "zarr.json").read_bytes()
    with pytest.raises(lj.LeapjetError, match=words):
        fit(model(), 300, store=store, **arguments)
    assert (store / "zarr.json").read_bytes() == before


def test_under_another_pymc_the_density_tells_models_apart(store, monkeypatch):
    monkeypatch.setattr(matching.pm, "__version__", "6.99")
    assert fit(grouped(), store=store).posterior.sizes["draw"] == 200
    with pytest.raises(lj.LeapjetError, match="another model: the log density"):
        fit(grouped(prior_scale=3), store=store)


def test_names_and_coords_stay_text(tmp_path):
    names = ["σ² [bold]", "a.b c", "..", "..\\..\\out", "zarr.json", "c", "x" * 300, "Rate", "rate"]
    coords = {
        "地域": ["../north", "a/b", "é ."],
        "day": pd.date_range("2020-01-01", periods=2),
        "mixed": [1, "two"],
        "pair": pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["letter", "number"]),
    }
    with pm.Model(coords=coords) as model:
        for name in names:
            pm.Normal(name, dims="地域")
        pm.Normal("labelled", dims=("day", "mixed", "pair"))
    path = tmp_path / "inner" / "my fit [1].zarr"
    fit(model, 10, store=path)
    result, expected = fit(model, 20, store=path), fit(model, 20)
    xr.testing.assert_equal(result.posterior.to_dataset(), expected.posterior.to_dataset())
    assert all(path in file.parents for file in tmp_path.rglob("*") if file.is_file())
    plain = xr.open_datatree(path, engine="zarr").posterior.to_dataset()
    assert plain["地域"].values.tolist() == coords["地域"]
    np.testing.assert_array_equal(plain[names[0]], expected.posterior[names[0]])
    assert len(plain.data_vars) == len(names) + 1


def test_a_store_of_format_1_opens_resumes_and_starts_a_fit(tmp_path):
    shutil.unpack_archive(FORMAT_1, tmp_path)
    before = xr.open_datatree(tmp_path, engine="zarr").load()
    assert before.posterior["scaled"].shape == (2, 20, 3)
    assert before.warmup_sample_stats["lp"].shape == (2, 40)
    after = fit(shared_grouped(), store=tmp_path, **FORMAT_1_CALL | {"draws": 30})
    assert after.posterior.sizes["draw"] == 30
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(
            after[group].dataset.isel(draw=slice(20)), before[group].to_dataset()
        )
    assert fit(shared_grouped(), warm_start=before).posterior.sizes["draw"] == 200


def layered():
    """The model of format_1_layered.zip and format_2.zip, which hold 20 draws of 2 chains."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("level_sd"), shape=4)
        slope = pm.Normal("slope", 0, pm.HalfNormal("slope_sd"), shape=6)
        mean = pm.Normal("intercept") + level[np.arange(8) % 4] + rng.normal(size=(8, 6)) @ slope
        pm.Normal("y", mean, 3, observed=rng.normal(size=8))
    return model


@pytest.mark.parametrize(
    ("name", "version", "changed"),
    [("format_1_layered", 1, []), ("format_2", 2, ["level", "slope"])],
)
def test_a_store_resumes_in_the_coordinates_that_it_began_in(tmp_path, name, version, changed):
    shutil.unpack_archive(FORMAT_1.with_stem(name), tmp_path)
    before, model = xr.open_datatree(tmp_path, engine="zarr").load(), layered()
    after = fit(model, 30, store=tmp_path, chains=2)
    assert sorted(after.posterior.attrs["reparameterized"]) == changed
    assert ("energy_error" in after.sample_stats) == (version == 2)
    assert xr.open_datatree(tmp_path, engine="zarr").attrs["leapjet_format"] == version
    for group in ("posterior", "sample_stats"):
        earlier = after[group].dataset.isel(draw=slice(20))
        xr.testing.assert_equal(earlier, before[group].to_dataset())
    assert fit(model, chains=2, warm_start=before).posterior.sizes["draw"] == 200
