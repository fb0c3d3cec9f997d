"""The memory check heeds the limits of control groups, which these tests lay out in a folder."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj
from leapjet.backend import memory

MB = 10**6


def version_2(folder, limit, usage, cache=0):
    return {
        f"{folder}memory.max": limit,
        f"{folder}memory.current": usage,
        f"{folder}memory.stat": f"anon 1\nactive_file {cache}\ninactive_file {cache}\n",
    }


VERSION_1 = {
    "memory/memory.limit_in_bytes": 50 * MB,
    "memory/memory.usage_in_bytes": 45 * MB,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {15 * MB}\n",
}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, content in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CONTROL_GROUPS", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2("", 50 * MB, 40 * MB, 5 * MB)),
        ("0::/job/step", version_2("job/", 50 * MB, 30 * MB) | version_2("job/step/", "max", MB)),
        ("0::/job", version_2("", 90 * MB, 30 * MB) | version_2("job/", 21 * MB, MB)),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", VERSION_1),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(contain, membership, files):
    contain(membership, files)
    assert memory.available() == 20 * MB


def test_without_a_limit_the_machines_memory_counts(contain):
    assert memory.available() > 100 * MB
    contain("0::/", version_2("", "max", MB))
    assert memory.available() > 100 * MB


def test_a_result_beyond_the_containers_limit_is_refused(contain):
    contain("0::/", version_2("", 50 * MB, 30 * MB))
    with pm.Model(), pytest.raises(MemoryError, match=r"needs 80 MB.*'field'"):
        pm.Normal("field", np.zeros(10_000))
        lj.sample_prior_predictive(1000, progressbar=False)
