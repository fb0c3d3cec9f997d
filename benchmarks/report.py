"""The tables and the plot of `benchmarks.run`."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

from benchmarks import pages, short_runs
from benchmarks.suites import CALLS, Suite

type Runs = Sequence[Mapping[str, Any]]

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
    """A short run's R-hat would condemn chains that agree by the end of a whole fit."""
    return "failure" not in run and ("short" in run or run["rhat"] < LARGEST_RHAT)


def scaled_up(runs: Runs) -> Runs:
    """Give each short run the effective sample size of a whole fit.

    The least of many noisy estimates is too low. So where leapjet's whole fit has gained more than
    in proportion over its own pieces, the peer is granted the same.
    """

    def scaled(run: Mapping[str, Any]) -> Mapping[str, Any]:
        ours = [r for r in _of(runs, model=run["model"]) if "ess_of_a_piece" in r]
        factor = max([short_runs.PIECES, *(r["ess"] / r["ess_of_a_piece"] for r in ours)])
        counts = {"ess": factor * run["ess"], "gradients": short_runs.PIECES * run["gradients"]}
        return {**run, **counts}

    return [scaled(run) if "short" in run else run for run in runs]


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
    digits = 0 if seconds >= 100 else 1 if seconds >= 1 else 2
    return f"{figure} ({'about ' * ('short' in runs[0])}{seconds:,.{digits}f} s)"


def _peers(runs: Runs) -> list[str]:
    return sorted({run["sampler"] for run in runs} - {"leapjet"})


def ratio(runs: Runs, model: str, call: str) -> float | None:
    """To the best peer. There is none if no peer scores, or leapjet has not run."""
    own = _of(runs, model=model, call=call)
    best = max((rate(_of(own, sampler=peer)) for peer in _peers(runs)), default=0)
    ours = _of(own, sampler="leapjet")
    return rate(ours) / best if best and ours else None


def _ratios(runs: Runs, models: Sequence[str], call: str) -> dict[str, float]:
    found = {model: ratio(runs, model, call) for model in models}
    return {model: each for model, each in found.items() if each is not None}


def comparison(runs: Runs, models: Sequence[str], call: str) -> str:
    samplers, rows, ratios = ["leapjet", *_peers(runs)], [], _ratios(runs, models, call)
    for model in models:
        cells = [cell(_of(runs, model=model, call=call, sampler=name)) for name in samplers]
        rows.append([model, *cells, f"{ratios[model]:.2f}" if model in ratios else "none"])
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


def summary(runs: Runs, shown: Mapping[str, Sequence[str]]) -> str:
    """Give each suite's mean ratio to the best peer, and the models on which a peer is ahead."""
    rows = []
    for (suite, models), call in product(shown.items(), CALLS):
        if found := _ratios(runs, models, call):
            mean = geometric_mean(found.values()) if all(found.values()) else 0
            behind = sum(each < 1 for each in found.values())
            counted = f"{len(found)} of {len(models)}"
            least = f"{min(found.values()):.2f}"
            rows.append([f"{suite}, {call}", counted, f"**{mean:.1f}**", least, behind])
    header = ["Models", "With a ratio", "Geometric mean", "Least", "Where a peer is ahead"]
    return pages.table(header, rows)


def plot(runs: Runs, shown: Mapping[str, Sequence[str]]) -> Figure:
    """Draw each first fit's seconds for 1,000 effective draws, with a panel for each suite."""
    figure = Figure((11, 2.9 * math.ceil(len(shown) / 2)), layout="constrained")
    panels = figure.subplots(math.ceil(len(shown) / 2), 2, sharex=True, squeeze=False).ravel()
    for axes, (suite, models) in zip(panels, shown.items(), strict=False):
        labels = [model.partition("-")[2] or model for model in models]
        for sampler, marker in zip(["leapjet", *_peers(runs)], "o^svD", strict=False):
            rates = (rate(_of(runs, model=m, sampler=sampler, call="cold")) for m in models)
            seconds = [1000 / each if each else math.nan for each in rates]
            axes.plot(seconds, labels, marker, label=sampler, markersize=5)
        axes.set(xscale="log", title=suite, ylim=(len(models) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(labelsize=8, labelbottom=True)
        axes.grid(alpha=0.3)
    for axes in panels[len(shown) :]:
        axes.set_axis_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("Seconds to 1,000 effective draws, compilation included")
    return figure


def show(runs: Runs, suites: Mapping[str, Suite], publish: bool) -> None:
    """Print the tables, and perhaps write them into the manual."""
    runs, device = scaled_up(runs), runs[0]["device"]
    shown = {name: [m for m in each.cases if _of(runs, model=m)] for name, each in suites.items()}
    shown = {name: models for name, models in shown.items() if models}
    seeds = len({run["seed"] for run in runs})
    conditions = f"{pages.conditions('nutpie', 'numpyro')} Seeds: {seeds}."
    sections = {"summary": f"{summary(runs, shown)}\n\n{conditions}"}
    for name, models in shown.items():
        own = [run for run in runs if run["model"] in models]
        tables = [comparison(own, models, call) for call in suites[name].calls]
        sections[name] = "\n\n".join([*tables, reasons(own, models)])
    print("\n\n".join(sections.values()))
    if publish and device != "cpu":
        pages.publish("benchmarks.md", "gpu", "\n\n".join(sections.values()))
    elif publish:
        for name, text in sections.items():
            pages.publish("benchmarks.md", name, text)
        beside_nutpie = {name: shown[name] for name in shown if "nutpie" in suites[name].peers}
        own = [run for run in runs if run["sampler"] != "pymc"]
        plot(own, beside_nutpie).savefig(pages.DOCS / "speed-cpu.png", dpi=100)
