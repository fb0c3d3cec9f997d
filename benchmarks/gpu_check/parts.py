"""The parts of the check. The time limits of each part's jobs add up to `PART_SECONDS`."""

import json
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check import models, references
from benchmarks.gpu_check.processes import KILLED, Processes, Result

PART_SECONDS = 540
PRECISIONS = ("float64", "mixed", "float32")
GPU_PEERS = {"NumPyro, 4 chains": ("numpyro", 4), "NumPyro, 16 chains": ("numpyro", 16)}
CPU_PEERS = {"nutpie": ("nutpie", None), "nutpie, low rank": ("nutpie_low_rank", None)}
# More than a run makes before its store is first written.
ENDLESS_DRAWS = 50_000
WHOLE_LOOPS = "--xla_gpu_enable_command_buffer=+WHILE"


class Cell(NamedTuple):
    """One result, with its place in the tables."""

    table: str
    row: str
    column: str
    result: Result

    @property
    def fails(self) -> bool:
        """A peer's failure is its result, and no fault of leapjet's."""
        is_own = self.column not in GPU_PEERS | CPU_PEERS
        return is_own and ("failure" in self.result or not self.result.get("passes", True))


class Kind(NamedTuple):
    """Parts that do the same with one subject each."""

    run: Callable[[str, Processes], list[Cell]]
    subjects: Collection[str]
    rehearsed: str


def _accuracy(name: str, processes: Processes) -> list[Cell]:
    # Sixteen chains on many rows would take a CPU minutes.
    is_cut = processes.is_rehearsal and name in models.FITTED["large"]
    size, limit = {"chains": 2, "draws": 250} if is_cut else {}, PART_SECONDS // 2
    row, known = name, references.stored().get(name)
    if known is None:
        made = processes.run("reference", name, size.get("draws", 1000), limit=limit, on_cpu=True)
        row, known = f"{name} (beside a CPU fit)", made.get("reference")

    def fit(precision: str) -> Cell:
        if known is None:
            return Cell("accuracy", row, precision, {"failure": f"CPU fit {made['failure']}"})
        result = processes.run("accuracy", name, precision, known, size, limit=limit)
        return Cell("accuracy", row, precision, result)

    # Most of a fit on a GPU is compilation, which takes one core.
    with ThreadPoolExecutor(1 if processes.is_rehearsal else len(PRECISIONS)) as pool:
        return [*pool.map(fit, PRECISIONS)]


def _repeat(name: str, processes: Processes) -> list[Cell]:
    """Each run compiles anew, so that a choice of kernels by the clock would show too."""
    limit = PART_SECONDS // 4
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder, "store"))
        victim = processes.run(
            "digest", name, ENDLESS_DRAWS, store, limit=limit, kill_when=lambda: _committed(store)
        )
        draws = _committed(store) + 100
        if victim is KILLED:
            resumed = processes.run("digest", name, draws, store, limit=limit)
        else:
            draws, resumed = 100, {"failure": victim.get("failure", "ended before the kill")}
    first, second = (processes.run("digest", name, draws, None, limit=limit) for _ in range(2))

    def compared(other: Result) -> Result:
        if failure := first.get("failure") or other.get("failure"):
            return {"failure": failure}
        is_equal = other["digest"] == first["digest"]
        return {"verdict": "equal" if is_equal else "different", "passes": is_equal}

    row = f"{name}, {models.REPEATED[name]}"
    others = {"The same seed": second, "Killed and resumed": resumed}
    return [Cell("repeat", row, column, compared(other)) for column, other in others.items()]


def _committed(store: str) -> int:
    """Read how many draws a store holds, as docs/store-format.md describes it."""
    commit = Path(store, "zarr.json")
    attributes = json.loads(commit.read_text()).get("attributes", {}) if commit.exists() else {}
    return json.loads(attributes.get("leapjet_run", "{}")).get("draws", 0)


def _forward(name: str, processes: Processes) -> list[Cell]:
    if name == "operations":
        return [Cell("forward", name, "float64", processes.run(name, limit=PART_SECONDS))]
    limit = PART_SECONDS // len(PRECISIONS)
    return [Cell("forward", name, p, processes.run(name, p, limit=limit)) for p in PRECISIONS]


def _timed(
    name: str, processes: Processes, samplers: dict[str, tuple[str, int | None]], on_cpu: bool
) -> list[Cell]:
    limit = PART_SECONDS // len(samplers)
    return [
        Cell("speed", name, column, processes.run("speed", name, *job, limit=limit, on_cpu=on_cpu))
        for column, job in samplers.items()
    ]


def _speed(name: str, processes: Processes) -> list[Cell]:
    return _timed(name, processes, {"leapjet": ("leapjet", None), **GPU_PEERS}, on_cpu=False)


def _graph(name: str, processes: Processes) -> list[Cell]:
    """Time a fit with whole loops in CUDA graphs and without, and compare their draws."""
    plain, graphed = (
        processes._replace(xla_flags=flags).run("digest", name, 250, None, limit=PART_SECONDS // 2)
        for flags in ("", WHOLE_LOOPS)
    )
    if failure := plain.get("failure") or graphed.get("failure"):
        return [Cell("graph", name, "Whole loops", {"failure": failure})]
    is_equal = plain["digest"] == graphed["digest"]
    verdict = f"{plain['seconds'] / graphed['seconds']:.2f} times as fast, with "
    verdict += "equal draws" if is_equal else "other draws"
    return [Cell("graph", name, "Whole loops", {"verdict": verdict, "passes": is_equal})]


def _nutpie(name: str, processes: Processes) -> list[Cell]:
    return _timed(name, processes, {**CPU_PEERS}, on_cpu=True)


KINDS = {
    "core": Kind(_accuracy, models.FITTED["core"], "normal_mean"),
    "hard": Kind(_accuracy, models.FITTED["hard"], "nested"),
    "large": Kind(_accuracy, models.FITTED["large"], "lifetimes"),
    "repeat": Kind(_repeat, models.REPEATED, "nested"),
    "predictive": Kind(_forward, ["predictive"], "predictive"),
    "operations": Kind(_forward, ["operations"], "operations"),
    "speed": Kind(_speed, models.TIMED, "schools"),
    "graph": Kind(_graph, ["schools", "hierarchical", "volatility", "kalman"], "schools"),
    "nutpie": Kind(_nutpie, models.TIMED, "schools"),
}
PARTS = {
    kind if subject == kind else f"{kind}-{subject}": (kind, subject)
    for kind, own in KINDS.items()
    for subject in own.subjects
}


def choose(wishes: Sequence[str], is_rehearsal: bool) -> list[str]:
    """List the parts that are named, or of a named kind. A rehearsal takes one of each kind."""
    if unknown := [wish for wish in wishes if wish not in PARTS and wish not in KINDS]:
        raise ValueError(
            f"{unknown[0]!r} is no part. The kinds are {', '.join(KINDS)}; --list names each part."
        )
    return [
        name
        for name, (kind, subject) in PARTS.items()
        if name in wishes
        or (kind in (wishes or KINDS) and (not is_rehearsal or subject == KINDS[kind].rehearsed))
    ]


def run(name: str, processes: Processes) -> list[Cell]:
    kind, subject = PARTS[name]
    return KINDS[kind].run(subject, processes)
