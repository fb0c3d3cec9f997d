"""The tables and the plot of `benchmarks.run`."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

from benchmarks import pages

type Runs = Sequence[Mapping[str, Any]]

CALLS = ("cold", "warm")
LARGEST_RHAT = 1.05
PARTS = {
    "graph": "Graph work",
    "compile": "Tracing and XLA",
    "tuning": "Warm-up",
    "sampling": "Sampling",
    "postprocessing": "Afterwards",
}


def _of(runs: Runs, **wanted: str) -> Runs:
    return [run for run in runs if wanted.items() <= run.items()]


def _scores(run: Mapping[str, Any]) -> bool:
    return "failure" not in run and run["rhat"] < LARGEST_RHAT


def rate(runs: Runs) -> float:
    """Effective draws a second: the median over seeds."""
    return median([run["ess"] / run["seconds"] if _scores(run) else 0 for run in runs] or [0])


def cell(runs: Runs) -> str:
    if not runs:
        return "not run"
    if not rate(runs):
        failed = next(run for run in runs if not _scores(run))
        return failed.get("failure") or f"R-hat {failed['rhat']:.2f}"
    seconds = median(run["seconds"] for run in runs if "seconds" in run)
    figure = f"{rate(runs):,.0f}" if rate(runs) >= 10 else f"{rate(runs):.1f}"
    return f"{figure} ({seconds:.{1 if seconds >= 1 else 2}f} s)"


def _peers(runs: Runs) -> list[str]:
    return sorted({run["sampler"] for run in runs} - {"leapjet"})


def ratio(runs: Runs, model: str, call: str) -> float | None:
    """To the best peer. There is none if no peer scores, or leapjet has not run."""
    own = _of(runs, model=model, call=call)
    best = max((rate(_of(own, sampler=peer)) for peer in _peers(runs)), default=0)
    ours = _of(own, sampler="leapjet")
    return rate(ours) / best if best and ours else None


def comparison(runs: Runs, models: Sequence[str], call: str) -> str:
    samplers, rows = ["leapjet", *_peers(runs)], []
    ratios = {model: ratio(runs, model, call) for model in models}
    for model, found in ratios.items():
        cells = [cell(_of(runs, model=model, call=call, sampler=name)) for name in samplers]
        rows.append([model, *cells, "none" if found is None else f"{found:.2f}"])
    if known := [found for found in ratios.values() if found is not None]:
        mean = geometric_mean(known) if all(known) else 0
        rows.append([f"Geometric mean of {len(known)}", *[""] * len(samplers), f"**{mean:.2f}**"])
    return pages.table([call.capitalize(), *samplers, "Ratio to the best peer"], rows)


def reasons(runs: Runs, models: Sequence[str]) -> str:
    """Where leapjet's cold seconds go, and what an effective draw costs after warm-up."""

    def cost(model: str, sampler: str) -> float:
        scored = [run for run in _of(runs, model=model, sampler=sampler) if _scores(run)]
        return median([run["gradients"] / run["ess"] for run in scored] or [math.inf])

    rows = []
    for model in models:
        ours = [r for r in _of(runs, model=model, sampler="leapjet", call="cold") if "split" in r]
        if ours:
            seconds = [f"{median(run['split'][f'{p}_time'] for run in ours):.2f}" for p in PARTS]
            least = min((cost(model, peer) for peer in _peers(runs)), default=math.inf)
            costs = cost(model, "leapjet"), least
            rows.append([model, *seconds, *(f"{c:.1f}" if c < math.inf else "" for c in costs)])
    last = ["Gradients for each effective draw", "The same for the most frugal peer"]
    return pages.table(["Cold seconds", *PARTS.values(), *last], rows)


def plot(runs: Runs, models: Sequence[str]) -> Figure:
    figure = Figure((7, 1 + 0.25 * len(models)), layout="constrained")
    axes = figure.subplots()
    for call, marker in zip(CALLS, "oD", strict=True):
        ratios = [ratio(runs, model, call) or math.nan for model in models]
        axes.plot(ratios, models, marker, label=call)
    axes.axvline(1, color="gray")
    axes.set(xscale="log", xlabel="Effective draws a second, relative to the best peer")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def show(runs: Runs, suites: Mapping[str, Sequence[str]], publish: bool) -> None:
    device, parts, shown = runs[0]["device"], [], []
    for suite, names in suites.items():
        if models := [name for name in names if _of(runs, model=name)]:
            shown += models
            tables = [
                comparison(runs, models, call)
                for call in CALLS
                if _of(runs, model=models[0], call=call)
            ]
            parts += [f"### The {suite} models", *tables, reasons(runs, models)]
    seeds = []
    for sampler in ["leapjet", *_peers(runs)]:
        counts = {len(_of(runs, sampler=sampler, model=model, call="cold")) for model in shown}
        seeds.append(f"{sampler} {' to '.join(map(str, sorted({min(counts), max(counts)})))}")
    head = f"{pages.conditions('nutpie', 'numpyro')} Seeds for each model: {', '.join(seeds)}."
    print("\n\n".join([head, *parts]))
    if publish:
        plot(runs, shown).savefig(pages.DOCS / f"speed-{device}.png", dpi=110)
        picture = f"![Ratios to the best peer](speed-{device}.png)"
        pages.publish("benchmarks.md", device, "\n\n".join([head, picture, *parts]))
