"""leapjet's posteriors beside posteriordb's reference draws: `python -m benchmarks.accuracy`."""

import argparse
from typing import Any, NamedTuple

import arviz as az
import numpy as np

import leapjet as lj
from benchmarks import pages, posteriordb, quality
from leapjet.errors import PrecisionError


class Verdict(NamedTuple):
    """The worst of each measure over every entry of every reference variable."""

    z: float
    sd_error: float
    ess: float

    @property
    def passes(self) -> bool:
        return self.z < 5 and self.sd_error < 0.15 and self.ess >= 100


def judge(fit: Any, name: str) -> Verdict:
    rows = []
    for variable, reference in posteriordb.references()[name].items():
        draws = fit.posterior.dataset[[variable]]
        mean, sd, mcse = (np.array(reference[part]) for part in ("mean", "sd", "mcse"))
        values, own = draws[variable].values, az.mcse(draws)[variable].values
        z = (values.mean(axis=(0, 1)) - mean) / np.hypot(own, mcse)
        error = values.std(axis=(0, 1), ddof=1) / sd - 1
        rows.append((np.abs(z).max(), np.abs(error).max(), -quality.least_ess(draws)))
    z, error, ess = np.max(rows, axis=0).tolist()
    return Verdict(z, error, -ess)


def _row(name: str, model: Any, precision: str, seeds: int) -> list[object]:
    verdicts, divergences = [], []
    for seed in range(1, seeds + 1):
        fit = lj.sample(model=model, random_seed=seed, precision=precision, quiet=True)
        verdicts.append(judge(fit, name))
        divergences.append(int(fit.sample_stats["diverging"].sum()))
    z, error, ess = np.transpose(verdicts)
    passed = f"{sum(verdict.passes for verdict in verdicts)} of {seeds}"
    return [passed, f"{z.max():.1f}", f"{error.max():.1%}", f"{ess.min():.0f}", max(divergences)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precisions", nargs="+", default=["float64", "float32"])
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--publish", action="store_true", help="write the tables into docs/")
    args = parser.parse_args()
    cases = {n: b() for n, b in posteriordb.cases().items() if n.startswith(tuple(args.models))}
    header = ["Seeds passed", "Largest z", "Largest sd error", "Least ESS", "Most divergences"]
    tables = []
    for precision in args.precisions:
        rows = []
        for name, model in cases.items():
            try:
                rows.append([name, *_row(name, model, precision, args.seeds)])
            except PrecisionError:
                rows.append([name, "refused", *[""] * (len(header) - 1)])
        tables.append(pages.table([precision, *header], rows))
        print(tables[-1], end="\n\n", flush=True)
    if args.publish and cases:
        pages.publish("benchmarks.md", "accuracy", "\n\n".join([*tables, pages.conditions()]))


if __name__ == "__main__":
    main()
