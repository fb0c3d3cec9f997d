"""PyMC's convergence warnings, at its thresholds and on its logger, without the wait.

ArviZ takes longer over a thousand parameters than sampling them does. So a rough score picks the
entries most in doubt, and only those get the exact R-hat and ESS.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import xarray as xr
from pymc.distributions import Bernoulli, Categorical
from pymc.stats import convergence
from pymc.stats.convergence import SamplerWarning, WarningType

from leapjet.errors import quoted
from leapjet.model.graphs import ModelGraphs
from leapjet.results.diagnostics import rhat_and_ess, suspicion

LARGEST_RHAT = 1.01
LEAST_ESS_PER_CHAIN = 100
FEWEST_DRAWS = 100
# Chains are in separate modes if they disagree this much, though each has this effective size.
SEPARATE_RHAT = 1.1
MIXED_ESS = 30
SUSPECTS = 16
"""For each of the three scores."""
# A store is read in parts of the first size, and each part is scored in parts that fit a cache.
READ_ENTRIES = 2**24
BLOCK_ENTRIES = 2**17


def warn(fit: xr.DataTree, graphs: ModelGraphs) -> None:
    """Log what the convergence checks find, and warn of discrete variables that never move."""
    if frozen := _frozen(fit, graphs):
        warnings.warn(
            f"The discrete {quoted(frozen)} kept one value in every draw, in some or all entries, "
            "so R-hat and ESS say nothing there. Either the posterior is certain of it, or it can "
            "only move together with another variable. Fit again from other initvals to tell.",
            stacklevel=4,
        )
    chains, draws = (fit["sample_stats"].sizes[dim] for dim in ("chain", "draw"))
    messages = [message for _, found in _findings(fit, graphs) for message in found]
    if draws < FEWEST_DRAWS:
        advice = "The number of samples is too small to check convergence reliably."
    elif chains == 1:
        advice = "Only one chain was sampled, so chains cannot be compared to check convergence."
    else:
        advice = "Convergence checks are more reliable with at least 4 chains." * (chains < 4)
    if advice:
        messages.append(SamplerWarning(WarningType.BAD_PARAMS, advice, "info"))
    convergence.log_warnings(messages)


def troubles(fit: xr.DataTree, graphs: ModelGraphs) -> list[str]:
    """Say in a few words each kind of warning that is due."""
    frozen = ["a discrete variable that never moves"] if _frozen(fit, graphs) else []
    return frozen + [trouble for trouble, _ in _findings(fit, graphs)]


def _frozen(fit: xr.DataTree, graphs: ModelGraphs) -> list[str]:
    """Name the discrete variables that never move, or that have a count which never does.

    Among many labels, or counts that are mostly zero, some entries are expected to be certain.
    """
    posterior = fit["posterior"].variables
    found = []
    for rv in (graphs.model.values_to_rvs[value] for value in graphs.discrete):
        variable = posterior.get(rv.name)
        if variable is None or not variable.size or variable.shape[1] < FEWEST_DRAWS:
            continue
        ranges = [(block.min(axis=(1, 2)), block.max(axis=(1, 2))) for block in _blocks(variable)]
        least, most = np.concatenate(ranges, axis=1)
        is_label = isinstance(rv.owner.op, Bernoulli | Categorical)
        if (least == most).all() or (not is_label and ((least == most) & (most != 0)).any()):
            found.append(rv.name)
    return found


def _findings(fit: xr.DataTree, graphs: ModelGraphs) -> Iterator[tuple[str, list[SamplerWarning]]]:
    statistics, posterior = fit["sample_stats"].variables, fit["posterior"].variables
    chains, draws = statistics["diverging"].shape
    if statistics["diverging"].values.any():
        yield "divergences", convergence.warn_divergences(fit)
    if statistics["reached_max_treedepth"].values.any() and (
        deep := convergence.warn_treedepth(fit)
    ):
        yield "trajectories at the maximum tree depth", deep
    variables = {
        rv.name: posterior[rv.name] for rv in graphs.model.free_RVs if rv.name in posterior
    }
    if chains == 1 or draws < FEWEST_DRAWS or not any(v.size for v in variables.values()):
        return
    names, entries = _suspects(variables)
    rhat, ess = rhat_and_ess(entries)
    if separate := _in_separate_modes(names, entries, rhat):
        message = (
            f"The chains sit in separate modes of {quoted(separate)}: each mixes well on its own, "
            f"but the rhat statistic reaches {rhat.max():.3f}. The share of draws in a mode says "
            "nothing of its mass, and more draws will not help. If the modes differ only by labels "
            "or signs, order or constrain those; otherwise use pm.sample_smc."
        )
        yield "chains in separate modes", [_warning(message, "error")]
        return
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


def _in_separate_modes(names: list[str], entries: np.ndarray, rhat: np.ndarray) -> list[str]:
    """Name the variables on which chains disagree although each of them has converged."""
    found = []
    for row in np.flatnonzero(rhat > SEPARATE_RHAT):
        own_rhat, own_ess = rhat_and_ess(entries[row, :, None])
        if own_rhat.max() < SEPARATE_RHAT and MIXED_ESS <= own_ess.min() <= own_ess.max() < np.inf:
            found.append(names[row])
    return list(dict.fromkeys(found))


def _warning(message: str, level: str) -> SamplerWarning:
    return SamplerWarning(WarningType.CONVERGENCE, message, level)


def _blocks(variable: xr.Variable) -> Iterator[np.ndarray]:
    """Yield a variable's draws in parts, as (entry, chain, draw)."""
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
