"""The limit on BLAS's threads during a run."""

import subprocess
import sys

import pymc as pm
import pytensor.tensor as pt
import pytest
import threadpoolctl
from pytensor.compile.ops import wrap_py

import leapjet as lj
from tests.laws.law import trace_of


def test_the_first_run_limits_blas_without_searching_for_libraries():
    script = """
import threadpoolctl
from leapjet.runners.blas import blas_threads
pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
pools.limit(limits=2)
threadpoolctl.ThreadpoolController._load_libraries = None
with blas_threads():
    assert all(pool["num_threads"] == 1 for pool in pools.info())
assert all(pool["num_threads"] == 2 for pool in pools.info())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("options", "expected"), [({}, 1), ({"blas_cores": 2}, 2)])
def test_forward_calls_limit_blas(options, expected):
    seen = set()

    @wrap_py([pt.dscalar], [pt.dscalar])
    def watched(x):
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        seen.update(pool["num_threads"] for pool in pools.info())
        return x

    with pm.Model(), threadpoolctl.threadpool_limits(3, "blas"):
        pm.Normal("y", watched(pm.Normal("x")), observed=0)
        with pytest.warns(UserWarning, match="calls back"):
            lj.sample_posterior_predictive(trace_of(x=0.5), progressbar=False, **options)
    assert seen == {expected}
