"""Forward sampling beside PyMC's default back end: `python -m benchmarks.forward`."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from benchmarks import models, pages
from benchmarks.forward_worker import LIBRARIES, ROUNDS, TASKS
from benchmarks.measure import measure

CALLS = [f"{task} {label}" for label in ROUNDS for task in TASKS]

type Timings = dict[str, dict[str, list[dict]]]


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
    rows = []
    for name, sides in timings.items():
        theirs, ours = ({r["call"]: r for r in sides[side]} for side in ("pymc", "leapjet"))
        calls = {task: f"{task} {label}" for task in TASKS}
        rows.append([name, *(cell(theirs[c], ours[c], ratios[t]) for t, c in calls.items())])
    rows.append(["Geometric mean", *map(mean, ratios.values())])
    overall = mean([ratio for column in ratios.values() for ratio in column])
    header = [label.capitalize(), *map(str.capitalize, TASKS)]
    return f"{pages.table(header, rows)}\n\nGeometric mean of all {label} ratios: {overall}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.CASES, default=[*models.CASES])
    parser.add_argument("--limit", type=float, default=300, help="seconds for one call")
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
    timings = {name: timings[name] for name in models.CASES if name in timings}
    text = "\n\n".join([*(table(timings, label) for label in ROUNDS), pages.conditions("numba")])
    print(text)
    if timings.keys() == models.CASES.keys():
        pages.publish("benchmarks.md", "forward", text)


if __name__ == "__main__":
    main()
