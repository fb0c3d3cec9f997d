"""One benchmark process, with empty caches and a time limit on each of its calls."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SETUP_SECONDS = 120


def measure(
    module: str,
    arguments: Sequence[object],
    calls: Sequence[str],
    limit: float,
    environment: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Run a worker that prints a line of JSON once it is ready, and one after each of `calls`.

    A call that overruns or crashes has `failure`, and so have those after it.
    """
    with tempfile.TemporaryDirectory() as caches, tempfile.TemporaryFile("w+") as errors:
        empty = {
            "LEAPJET_CACHE": f"{caches}/leapjet",
            "NUMBA_CACHE_DIR": f"{caches}/numba",
            "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
        }
        command = [sys.executable, "-m", module, *map(str, arguments)]
        lines: queue.Queue[str] = queue.Queue()
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **empty, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process:
            threading.Thread(target=_forward, args=(process.stdout, lines), daemon=True).start()
            results: list[dict[str, Any]] = []
            try:
                json.loads(lines.get(timeout=SETUP_SECONDS))
                for _ in calls:
                    results.append(json.loads(lines.get(timeout=limit)))
                return results
            except queue.Empty:
                failure = f"over {limit:g} s"
            except json.JSONDecodeError:
                errors.seek(0)
                print(errors.read()[-2000:], file=sys.stderr)
                failure = "crashed"
            finally:
                # `pm.sample` has processes of its own, which must not run on into the next timing.
                os.killpg(process.pid, signal.SIGKILL)
    return results + [{"call": call, "failure": failure} for call in calls[len(results) :]]


class Journal:
    """A file of finished runs, from which an interrupted benchmark goes on."""

    def __init__(self, path: Path, resume: bool, describe: Callable[[list[Any]], str]) -> None:
        self._path, self._describe = path, describe
        path.parent.mkdir(exist_ok=True)
        if not (resume and path.exists()):
            path.write_text("")
        self.all = [json.loads(line) for line in path.read_text().splitlines()]

    def runs(self, task: dict[str, Any], make: Callable[[], list[dict[str, Any]]]) -> list[Any]:
        """Give the runs of a task, which are made unless the file has them."""
        if found := [run for run in self.all if task.items() <= run.items()]:
            return found
        made = [task | run for run in make()]
        self.all += made
        with self._path.open("a") as file:
            file.writelines(json.dumps(run) + "\n" for run in made)
        print(*task.values(), *(self._describe([run]) for run in made), sep=", ", flush=True)
        return made


def _forward(stream: Any, lines: queue.Queue[str]) -> None:
    for line in stream:
        if line.startswith("{"):
            lines.put(line)
    lines.put("")
