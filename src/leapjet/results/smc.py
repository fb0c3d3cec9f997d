"""What the runs of SMC show: their progress, their statistics, and whether they agree."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr
from pymc.backends.arviz import dict_to_dataset
from rich.console import Console
from rich.text import Text

from leapjet.errors import quoted
from leapjet.inference.smc.tempering import Stage
from leapjet.model.graphs import ModelGraphs
from leapjet.options.diagnostics import CONVERGENCE
from leapjet.results.diagnostics import rhat_and_ess, suspicion
from leapjet.results.progress import LOG_SECONDS, surface
from leapjet.results.tree import library_attrs
from leapjet.results.unknowns import Unknowns

LARGEST_SPREAD = 0.3
"""The most that the standard deviation of the runs' log marginal likelihoods may be."""
# Moves are tuned to be accepted at 0.8. Under this rate the particles are mostly copies.
LEAST_ACCEPT_RATE = 0.2
MOST_LEFT_OUT = 0.01

type Stages = Sequence[Sequence[Stage]]
"""The stages of each run."""


@contextmanager
def display(console: Console | None) -> Iterator[Callable[[Stages], None]]:
    """Give the function that shows how far each run is. Without a console, nothing is shown."""
    if console is None:
        yield lambda runs: None
        return
    shown = time.monotonic()
    with surface(console) as redraw:

        def show(runs: Stages) -> None:
            nonlocal shown
            betas = [stages[-1].beta if stages else 0 for stages in runs]
            line = Text(
                f"Tempering: {betas.count(1)}/{len(runs)} runs done, "
                f"{sum(map(len, runs))} stages, beta {', '.join(f'{beta:.2g}' for beta in betas)}"
            )
            if redraw:
                redraw(line)
            elif min(betas) == 1 or time.monotonic() - shown >= LOG_SECONDS:
                shown = time.monotonic()
                console.print(line, soft_wrap=True)

        yield show


def statistics(runs: Stages, attrs: dict[str, Any]) -> xr.Dataset:
    """Make the group `sample_stats`, as (chain, stage), with the evidence in the last stage alone.

    The first stages of a run that has more than another are reported as one, so that the arrays are
    rectangular and can be saved.
    """
    count = min(map(len, runs))
    rows = np.array(
        [[_merged(run[: len(run) - count + 1]), *run[len(run) - count + 1 :]] for run in runs]
    )
    stages = Stage(*np.moveaxis(rows, -1, 0))
    arrays = {
        "log_marginal_likelihood": np.where(stages.beta == 1, stages.log_evidence, np.nan),
        "beta": stages.beta,
        "accept_rate": stages.accept_rate,
        "n_steps": np.asarray(stages.gradients, int),
    }
    dataset = dict_to_dataset(arrays, sample_dims=["chain"])
    dataset.attrs.update(library_attrs(), **attrs, _n_tune=runs[0][-1].moves)
    return dataset


def _merged(stages: Sequence[Stage]) -> Stage:
    moves = [stage.moves for stage in stages]
    return stages[-1]._replace(
        accept_rate=float(np.average([stage.accept_rate for stage in stages], weights=moves)),
        moves=sum(moves),
        gradients=sum(stage.gradients for stage in stages),
    )


def left_out(graphs: ModelGraphs, shares: dict[str, float]) -> Iterator[str]:
    """Tell of the value variables that were not finite in these shares of the prior's draws."""
    owners = {value.name: graphs.model.values_to_rvs[value].name for value in graphs.value_vars}
    if names := [owners[name] for name, share in shares.items() if share > MOST_LEFT_OUT]:
        yield (
            f"In {max(shares.values()):.0%} of the prior's draws, {quoted(names)} lies outside the "
            "range of its transform, rounds to the edge of its support, or meets an invalid "
            "parameter. The posterior leaves out that part of the prior, and the marginal "
            "likelihood counts it as 0: it does not normalise the rest."
        )


def doubts(fit: xr.DataTree, graphs: ModelGraphs) -> Iterator[str]:
    """Say where independent runs disagree, or where the particles have not moved."""
    stats = fit["sample_stats"].variables
    if (rate := stats["accept_rate"].values[:, -1].min()) < LEAST_ACCEPT_RATE:
        yield (
            f"Only {rate:.0%} of the last moves of SMC were accepted, so many draws are copies of "
            "one another. Look for a jump in the density, or use leapjet.sample."
        )
    evidence = stats["log_marginal_likelihood"].values[:, -1]
    if len(evidence) < 2:
        return
    found = []
    if evidence.std(ddof=1) > LARGEST_SPREAD:
        found.append(
            f"their log marginal likelihoods range from {evidence.min():.2f} to "
            f"{evidence.max():.2f}"
        )
    unknowns = Unknowns(fit, graphs)
    draws = fit["posterior"].sizes["draw"]
    if unknowns.variables and draws >= CONVERGENCE.fewest_draws:
        with np.errstate(all="ignore"):
            entries = unknowns.search(unknowns.variables, lambda _, block: suspicion(block))
            rhat, _ = rhat_and_ess(np.array([entry.draws for entry in entries]))
        # Even independent draws give the worst of many entries a few times 1 / draws.
        if rhat.max() > max(CONVERGENCE.largest_rhat, 1 + 10 / draws):
            where = unknowns.label(entries[rhat.argmax()])
            found.append(f"the rhat statistic reaches {rhat.max():.3f} in {where}")
    if found:
        yield (
            f"The independent runs of SMC disagree: {', and '.join(found)}. Neither the weights of "
            "the modes nor the marginal likelihood can be trusted. Raise `draws`, or raise "
            "`threshold` for more stages."
        )
