"""Kills, full disks and damage."""

import errno
import json
import pathlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import leapjet as lj
from leapjet.results.store.folder import Folder
from tests.fitting import fit, shared_grouped
from tests.results.store import victim


def stored(path, **changes):
    return fit(shared_grouped(), store=path, **victim.ARGUMENTS | changes)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def unbroken():
    return fit(shared_grouped(), **victim.ARGUMENTS)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A finished store, and the number of files that the victim writes for it."""
    path, writes, replace = tmp_path_factory.mktemp("whole"), [], pathlib.Path.replace
    with pytest.MonkeyPatch.context() as patch:
        victim.write_often(patch.setattr)
        patch.setattr(pathlib.Path, "replace", lambda a, b: writes.append(b) or replace(a, b))
        stored(path)
    return path, sum(str(path) in str(target) for target in writes)


def assert_only_real_draws(path, unbroken):
    if (path / "zarr.json").exists():
        for name, group in xr.open_datatree(path, engine="zarr").load().children.items():
            if "draw" in group.dims:
                real = unbroken[name].dataset.isel(draw=slice(group.sizes["draw"]))
                xr.testing.assert_equal(group.to_dataset(), real)


@pytest.mark.parametrize(
    "point",
    [i if i in (7, 20) else pytest.param(i, marks=pytest.mark.exhaustive) for i in range(24)],
)
@pytest.mark.quick_every(2)
def test_a_killed_run_resumes_bit_for_bit(point, whole, unbroken, tmp_path):
    # One seeded point in each of 24 stretches of the run. The first is its very first write.
    number = int((point + np.random.default_rng(point).random() * bool(point)) / 24 * whole[1])
    command = [sys.executable, "-m", victim.__name__, tmp_path, str(number), str(point % 3 // 2)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert_only_real_draws(tmp_path, unbroken)
    xr.testing.assert_equal(stored(tmp_path), unbroken)


@pytest.mark.parametrize("share", [0.0, 0.05, 0.35, 0.6, 0.85, 0.999])
def test_a_run_resumes_once_a_full_disk_has_room(share, whole, unbroken, tmp_path, monkeypatch):
    room, replace = iter(range(int(share * whole[1]))), pathlib.Path.replace

    def failing(self, target):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    victim.write_often(monkeypatch.setattr)
    monkeypatch.setattr(pathlib.Path, "replace", failing)
    with pytest.raises(lj.LeapjetError, match=r"No space left.*repeat the call") as caught:
        stored(tmp_path)
    monkeypatch.undo()
    assert isinstance(caught.value, OSError)
    assert_only_real_draws(tmp_path, unbroken)
    xr.testing.assert_equal(stored(tmp_path), unbroken)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 100] ^= 1
    file.write_bytes(content)


def newer(file):
    document = json.loads(file.read_text())
    document["attributes"]["leapjet_format"] += 1
    file.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("pattern", "harm", "words"),
    [
        ("posterior/mean/c/0/0/0", flip, "damaged"),
        ("posterior/width/c/0/0", pathlib.Path.unlink, "damaged.*'posterior/width'"),
        ("warmup_sample_stats/lp/c/0/0", lambda file: file.write_bytes(b""), "damaged"),
        ("observed_data/y/c/0", pathlib.Path.unlink, "damaged.*'observed_data/y'"),
        ("sample_stats", shutil.rmtree, "damaged"),
        ("checkpoint/*/c/0", flip, "damaged.*state"),
        ("checkpoint/[0-9]*", shutil.rmtree, "damaged"),
        ("zarr.json", lambda file: file.write_text("{"), "damaged"),
        ("zarr.json", pathlib.Path.unlink, "not a store"),
        ("zarr.json", newer, "format 3.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_store_is_refused_and_left_alone(whole, tmp_path, pattern, harm, words):
    shutil.copytree(whole[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint" / "lock").touch()
    harm(*tmp_path.glob(pattern))
    before = {file: content for file, content in contents(tmp_path).items() if file.name != "lock"}
    with pytest.raises(lj.LeapjetError, match=words):
        stored(tmp_path, draws=200)
    assert {f: content for f, content in contents(tmp_path).items() if f.name != "lock"} == before


def test_what_is_not_a_store_is_left_alone(unbroken, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("mine")
    unbroken.to_zarr(tmp_path / "plain.zarr")
    before = contents(tmp_path)
    for name in ("notes", "notes/thesis.txt", "plain.zarr"):
        with pytest.raises(lj.LeapjetError, match="not a store"):
            stored(tmp_path / name)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused(tmp_path):
    with Folder(tmp_path).held(), pytest.raises(lj.LeapjetError, match="Another run is writing"):
        stored(tmp_path)


def test_what_file_browsers_leave_harms_no_store(unbroken, tmp_path):
    (tmp_path / "$RECYCLE.BIN").mkdir()
    for draws in (10, victim.ARGUMENTS["draws"]):
        for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
            for name in (".DS_Store", "._0", "._zarr.json", "Thumbs.db", "desktop.ini", "Icon\r"):
                (folder / name).write_bytes(b"litter")
        result = stored(tmp_path, draws=draws)
    xr.testing.assert_equal(result.posterior.dataset, unbroken.posterior.dataset)
    assert fit(shared_grouped(), 5, warm_start=tmp_path).posterior.sizes["draw"] == 5
