"""Difficult posteriors beside their reference quantiles: `python -m benchmarks.hard`."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import arviz as az
import numpy as np

import leapjet as lj
from benchmarks import pages, quality
from tests.models import hard

LEVELS = (0.05, 0.5, 0.95)


class Verdict(NamedTuple):
    """The worst over every entry of every free variable, and what the fit cost."""

    divergences: int
    ess: float
    z: float
    gradients: int
    tuning_gradients: int

    @property
    def passes(self) -> bool:
        return not self.divergences and self.ess >= 400 and self.z < 5


def judge(fit: Any, model: Any, name: str) -> Verdict:
    """Compare the share of draws under each reference quantile with that quantile's level."""
    references = json.loads(Path(hard.__file__).with_suffix(".json").read_text())[name]
    errors = []
    for variable, reference in references.items():
        draws = fit.posterior[variable].values
        draws = draws.reshape(*draws.shape[:2], -1)
        for entry, quantiles in zip(reference["entries"], reference["quantiles"], strict=True):
            for level, quantile in zip(LEVELS, quantiles, strict=True):
                below = (draws[..., entry] < quantile).astype(float)
                weight = 1 / az.ess(below, method="mean") + 1 / reference["ess"]
                errors.append(abs(below.mean() - level) / np.sqrt(level * (1 - level) * weight))
    found = quality.score(fit, model)
    costs = found["gradients"], found["tuning_gradients"]
    return Verdict(found["divergences"], found["ess"], float(np.max(errors)), *costs)


def _accuracy(count: int) -> str:
    rows, costs = [], []
    for name, build in hard.CASES.items():
        model, seeds = build(), range(1, count + 1)
        fits = (lj.sample(model=model, random_seed=seed, quiet=True) for seed in seeds)
        divergences, ess, z, gradients, tuning = np.array([judge(f, model, name) for f in fits]).T
        costs.append(np.exp(np.log([gradients / ess, (gradients + tuning) / ess]).mean(axis=1)))
        worst = [f"{divergences.max():.0f}", f"{ess.min():,.0f}", f"{z.max():.1f}"]
        rows.append([name, *worst, *(f"{cost:.0f}" for cost in costs[-1])])
    means = np.exp(np.log(costs).mean(axis=0))
    rows.append(["Geometric mean", "", "", "", *(f"**{cost:.0f}**" for cost in means)])
    header = ["Model", "Most divergences", "Least ESS", "Largest z"]
    table = pages.table([*header, "Gradients for each effective draw", "With warm-up"], rows)
    return f"{table}\n\n{pages.conditions()} Seeds: {count}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    text = _accuracy(parser.parse_args().seeds)
    print(text)
    pages.publish("benchmarks.md", "hard accuracy", text)


if __name__ == "__main__":
    main()
