"""Keep the results of the parts that have run, and write them into docs/gpu.md as tables."""

import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks import pages
from benchmarks.gpu_check.parts import CPU_PEERS, GPU_PEERS, PRECISIONS, Cell
from benchmarks.gpu_check.processes import Result
from benchmarks.measure import ROOT

type Row = Mapping[str, Result]
type Tables = Mapping[str, Mapping[str, Row]]

PAGE = pages.DOCS / "gpu.md"
RESULTS = Path(__file__).with_name("results.json")
REHEARSAL = ROOT / "out" / "gpu-check"
LARGEST_RHAT = 1.05
HEADERS = {
    "accuracy": ("Posterior", *PRECISIONS),
    "repeat": ("Bit for bit", "The same seed", "Killed and resumed"),
    "forward": ("Against SciPy", *PRECISIONS),
    "graph": ("CUDA graphs", "Whole loops"),
    "speed": ("Cold ESS a second", "leapjet", *GPU_PEERS, *CPU_PEERS),
}
RATIOS = {"Over NumPyro": GPU_PEERS, "Over nutpie": CPU_PEERS}


def record(cells: Sequence[Cell], conditions: str, platform: str) -> Path:
    """Add the cells to those of the same machine, and return the page that now shows them.

    Only a GPU's results reach the manual. Any other's go into a copy of the page.
    """
    page, results = PAGE, RESULTS
    if platform != "gpu":
        page, results = REHEARSAL / PAGE.name, REHEARSAL / RESULTS.name
        REHEARSAL.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PAGE, page)
        conditions = f"**A rehearsal without a GPU**, on {conditions}"
    machines = json.loads(results.read_text()) if results.exists() else {}
    tables = machines.setdefault(conditions, {})
    for cell in cells:
        tables.setdefault(cell.table, {}).setdefault(cell.row, {})[cell.column] = cell.result
    results.write_text(json.dumps(machines, indent=1) + "\n")
    sections = [f"{machine}\n\n{_tables(own)}" for machine, own in machines.items()]
    pages.publish(str(page), "gpu-check", "\n\n".join(sections))
    return page


def text_of(result: Result | None) -> str:
    if result is None:
        return ""
    if "failure" in result:
        return result["failure"]
    if "verdict" in result:
        return result["verdict"] if result["passes"] else f"**Fails**: {result['verdict']}"
    if not (rate := _rate(result)):
        return f"R-hat {result['rhat']:.2f}"
    return f"{rate:,.{1 if rate < 10 else 0}f} ({result['seconds']:.1f} s)"


def _tables(tables: Tables) -> str:
    texts = []
    for name, header in HEADERS.items():
        if not (rows := tables.get(name)):
            continue
        lines = [[key, *(text_of(row.get(c)) for c in header[1:])] for key, row in rows.items()]
        if name == "speed":
            header = (*header, *RATIOS)
            lines.append(["Geometric mean", *[""] * (len(lines[0]) - 1)])
            for peers in RATIOS.values():
                ratios = [_ratio(row, peers) for row in rows.values()]
                for line, text in zip(lines, _with_mean(ratios), strict=True):
                    line.append(text)
        texts.append(pages.table(header, lines))
    return "\n\n".join(texts)


def _rate(result: Result | None) -> float:
    """Give the effective draws a second, or 0 for a run that failed or did not converge."""
    if not result or "failure" in result or not result["rhat"] < LARGEST_RHAT:
        return 0
    return result["ess"] / result["seconds"]


def _ratio(row: Row, peers: Collection[str]) -> float | None:
    best = max(_rate(row.get(peer)) for peer in peers)
    return _rate(row["leapjet"]) / best if best and "leapjet" in row else None


def _with_mean(ratios: Sequence[float | None]) -> list[str]:
    """A model on which leapjet fails and a peer does not makes the mean 0."""
    known = [ratio for ratio in ratios if ratio is not None]
    texts = ["none" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
    if not known:
        return [*texts, "none"]
    return [*texts, f"**{geometric_mean(known) if all(known) else 0:.2f}** of {len(known)}"]
