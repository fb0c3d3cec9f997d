"""Run each job of `jobs.py` in a process of its own, with empty caches and a time limit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import ROOT

type Result = dict[str, Any]
"""What a job returns, or a `failure` in words."""

KILLED = {"failure": "killed"}
POLL_SECONDS = 0.1


class Processes(NamedTuple):
    """Starts the jobs for one device. This process leaves JAX alone, and so the GPU to them."""

    device: str
    xla_flags: str = ""

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    def run(
        self,
        job: str,
        *arguments: object,
        limit: float,
        on_cpu: bool = False,
        kill_when: Callable[[], object] = lambda: False,
    ) -> Result:
        """Run a job to its end, or kill it at `limit` seconds or once `kill_when()` is true."""
        with tempfile.TemporaryDirectory() as folder:
            result, log = Path(folder, "result.json"), Path(folder, "log")
            request = json.dumps([str(result), job, self.device, *arguments])
            command = [sys.executable, "-m", "benchmarks.gpu_check.jobs", request]
            environment = _environment(folder, on_cpu or self.is_rehearsal)
            environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {self.xla_flags}".strip()
            deadline = time.monotonic() + limit
            with (
                log.open("w") as output,
                subprocess.Popen(
                    command, cwd=ROOT, env=environment, stdout=output, stderr=output
                ) as process,
            ):
                try:
                    while process.poll() is None:
                        if kill_when():
                            return KILLED
                        if time.monotonic() > deadline:
                            return {"failure": f"over {limit:g} s"}
                        time.sleep(POLL_SECONDS)
                finally:
                    process.kill()
            if process.returncode == 0:
                return json.loads(result.read_text())
            print(log.read_text()[-3000:], file=sys.stderr)
            return {"failure": "crashed"}


def _environment(caches: str, on_cpu: bool) -> dict[str, str]:
    # The source goes on the path, so that leapjet need not be installed.
    path = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        **({"JAX_PLATFORMS": "cpu"} if on_cpu else {}),
        "PYTHONPATH": os.pathsep.join(path),
        "LEAPJET_CACHE": f"{caches}/leapjet",
        "NUMBA_CACHE_DIR": f"{caches}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        # Several jobs may share the GPU.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
