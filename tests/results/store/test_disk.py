"""What a store asks of the disk: names that Windows takes, and writes that last."""

import os
import pathlib

import pymc as pm
import pytest
import xarray as xr
import zarr

from leapjet.results.store import files
from tests.fitting import fit, shared_grouped

SHORT = {"tune": 40, "chains": 2}


def test_only_names_that_windows_refuses_have_stand_ins():
    refused = [*'<>:"/\\|?*\t', "a::b", "end.", "end ", "CON", "nul.x", "Com1", "LPT²", "aux .b"]
    taken = ["a.b c", "console", "com10", "null", ".hidden", "σ² [bold]"]
    names = files.safe_names([*refused, *taken, "Zarr.JSON"], folds_case=False)
    assert list(names) == [*refused, "Zarr.JSON"]
    assert len(set(names.values())) == len(names)
    assert not files.safe_names(names.values(), folds_case=True)


def test_the_names_of_nested_models_and_of_bambi_come_back(tmp_path):
    with pm.Model(coords={"g:h": ["a", "b"]}) as model, pm.Model("inner"):
        pm.Normal("1|g", pm.Data("x:z", [0.0, 1.0]), dims="g:h")
    fit(model, 5, store=tmp_path, **SHORT)
    xr.testing.assert_equal(fit(model, 10, store=tmp_path, **SHORT), fit(model, 10, **SHORT))
    assert not [path for path in tmp_path.rglob("*") if {":", "|"} & set(path.name)]


def test_a_file_that_windows_holds_for_a_moment_is_replaced_after_it(tmp_path, monkeypatch):
    replace, refused = pathlib.Path.replace, set()

    def busy_at_first(self, target):
        if tmp_path not in target.parents or target in refused:
            return replace(self, target)
        refused.add(target)
        error = PermissionError("The file is in use")
        error.winerror = 32
        raise error

    monkeypatch.setattr(pathlib.Path, "replace", busy_at_first)
    result = fit(shared_grouped(), 5, store=tmp_path, **SHORT)
    assert {tmp_path / "zarr.json", tmp_path / "posterior/width/c/0/0"} <= refused
    xr.testing.assert_equal(result, fit(shared_grouped(), 5, **SHORT))


@pytest.mark.parametrize("pipeline", ["BatchedCodecPipeline", "FusedCodecPipeline"])
def test_every_file_is_on_disk_before_it_has_its_name(pipeline, tmp_path, monkeypatch):
    if not hasattr(zarr.core.codec_pipeline, pipeline):
        pytest.skip(f"This Zarr has no {pipeline}.")
    replace, flushed, named = pathlib.Path.replace, set(), {}

    def record(self, target):
        inode = self.stat().st_ino
        named[target] = inode in flushed
        flushed.discard(inode)
        return replace(self, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(pathlib.Path, "replace", record)
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        fit(shared_grouped(), 5, store=tmp_path, **SHORT)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]
    assert tmp_path / "posterior/width/c/0/0" in files
    assert [file for file in files if not named.get(file)] == []
