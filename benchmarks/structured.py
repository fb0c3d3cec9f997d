"""First fits of models with coupled Gaussian effects: `python -m benchmarks.structured [NAME ...]`.

The models are those of `../shared/models/structured.py`.
"""

import json
import runpy
import sys
import time

from benchmarks import pages, worker
from benchmarks.measure import ROOT, measure

CASES = runpy.run_path(str(ROOT.parent / "shared" / "models" / "structured.py"))["CASES"]
LIMIT = 180


def _work(name: str) -> None:
    model = CASES[name]()
    call = worker.leapjet(model, "cpu", None)
    print("{}", flush=True)
    start = time.perf_counter()
    fit = call(1)
    print(
        json.dumps({"seconds": time.perf_counter() - start} | worker.score(fit, model)), flush=True
    )


def _row(name: str) -> list[object]:
    (run,) = measure("benchmarks.structured", ["--work", name], ["cold"], LIMIT)
    print(name, run, flush=True)
    if "failure" in run:
        return [name, "", run["failure"], "", "", ""]
    figures = f"{run['seconds']:.0f}", f"{run['ess']:,.0f}", f"{run['rhat']:.3f}"
    return [name, run["kernel"], *figures, run["divergences"]]


def main() -> None:
    header = ["Cold", "Kernel", "Seconds", "ESS", "R-hat", "Divergences"]
    table = pages.table(header, map(_row, sys.argv[1:] or CASES))
    print(table)
    pages.publish("benchmarks.md", "structured", f"{table}\n\n{pages.conditions()}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        _work(sys.argv[2])
    else:
        main()
