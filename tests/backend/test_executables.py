"""The cache of compiled programs on disk, and that in memory."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pymc as pm
import pytest
from cachetools import LRUCache

from leapjet.backend import cache, disk_cache, executables, processor
from leapjet.lowering import reuse
from tests.fitting import compilations, fit

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def times(factor):
    """The product, and whether XLA had to compile for it."""
    device = jax.devices("cpu")[0]
    with compilations() as events:
        program = executables.executable(
            executables.lower(lambda x: x * factor, [X], device), device
        )
    return program(X).tolist(), bool(events)


def test_a_program_is_compiled_once(folder):
    assert [times(2), times(2), times(3)] == [
        ([0, 2, 4], True),
        ([0, 2, 4], False),
        ([0, 3, 6], True),
    ]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    times(2)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [times(2), times(2)] == [([0, 2, 4], True), ([0, 2, 4], False)]


def test_the_cache_keeps_to_its_size(folder, monkeypatch):
    times(2)
    (entry,) = folder.iterdir()
    monkeypatch.setattr(disk_cache, "LARGEST_CACHE_BYTES", 2.5 * entry.stat().st_size)
    for factor in range(3, 7):
        times(factor)
    assert len(list(folder.iterdir())) == 2


def test_writers_at_the_same_time_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(4) as pool:
        assert {tuple(product) for product, _ in pool.map(times, [5] * 4)} == {(0, 5, 10)}
    assert len(list(folder.iterdir())) == 1
    assert times(5) == ([0, 5, 10], False)


def test_the_cache_can_be_off_or_unwritable(folder, monkeypatch):
    folder.write_text("a file in the way")
    assert times(2) == times(2) == ([0, 2, 4], True)
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    assert times(2) == times(2) == ([0, 2, 4], True)


@pytest.mark.parametrize("other", [{"name": "znver2"}, {"features": "+sse2,-sse4a"}])
def test_another_processor_has_its_own_entries(folder, other, monkeypatch):
    times(2)
    unlike = processor.this_processor()._replace(**other)
    monkeypatch.setattr(executables, "this_processor", lambda: unlike)
    assert [times(2), times(2)] == [([0, 2, 4], True), ([0, 2, 4], False)]


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(folder, mode):
    times(2)
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="Other users can write"):
        assert [times(2), times(3)] == [([0, 2, 4], True), ([0, 3, 6], True)]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_an_entry_that_another_user_could_have_written_is_not_read(folder, fault, monkeypatch):
    times(2)
    (entry,) = folder.iterdir()
    assert disk_cache.read(entry)
    status = list(entry.stat())
    if fault == "mode":
        entry.chmod(0o666)
    else:
        status[4] = os.geteuid() + 1
        monkeypatch.setattr(os, "fstat", lambda _: os.stat_result(status))
    assert disk_cache.read(entry) is None


def test_memory_keeps_the_programs_that_were_used_last(monkeypatch):
    monkeypatch.setenv("LEAPJET_CACHE", "off")
    monkeypatch.setattr(cache, "_recent", LRUCache(2))
    device, lowered = jax.devices("cpu")[0], []

    def lower(factor):
        lowered.append(factor)
        return executables.lower(lambda x: x * factor, [X], device)

    for factor in [2, 3, 2, 4, 2, 3]:
        key = cache.ExecutableKey("times", (device,))
        program = cache.ExecutableCache(factor).get(key, partial(lower, factor))
        assert program(X).tolist() == [0, factor, 2 * factor]
    assert lowered == [2, 3, 4, 3]


def test_programs_that_call_different_python_functions_are_not_shared():
    device = jax.devices("cpu")[0]
    for function in (np.negative, np.square):
        lowered = executables.lower(lambda x, f=function: jax.pure_callback(f, x, x), [X], device)
        assert executables.executable(lowered, device)(X).tolist() == function(X).tolist()


@pytest.mark.exhaustive
def test_a_new_process_fits_an_unchanged_model_without_compiling(folder):
    script = """
from tests.fitting import compilations, fit, grouped
with compilations() as events:
    result = fit(grouped())
print(len(events), result.posterior["scaled"].sum().item())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)
    )
    assert int(first[0]) > 0
    assert second == ["0", first[1]]


def test_programs_that_differ_only_in_a_large_constant_have_their_own_entries():
    device = jax.devices("cpu")[0]
    for entry in (1.0, 2.0):
        table = np.arange(5000, dtype=np.float32) * entry
        lowered = executables.lower(lambda x, table=table: x[1] * table, [X], device)
        assert executables.executable(lowered, device)(X)[1] == entry


@pytest.mark.parametrize(
    "dropped", [{"xla_cpu_option_of_the_past": 1}, {"xla_cpu_prefer_vector_width": "widest"}]
)
def test_an_option_that_xla_refuses_is_left_out_and_the_others_stay(dropped, folder, monkeypatch):
    device, compile, tried = jax.devices("cpu")[0], jax.stages.Lowered.compile, []

    def record(lowered, options):
        tried.append(options)
        return compile(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", record)
    lowered = executables.lower(lambda x: x * 7, [X], device)
    with pytest.warns(UserWarning, match=f"refuses the option {next(iter(dropped))}"):
        assert executables.executable(lowered, device, dropped)(X).tolist() == [0, 7, 14]
    assert tried[-1] == executables.CPU_OPTIONS


def test_programs_that_are_gone_are_freed_as_others_are_made(monkeypatch):
    class Holder:
        pass

    monkeypatch.setattr(executables, "PROGRAMS_BETWEEN_COLLECTIONS", 3)
    device, holder = jax.devices("cpu")[0], Holder()
    holder.itself, watched = holder, weakref.ref(holder)
    gc.collect()
    del holder
    for _ in range(3):
        executables.executable(executables.lower(lambda x: -x, [np.float32(0)], device), device)
    assert watched() is None


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.quick_every(2)
def test_a_model_that_is_gone_leaves_no_executable_behind(folder, devices):
    def left_after(family):
        with pm.Model() as model:
            family("x")
        fit(model, 5, tune=5, chains=2, device=jax.devices("cpu")[:devices])
        del model
        reuse._remembered.clear()
        cache._recent.clear()
        gc.collect()
        return len(jax.devices("cpu")[0].client.live_executables())

    # JAX keeps the few programs of its own that the first fit makes it compile.
    first = left_after(pm.Normal)
    assert left_after(pm.Logistic) <= first
