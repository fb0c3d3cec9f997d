"""The convergence warnings, at PyMC's thresholds and on its logger, each with its cause.

ArviZ takes longer over a thousand parameters than sampling them does. So a rough score picks the
entries most in doubt, and only those get the exact R-hat and ESS. A cause is looked for only once
a symptom has shown.

Many short chains would fail those thresholds by their noise alone. If groups of them have shared a
start, as the result's attr "superchains" says, each group is judged as one chain would be.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from pymc.distributions import Bernoulli, Categorical
from pymc.stats import convergence
from pymc.stats.convergence import SamplerWarning, WarningType

from leapjet.errors import quoted
from leapjet.model.graphs import ModelGraphs
from leapjet.options.diagnostics import CONVERGENCE
from leapjet.results.diagnostics import BATCHES, nested_rhat, rhat_and_ess, suspicion, tail_ess
from leapjet.results.divergences import explain_divergences
from leapjet.results.energy import bfmi, explain_energy
from leapjet.results.hyperparameters import explain_slow
from leapjet.results.modes import in_separate_modes
from leapjet.results.ridges import explain_ridge, find_ridges
from leapjet.results.unknowns import Unknowns


class Finding(NamedTuple):
    """A kind of trouble in a few words, and the message for it at one of PyMC's levels."""

    trouble: str
    message: str
    level: str = "error"


def warn(fit: xr.DataTree, graphs: ModelGraphs, *, reparameterize: bool = True) -> None:
    """Log what the convergence checks find, and warn of discrete variables that never move.

    `reparameterize` is the setting that the fit ran with, which some advice depends on.
    """
    unknowns = Unknowns(fit, graphs)
    if frozen := _frozen(unknowns, graphs):
        warnings.warn(
            f"The discrete {quoted(frozen)} kept one value in every draw, in some or all entries, "
            "so R-hat and ESS say nothing there. Either the posterior is certain of it, or it can "
            "only move together with another variable. Fit again from other initvals to tell.",
            stacklevel=6,
        )
    chains = fit["sample_stats"].sizes["chain"]
    messages = [
        SamplerWarning(WarningType.CONVERGENCE, message, level)
        for _, message, level in _checked(fit, unknowns, reparameterize)
    ]
    if not _has_enough_draws(fit):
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
    unknowns = Unknowns(fit, graphs)
    frozen = ["a discrete variable that never moves"] if _frozen(unknowns, graphs) else []
    return frozen + list(dict.fromkeys(found.trouble for found in _checked(fit, unknowns, True)))


def _superchains(fit: xr.DataTree) -> int:
    """Count the starts that the chains have had."""
    return int(fit["posterior"].attrs.get("superchains", fit["sample_stats"].sizes["chain"]))


def _has_enough_draws(fit: xr.DataTree) -> bool:
    chains, draws = (fit["sample_stats"].sizes[dim] for dim in ("chain", "draw"))
    return draws >= 2 * BATCHES and chains // _superchains(fit) * draws >= CONVERGENCE.fewest_draws


def _frozen(unknowns: Unknowns, graphs: ModelGraphs) -> list[str]:
    """Name the discrete variables that never move, or that have a count which never does.

    Among many labels, or counts that are mostly zero, some entries are expected to be certain.
    """
    found = []
    for rv in (graphs.model.values_to_rvs[value] for value in graphs.discrete):
        variable = unknowns.variables.get(rv.name)
        if variable is None or variable.shape[1] < CONVERGENCE.fewest_draws:
            continue
        blocks = unknowns.blocks(rv.name)
        ranges = [(block.min(axis=(1, 2)), block.max(axis=(1, 2))) for block in blocks]
        least, most = np.concatenate(ranges, axis=1)
        is_label = isinstance(rv.owner.op, Bernoulli | Categorical)
        if (least == most).all() or (not is_label and ((least == most) & (most != 0)).any()):
            found.append(rv.name)
    return found


def _checked(fit: xr.DataTree, unknowns: Unknowns, reparameterize: bool) -> list[Finding]:
    found = []
    try:
        with np.errstate(all="ignore"):
            for finding in _findings(fit, unknowns, reparameterize):
                found.append(finding)
    except Exception as error:
        # An error here would cost the user a finished fit.
        message = (
            f"The convergence checks failed ({error!r}). The draws are unharmed: check them with "
            "arviz.summary, and please report this."
        )
        found.append(Finding("convergence checks that failed", message))
    return found


def _findings(fit: xr.DataTree, unknowns: Unknowns, reparameterize: bool) -> Iterator[Finding]:
    statistics = fit["sample_stats"].variables
    diverging = statistics["diverging"].values
    chains, draws = diverging.shape
    if diverging.any():
        yield Finding("divergences", explain_divergences(unknowns, diverging, reparameterize))
    at_limit = statistics["reached_max_treedepth"].values
    if deep := int((at_limit.sum(axis=1) > CONVERGENCE.most_at_maximum_depth * draws).sum()):
        message = (
            f"{deep} of {chains} chains reached the maximum tree depth in over "
            f"{CONVERGENCE.most_at_maximum_depth:.0%} of their draws, which slows them but "
            "causes no bias. Raise `max_treedepth`, or tighten vague priors."
        )
        yield Finding("trajectories at the maximum tree depth", message, "warn")
    if not _has_enough_draws(fit):
        return
    has_energy = "energy" in statistics and draws >= CONVERGENCE.fewest_draws
    if has_energy and (bfmi(energy := statistics["energy"].values) < CONVERGENCE.least_bfmi).any():
        message = explain_energy(unknowns, energy, reparameterize)
        yield Finding(f"an E-BFMI under {CONVERGENCE.least_bfmi}", message, "warn")
    if unknowns.variables and (chains > 1 or deep):
        yield from _mixing(unknowns, _superchains(fit), bool(deep), reparameterize)


def _mixing(
    unknowns: Unknowns, superchains: int, deep: bool, reparameterize: bool
) -> Iterator[Finding]:
    """Check R-hat and ESS, and look for the modes and ridges behind them or behind deep trees."""
    entries = unknowns.search(unknowns.variables, lambda _, block: suspicion(block))
    values = np.array([entry.draws for entry in entries])
    chains = values.shape[1]
    (split, bulk), tail = rhat_and_ess(values), tail_ess(values)
    nested, chain = ("nested ", "superchain") if superchains < chains else ("", "chain")
    rhat = nested_rhat(values, superchains) if nested else split
    ess = np.minimum(bulk, tail) / superchains
    poor = (rhat > CONVERGENCE.largest_rhat) | (ess < CONVERGENCE.least_ess_per_chain)
    if not (deep or poor.any()):
        return
    apart = [
        name
        for (name, _, draws), own, is_poor in zip(entries, split, poor, strict=True)
        if is_poor
        and own > CONVERGENCE.largest_rhat
        and in_separate_modes(draws, own, name in unknowns.continuous)
    ]
    slow = [entries[i] for i in bulk.argsort() if deep or poor[i]]
    ridges = find_ridges(unknowns, slow, apart, deep)
    for ridge in ridges:
        yield Finding("a ridge", explain_ridge(ridge, reparameterize))
    on_ridges = {name for ridge in ridges for name in ridge.names}
    if separate := [name for name in dict.fromkeys(apart) if name not in on_ridges]:
        message = (
            f"The chains sit in separate modes of {quoted(separate)}: each moves within a mode but "
            f"seldom or never leaves it, and the rhat statistic reaches {split.max():.3f}. The "
            "share of draws in a mode says nothing of its mass, and more draws will not help. If "
            "the modes differ only by labels or signs, order or constrain those; otherwise use "
            "leapjet.sample_smc, which weighs them."
        )
        yield Finding("chains in separate modes", message)
        return
    if chains == 1:
        return

    def located(row: np.intp) -> str:
        entry = entries[row]
        if entry.name in on_ridges:
            return f"{unknowns.label(entry)}, which lies on the ridge."
        return f"{unknowns.label(entry)}. {explain_slow(unknowns, entry.name)}"

    if rhat.max() > CONVERGENCE.largest_rhat:
        message = (
            f"The {nested}rhat statistic is larger than {CONVERGENCE.largest_rhat} for some "
            f"parameters, and reaches {rhat.max():.3f} in {located(rhat.argmax())}"
        )
        yield Finding(f"an R-hat above {CONVERGENCE.largest_rhat}", message, "warn")
    if ess.min() < CONVERGENCE.least_ess_per_chain:
        # Poor tails are news only where the bulk is sound.
        tails = bool(bulk.min() >= CONVERGENCE.least_ess_per_chain * superchains)
        sizes, where = (tail, " in the tails") if tails else (bulk, "")
        message = (
            f"The effective sample size per {chain} is smaller than "
            f"{CONVERGENCE.least_ess_per_chain}{where} for some parameters, and is "
            f"{sizes.min() // superchains:.0f} in {located(sizes.argmin())}"
        )
        yield Finding(
            f"under {CONVERGENCE.least_ess_per_chain} effective draws a {chain}{where}", message
        )
