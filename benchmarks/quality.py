"""How good a fit is, by the worst entry of any free variable."""

from collections.abc import Callable, Iterable
from typing import Any

import arviz as az
import numpy as np
import pymc as pm


def unknowns(fit: Any, model: pm.Model) -> Any:
    """Give the draws of the free variables."""
    return fit.posterior.dataset[[rv.name for rv in model.free_RVs]].astype(float)


def least_ess(draws: Any) -> float:
    """Give the least effective sample size of any entry, in the bulk or the tails."""
    return _worst([az.ess(draws), az.ess(draws, method="tail", prob=(0.05, 0.95))], np.nanmin)


def score(fit: Any, model: pm.Model) -> dict[str, Any]:
    """Give a fit's diagnostics and what it has cost."""
    draws, attrs = unknowns(fit, model), fit.posterior.attrs
    return {
        "ess": least_ess(draws),
        "rhat": _worst([az.rhat(draws)], np.nanmax),
        "chains": fit.posterior.sizes["chain"],
        "gradients": int(fit.sample_stats["n_steps"].sum()),
        "tuning_gradients": int(attrs.get("tuning_gradients", 0)),
        "divergences": int(fit.sample_stats["diverging"].sum()),
        "split": {key: value for key, value in attrs.items() if key.endswith("_time")},
        "kernel": attrs.get("kernel"),
    }


def _worst(diagnostics: Iterable[Any], pick: Callable[[np.ndarray], Any]) -> float:
    entries = [array.values.ravel() for each in diagnostics for array in each.values()]
    return float(pick(np.concatenate(entries)))
