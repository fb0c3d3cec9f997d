"""The known posteriors, as quantiles: `python -m benchmarks.gpu_check.references [MODEL ...]`.

That command adds to references.json, from long runs of NUTS alone in float64 on the CPU. By default
it makes those that are missing. The hard models have theirs in tests/models/hard.json.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np

from benchmarks.gpu_check import models
from tests.models import hard

type Reference = dict[str, dict[str, Any]]
"""For each variable: some flat `entries`, their `quantiles`, and the least `ess` behind those."""

FILE = Path(__file__).with_name("references.json")
LEVELS = np.array([0.05, 0.5, 0.95])
MOST_ENTRIES = 8
LONG_DRAWS = 8000


def stored() -> dict[str, Reference]:
    files = Path(hard.__file__).with_suffix(".json"), FILE
    return {name: each for file in files for name, each in json.loads(file.read_text()).items()}


def make(name: str, draws: int) -> Reference:
    """Fit a model on the threaded driver, which shares no loop and no special form with a GPU."""
    import leapjet as lj
    from benchmarks.apple import IDENTIFIED

    model = models.ALL[name]()
    options: dict[str, Any] = {"device": "cpu", "kernel": "nuts", "target_accept": 0.9}
    fit = lj.sample(draws, model=model, random_seed=2024, quiet=True, **options)
    names = IDENTIFIED.get(name, [rv.name for rv in model.free_RVs])
    return {variable: summary(fit.posterior[variable].values) for variable in names}


def summary(values: np.ndarray) -> dict[str, Any]:
    columns = _columns(values)
    entries = np.unique(np.linspace(0, len(columns) - 1, MOST_ENTRIES).astype(int))
    quantiles = np.quantile(columns[entries], LEVELS, axis=(1, 2)).T
    pairs = zip(columns[entries], quantiles, strict=True)
    ess = min(_ess(column < quantile) for column, own in pairs for quantile in own)
    rounded = [[float(f"{quantile:.8g}") for quantile in own] for own in quantiles]
    return {"entries": entries.tolist(), "quantiles": rounded, "ess": int(ess)}


def compare(posterior: Any, reference: Reference) -> dict[str, float]:
    """Hold the share of draws under each known quantile to its level, in Monte Carlo errors.

    Gives the largest such `z`, and the least `ess` of a share, since a low one would hide an error.
    """
    errors, sizes = [], []
    for variable, known in reference.items():
        columns = _columns(np.asarray(posterior[variable]))[known["entries"]]
        for column, quantiles in zip(columns, known["quantiles"], strict=True):
            for level, quantile in zip(LEVELS, quantiles, strict=True):
                below = column < quantile
                sizes.append(_ess(below))
                variance = level * (1 - level) * (1 / sizes[-1] + 1 / known["ess"])
                errors.append(abs(below.mean() - level) / np.sqrt(variance))
    return {"z": float(np.max(errors)), "ess": float(np.min(sizes))}


def _columns(values: np.ndarray) -> np.ndarray:
    return np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0)


def _ess(below: np.ndarray) -> float:
    """Draws that all lie on one side count as independent, so that their error shows in full."""
    return float(az.ess(below.astype(float), method="mean")) if np.ptp(below * 1) else below.size


def main() -> None:
    own = [*models.FITTED["core"], *models.FITTED["large"]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(own))
    parser.add_argument("--draws", type=int, default=LONG_DRAWS, help="of each of 4 chains")
    args = parser.parse_args()
    if unknown := set(args.models).difference(own):
        parser.error(f"{', '.join(sorted(unknown))}: not a core or a large model")
    known = json.loads(FILE.read_text())
    for name in args.models or [name for name in own if name not in known]:
        known[name] = make(name, args.draws)
        print(f"{name}: least ESS {min(v['ess'] for v in known[name].values()):,}", flush=True)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
