import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj
from tests.fitting import assert_normal, compilations, fingerprint


def build():
    with pm.Model(coords={"row": list("abcd")}) as model:
        level = pm.Normal("level", 0, 2)
        pm.Deterministic("gap", pm.Data("seen", np.zeros(4), dims="row") - level, dims="row")
        pm.Normal("y", level, 1, observed=model["seen"], dims="row")
    return model


MODEL = build()
DATASETS = [{"seen": np.full(4, float(i))} for i in range(5)] + [{"seen": pd.Series([1, 2])}, {}]


def many(datasets=DATASETS, **arguments):
    return lj.sample_many(MODEL, datasets, draws=400, random_seed=1, quiet=True, **arguments)


def assert_right(result, dataset):
    seen = np.asarray(dataset.get("seen", np.zeros(4)))
    precision = 1 / 4 + len(seen)
    assert_normal(result.posterior["level"], seen.sum() / precision, precision**-0.5)
    np.testing.assert_array_equal(result.observed_data["y"], seen)
    np.testing.assert_allclose((result.posterior["gap"] + result.posterior["level"])[0, 0], seen)
    assert result.posterior["row"].values.tolist() == (list("abcd") if len(seen) == 4 else [0, 1])


@pytest.fixture(scope="module")
def expected():
    return many()


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
@pytest.mark.quick_every(2)
def test_each_data_set_gets_its_own_posterior(chain_method, monkeypatch):
    before = fingerprint(MODEL)
    for result, dataset in zip(many(chain_method=chain_method), DATASETS, strict=True):
        assert_right(result, dataset)
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    with compilations() as events:
        many(DATASETS[::-1], chain_method=chain_method)
    assert not events
    assert fingerprint(MODEL) == before


def test_equal_data_sets_get_different_seeds(expected):
    assert not expected[0].posterior.equals(expected[-1].posterior)


@pytest.mark.parametrize("chain_method", ["parallel", "vectorized"])
def test_bad_data_sets_are_reported_by_position_and_lose_no_fit(chain_method):
    datasets = [DATASETS[1], {"seen": [1, np.nan, 2, 3]}, {"sen": [1]}, DATASETS[2]]
    with pytest.warns(UserWarning, match="2 of 4 data sets have no fit.*positions 1, 2"):
        results = many(datasets, chain_method=chain_method)
    assert all(isinstance(results[i], lj.LeapjetError) for i in (1, 2))
    assert str(results[1]).startswith("Data set 1:")
    assert "'seen' holds nan" in str(results[1])
    assert "'sen'" in str(results[2])
    assert_right(results[3], datasets[3])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "executor",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(1, multiprocessing.get_context("fork")),
    ],
    ids=["threads", "forked"],
)
def test_an_executor_changes_no_draw(expected, executor):
    with executor() as pool:
        for result, reference in zip(many(DATASETS[:3], executor=pool), expected[:3], strict=True):
            xr.testing.assert_equal(result, reference)


@pytest.mark.exhaustive
def test_a_dask_cluster_survives_the_loss_of_a_worker(expected, tmp_path):
    class Deadly:
        """Data that kills the first worker to read it."""

        def __array__(self, dtype=None, copy=None):
            if not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return np.full(4, 2.0)

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        results = many([*DATASETS[:2], {"seen": Deadly()}, DATASETS[3]], executor=client)
    assert (tmp_path / "killed").exists()
    for result, reference in zip(results, expected[:4], strict=True):
        xr.testing.assert_equal(result, reference)


def test_mistakes_in_the_call_are_refused_at_once():
    assert many([]) == []
    for arguments, words in [
        ({"datasets": DATASETS[0]}, "list of dicts"),
        ({"executor": 4}, "executor takes"),
        ({"chains": -1}, "chains"),
        ({"store": "fits"}, "one fit"),
    ]:
        with pytest.raises(lj.LeapjetError, match=words):
            many(**arguments)


def test_a_data_set_is_a_dict_of_names_or_variables():
    with pytest.warns(UserWarning, match="positions 1, 2"):
        fit, *others = many([{MODEL["seen"]: [1, 2]}, None, pd.DataFrame({"seen": [1, 2]})])
    assert_right(fit, {"seen": [1, 2]})
    assert all("A data set is a dict" in str(error) for error in others)


def test_log_densities_and_data_groups_follow_each_data_set():
    (result,) = many(DATASETS[5:6], idata_kwargs={"log_likelihood": True})
    level = result.posterior["level"].values[..., None]
    np.testing.assert_allclose(result.log_likelihood["y"], stats.norm.logpdf([1, 2], level))
    assert result.log_likelihood["row"].values.tolist() == [0, 1]
