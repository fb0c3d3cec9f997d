"""A result that reads its draws from a store gives its own draws or an error."""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import leapjet as lj
from leapjet.results.store import files
from tests.fitting import fit, shared_grouped

SHORT = {"tune": 40, "chains": 2}


@pytest.fixture(scope="module")
def expected():
    return fit(shared_grouped(), 20, **SHORT)


def stored(path, draws=20, **arguments):
    return fit(shared_grouped(), draws, store=path, **SHORT | arguments)


def reuse(path):
    shutil.rmtree(path)
    stored(path, random_seed=2)


def lose_chunks(path):
    shutil.rmtree(path / "posterior/mean/c")
    shutil.rmtree(path / "sample_stats/n_steps/c")


def cut_chunks(path):
    (path / "posterior/mean/c/0/0/0").write_bytes(b"")
    (path / "sample_stats/n_steps/c/0/0").write_bytes(b"short")


@pytest.mark.parametrize("harm", [shutil.rmtree, reuse, lose_chunks, cut_chunks])
def test_draws_that_the_store_has_lost_raise_an_error(harm, expected, tmp_path):
    result = stored(tmp_path / "run")
    result.posterior["width"].load()
    twins = [result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))]
    harm(tmp_path / "run")
    for twin in twins:
        for path in ("posterior/mean", "sample_stats/n_steps"):
            with pytest.raises(lj.LeapjetError, match=f"'{path}'.*no longer holds"):
                twin[path].isel(chain=1, draw=3).load()
        xr.testing.assert_equal(twin.posterior["width"], expected.posterior["width"])
        xr.testing.assert_equal(twin["sampler"], expected["sampler"])
    assert (tmp_path / "run").exists() == (harm is not shutil.rmtree)


@pytest.mark.parametrize("chunk_bytes", [40, 350])
def test_any_selection_is_right_after_the_store_has_grown(
    chunk_bytes, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "CHUNK_BYTES", chunk_bytes)
    stored(tmp_path, 9)
    result = pickle.loads(pickle.dumps(stored(tmp_path)))
    stored(tmp_path, 23)
    for selection in (
        {"chain": 1, "draw": -1, "site": 2},
        {"chain": [1, 0], "draw": [19, 0, 8, 8], "site": [2, 0]},
        {"draw": slice(None, None, -3)},
        {"draw": slice(0)},
        {"chain": xr.DataArray([0, 1, 1]), "draw": xr.DataArray([15, 2, 9])},
    ):
        got, right = (tree.posterior["mean"].isel(selection) for tree in (result, expected))
        xr.testing.assert_equal(got, right)
    xr.testing.assert_equal(result, expected)


@pytest.fixture(scope="module")
def undefined():
    """The model of format_1_undefined.zip, which leapjet 0.1.0 wrote with 20 draws."""
    with pm.Model(coords={"wallet": ["0xabcdef01", "0xabcdef02"]}) as model:
        x = pm.Normal("x", -10, 1, dims="wallet")
        pm.Deterministic("root", pt.sqrt(x[0]))
        pm.Deterministic("log", pt.log(x), dims="wallet")
        pm.Deterministic("both:signs", pt.stack([pt.sqrt(x[0]), -pt.sqrt(x[1])]))
        pm.Deterministic("double", 2 * x, dims="wallet")
    return model


def unpack_undefined(path):
    shutil.unpack_archive(Path(__file__).with_name("format_1_undefined.zip"), path)


@pytest.mark.parametrize("released", [False, True])
def test_a_store_with_undefined_values_resumes(released, undefined, tmp_path):
    if released:
        unpack_undefined(tmp_path)
    for draws in (20, 25, 30):
        posterior = fit(undefined, draws, store=tmp_path, **SHORT).posterior
        assert posterior.sizes["draw"] == draws
        assert all(posterior[name].isnull().all() for name in ("root", "log", "both:signs"))
        np.testing.assert_array_equal(posterior["double"], 2 * posterior["x"])


def test_a_lost_chunk_is_not_taken_for_undefined_values(undefined, tmp_path):
    unpack_undefined(tmp_path)
    shutil.rmtree(tmp_path / "posterior/double/c")
    with pytest.raises(lj.LeapjetError, match=r"damaged.*'posterior/double'"):
        fit(undefined, 30, store=tmp_path, **SHORT)
