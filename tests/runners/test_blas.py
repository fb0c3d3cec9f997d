"""The limit on BLAS's threads during a run."""

import subprocess
import sys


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
