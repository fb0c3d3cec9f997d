import numpy as np
import pymc as pm
import pytest
import xarray as xr

import leapjet as lj
from tests.fitting import assert_normal, exact_means, fit, grouped, shared_grouped


@pytest.fixture(scope="module")
def earlier():
    return fit(shared_grouped())


def test_without_warm_up_the_metric_and_step_size_are_the_earlier_ones(earlier):
    again = fit(shared_grouped(), 500, tune=0, warm_start=earlier, random_seed=2, chains=6)
    np.testing.assert_array_equal(again.sampler["scales"][:4], earlier.sampler["scales"])
    assert (again.sample_stats["step_size"] == earlier.sample_stats["step_size"][0, 0].item()).all()
    assert_normal(again.posterior["mean"], *exact_means(shared_grouped()))
    unmoved = fit(shared_grouped(), 0, tune=0, warm_start=earlier)
    np.testing.assert_array_equal(
        unmoved.sampler["position"][:, :3], earlier.posterior["mean"][:, -1]
    )


def test_warm_up_is_short_after_a_small_change_and_full_after_a_large_one(earlier):
    model = grouped(shift=0.2)
    near = fit(model, 1000, warm_start=earlier)
    assert near.posterior.attrs["tuning_steps"] <= 25
    assert_normal(near.posterior["mean"], *exact_means(model))
    pm.set_data({"seen": np.full(9000, 40.0), "site_of_row": np.arange(9000) % 3}, model)
    far = fit(model, 1000, warm_start=earlier)
    assert far.posterior.attrs["tuning_steps"] >= 100
    assert_normal(far.posterior["mean"], *exact_means(model))


def test_a_result_from_disk_serves_as_well(earlier, tmp_path):
    earlier.to_netcdf(tmp_path / "fit.nc")
    fit(shared_grouped(), store=tmp_path / "store")
    expected = fit(shared_grouped(), warm_start=earlier).posterior
    for source in (xr.open_datatree(tmp_path / "fit.nc"), tmp_path / "fit.nc", tmp_path / "store"):
        xr.testing.assert_equal(fit(shared_grouped(), warm_start=source).posterior, expected)


def test_another_model_is_refused_by_name(earlier):
    with pm.Model() as other:
        pm.Normal("mean", shape=2)
        pm.Normal("slope")
    with pytest.raises(lj.LeapjetError, match=r"'mean' is .*\(3,\).*lacks 'slope'.*'width_log__'"):
        fit(other, warm_start=earlier)


def test_what_is_no_result_is_refused(earlier, tmp_path):
    for source, words in [
        (earlier.posterior, "no 'sampler' group"),
        ({"mean": 0}, "not a dict"),
        (tmp_path / "absent.nc", "cannot be read"),
    ]:
        with pytest.raises(lj.LeapjetError, match=words):
            fit(shared_grouped(), warm_start=source)


def test_a_path_may_start_at_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    first = fit(shared_grouped(), 10, store="~/fit")
    again, expected = (fit(shared_grouped(), 10, warm_start=each) for each in ("~/fit", first))
    np.testing.assert_array_equal(again.posterior["mean"], expected.posterior["mean"])
