"""Forward sampling beside PyMC's default back end: `python -m benchmarks.forward`."""

import argparse
import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks import models
from benchmarks.forward_worker import DRAWS, LIBRARIES, ROUNDS, TASKS
from benchmarks.measure import ROOT, measure
from leapjet.devices import usable_cores

CALLS = [f"{task} {label}" for label in ROUNDS for task in TASKS]
PACKAGES = ("leapjet", "pymc", "pytensor", "numba", "jax", "jaxlib")
PREAMBLE = f"""\
# Speed of forward sampling

Written by `python -m benchmarks.forward`. Each cell has the seconds for {DRAWS:,} draws with PyMC's
default back end, then with leapjet on the same CPU, then their ratio; each is one measurement.

Each library runs each model in a fresh process with empty caches, and calls
`sample_prior_predictive` (prior), `sample_posterior_predictive` (posterior) and
`compute_log_likelihood` (likelihood) in that order: these are the *cold* calls. Then the rows of
every `pm.Data` are shuffled, and the three are *repeated*. The prior's draws serve as the
posterior. A model that observes nothing has only a prior. leapjet uses all cores, PyMC's loop one.
"""

type Timings = dict[str, dict[str, list[dict]]]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return named[1] if named else platform.processor()


def cell(theirs: dict, ours: dict, ratios: list[float]) -> str:
    """The text for one call. Its ratio, if both sides ended, is added to `ratios`."""
    if not any(side.get("seconds") or side.get("failure") for side in (theirs, ours)):
        return ""
    text = " / ".join(side.get("failure") or f"{side['seconds']:.3g}" for side in (theirs, ours))
    if "failure" in theirs or "failure" in ours:
        return text
    ratios.append(theirs["seconds"] / ours["seconds"])
    return f"{text} = **{ratios[-1]:.1f}**"


def mean(ratios: list[float]) -> str:
    return f"**{geometric_mean(ratios):.1f}**" if ratios else "none"


def table(timings: Timings, label: str) -> str:
    ratios: dict[str, list[float]] = {task: [] for task in TASKS}
    rows = [["Model", *TASKS], ["---"] * (1 + len(TASKS))]
    for name, sides in timings.items():
        theirs, ours = ({r["call"]: r for r in sides[side]} for side in ("pymc", "leapjet"))
        calls = {task: f"{task} {label}" for task in TASKS}
        rows.append([name, *(cell(theirs[c], ours[c], ratios[t]) for t, c in calls.items())])
    rows.append(["Geometric mean", *map(mean, ratios.values())])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    overall = mean([ratio for column in ratios.values() for ratio in column])
    return f"## {label.capitalize()}\n\n{lines}\nGeometric mean of all ratios: {overall}.\n"


def report(timings: Timings) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    machine = f"{processor()}, {usable_cores()} cores, {platform.system()}"
    setting = f"{machine}.\nPython {platform.python_version()}, {versions}.\n"
    return "\n".join([PREAMBLE, setting, *(table(timings, label) for label in ROUNDS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.CASES, default=[*models.CASES])
    parser.add_argument("--limit", type=float, default=300, help="seconds for one call")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "forward-speed.md")
    parser.add_argument("--keep", type=Path, help="a JSON file that gathers several runs' timings")
    args = parser.parse_args()

    timings: Timings = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for name in args.models:
        timings[name] = {
            library: measure("benchmarks.forward_worker", [name, library], CALLS, args.limit)
            for library in LIBRARIES
        }
        print(f"{name} is done", flush=True)
        if args.keep:
            args.keep.write_text(json.dumps(timings))
    text = report({name: timings[name] for name in models.CASES if name in timings})
    args.output.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
