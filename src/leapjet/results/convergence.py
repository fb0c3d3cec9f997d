"""PyMC's convergence warnings, at its thresholds and on its logger, without the wait.

ArviZ takes longer over a thousand parameters than sampling them does. So a rough score picks the
entries most in doubt, and only those get the exact R-hat and ESS.
"""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pymc.stats import convergence
from pymc.stats.convergence import SamplerWarning, WarningType

from leapjet.results.diagnostics import rhat_and_ess, suspicion

LARGEST_RHAT = 1.01
LEAST_ESS_PER_CHAIN = 100
FEWEST_DRAWS = 100
SUSPECTS = 16
"""For each of the three scores."""
# A store is read in parts of the first size, and each part is scored in parts that fit a cache.
READ_ENTRIES = 2**24
BLOCK_ENTRIES = 2**17


def warn(fit: xr.DataTree, model: BaseModel) -> None:
    chains, draws = (fit["sample_stats"].sizes[dim] for dim in ("chain", "draw"))
    messages = [message for _, found in _findings(fit, model) for message in found]
    if draws < FEWEST_DRAWS:
        advice = "The number of samples is too small to check convergence reliably."
    elif chains == 1:
        advice = "Only one chain was sampled, so chains cannot be compared to check convergence."
    else:
        advice = "Convergence checks are more reliable with at least 4 chains." * (chains < 4)
    if advice:
        messages.append(SamplerWarning(WarningType.BAD_PARAMS, advice, "info"))
    convergence.log_warnings(messages)


def troubles(fit: xr.DataTree, model: BaseModel) -> list[str]:
    """A few words on each kind of warning that is due."""
    return [trouble for trouble, _ in _findings(fit, model)]


def _findings(fit: xr.DataTree, model: BaseModel) -> Iterator[tuple[str, list[SamplerWarning]]]:
    statistics, posterior = fit["sample_stats"].variables, fit["posterior"].variables
    chains, draws = statistics["diverging"].shape
    if statistics["diverging"].values.any():
        yield "divergences", convergence.warn_divergences(fit)
    if statistics["reached_max_treedepth"].values.any() and (
        deep := convergence.warn_treedepth(fit)
    ):
        yield "trajectories at the maximum tree depth", deep
    variables = {rv.name: posterior[rv.name] for rv in model.free_RVs if rv.name in posterior}
    if chains == 1 or draws < FEWEST_DRAWS or not any(v.size for v in variables.values()):
        return
    names, entries = _suspects(variables)
    rhat, ess = rhat_and_ess(entries)
    if rhat.max() > LARGEST_RHAT:
        message = (
            f"The rhat statistic is larger than {LARGEST_RHAT} for some parameters, and reaches "
            f"{rhat.max():.3f} in '{names[rhat.argmax()]}'. The chains disagree: take more draws, "
            "or reparameterize."
        )
        yield f"an R-hat above {LARGEST_RHAT}", [_warning(message, "warn")]
    if ess.min() < LEAST_ESS_PER_CHAIN * chains:
        message = (
            f"The effective sample size per chain is smaller than {LEAST_ESS_PER_CHAIN} for some "
            f"parameters, and is {ess.min() / chains:.0f} in '{names[ess.argmin()]}'. Take more "
            "draws, or reparameterize."
        )
        yield f"under {LEAST_ESS_PER_CHAIN} effective draws a chain", [_warning(message, "error")]


def _warning(message: str, level: str) -> SamplerWarning:
    return SamplerWarning(WarningType.CONVERGENCE, message, level)


def _blocks(variable: xr.Variable) -> Iterator[np.ndarray]:
    """(entry, chain, draw)"""
    chains, draws, *rest = variable.shape
    step = max(READ_ENTRIES // (chains * draws * math.prod(rest[1:])), 1)
    width = max(BLOCK_ENTRIES // (chains * draws), 1)
    for start in range(0, rest[0] if rest else 1, step):
        part = (variable[:, :, start : start + step] if rest else variable).values
        entries = np.moveaxis(part.reshape(chains, draws, -1), -1, 0)
        yield from (entries[i : i + width] for i in range(0, len(entries), width))


def _suspects(variables: dict[str, xr.Variable]) -> tuple[list[str], np.ndarray]:
    few = sum(math.prod(v.shape[2:]) for v in variables.values()) <= 3 * SUSPECTS
    names, entries, scores = list[str](), list[np.ndarray](), np.zeros((3, 0))
    for name, variable in variables.items():
        for block in _blocks(variable) if variable.size else ():
            names, entries = names + [name] * len(block), [*entries, *block]
            if not few:
                scores = np.hstack([scores, suspicion(block)])
                kept = np.unique(np.argsort(-scores, axis=1)[:, :SUSPECTS])
                names, scores = [names[i] for i in kept], scores[:, kept]
                # A copy, so that the part of a store that it came from can be freed.
                entries = [np.ascontiguousarray(entries[i]) for i in kept]
    return names, np.array(entries, float)
