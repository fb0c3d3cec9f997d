"""leapjet's posteriors beside posteriordb's reference draws: `python -m benchmarks.accuracy`."""

import argparse
from typing import Any, NamedTuple

import arviz as az
import numpy as np

import leapjet as lj
from benchmarks import posteriordb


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
        rows.append((np.abs(z).max(), np.abs(error).max(), -az.ess(draws)[variable].values.min()))
    z, error, ess = np.max(rows, axis=0).tolist()
    return Verdict(z, error, -ess)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--models", nargs="+", default=[""], help="beginnings of names")
    args = parser.parse_args()
    print("| Posterior | Seeds passed | Largest z | Largest sd error | Least ESS | Divergences |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, build in posteriordb.cases().items():
        if name.startswith(tuple(args.models)):
            model, verdicts, divergences = build(), [], []
            for seed in range(1, args.seeds + 1):
                fit = lj.sample(model=model, random_seed=seed, precision=args.precision, quiet=True)
                verdicts.append(judge(fit, name))
                divergences.append(int(fit.sample_stats["diverging"].sum()))
            z, error, ess = np.transpose(verdicts)
            print(
                f"| {name} | {sum(v.passes for v in verdicts)} of {args.seeds} | {z.max():.1f} "
                f"| {error.max():.1%} | {ess.min():.0f} | {max(divergences)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
