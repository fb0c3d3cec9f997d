"""A model is edited and fitted again, beside nutpie: `python -m benchmarks.edits`.

Each sampler has one process, so the first fit fills its caches for the edits. The models are those
of `../shared/models/edits.py`. leapjet then cross-validates the first, in a process of its own.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any

import arviz as az
import numpy as np

import leapjet as lj
from benchmarks import pages, worker
from benchmarks.compiling import COMPILING, durations
from benchmarks.measure import ROOT, measure

EDITS = runpy.run_path(str(ROOT.parent / "shared" / "models" / "edits.py"))
CASES, NUMBERS = EDITS["CASES"], EDITS["NUMBERS"]
FOLDS = 10


def _reported[T](call: Callable[[], T]) -> T:
    start = time.perf_counter()
    with durations() as events:
        result = call()
    found = {"seconds": time.perf_counter() - start, "compiled": len(events[COMPILING])}
    print(json.dumps(found), flush=True)
    return result


def _work(name: str) -> None:
    print("{}", flush=True)
    if name != "folds":
        for build in CASES.values():
            fit = worker.SAMPLERS[name](build(), "cpu", None)
            _reported(lambda fit=fit: fit(1))
        return
    model, options = CASES["first"](), {"random_seed": 1, "progressbar": False}
    result = _reported(lambda: lj.sample(model=model, **options))
    folds = np.random.default_rng(0).integers(1, FOLDS + 1, len(EDITS["Y"]))
    _reported(
        lambda: az.loo_kfold(
            result, lj.sampling_wrapper(result, model=model, **options), folds=folds
        )
    )


def main() -> None:
    ours, theirs = (
        dict(zip(CASES, measure("benchmarks.edits", [name], list(CASES), 60), strict=True))
        for name in ("leapjet", "nutpie")
    )
    first, folds = measure("benchmarks.edits", ["folds"], ["first", "folds"], 120)

    def row(label: str, names: Any) -> list[object]:
        own, peer = (sum(runs[name]["seconds"] for name in names) for runs in (ours, theirs))
        compiled = sum(ours[name]["compiled"] for name in names)
        return [label, f"{own:.1f}", compiled, f"{peer:.1f}", f"{peer / own:.1f}"]

    rows = [row(name, [name]) for name in CASES]
    rows += [row("**Edits of numbers or rows**", NUMBERS), row("**All edits**", [*CASES][1:])]
    table = pages.table(["Seconds", "leapjet", "Programs compiled", "nutpie", "Ratio"], rows)
    text = (
        f"{table}\n\n{FOLDS} folds of the first model take {folds['seconds']:.1f} s after a first "
        f"fit of {first['seconds']:.1f} s.\nPrograms compiled for them: {folds['compiled']}."
        f"\n\n{pages.conditions('nutpie')}"
    )
    print(text)
    pages.publish("benchmarks.md", "edits", text)


if __name__ == "__main__":
    if sys.argv[1:]:
        _work(sys.argv[1])
    else:
        main()
