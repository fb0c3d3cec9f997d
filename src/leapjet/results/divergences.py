"""Say where the divergences of a fit come from: a hard edge, a region, or nowhere in particular."""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from leapjet.errors import quoted
from leapjet.options.diagnostics import DIVERGENCES
from leapjet.results.diagnostics import correlations, rhat_and_ess
from leapjet.results.unknowns import Entry, Unknowns

"""The most that the chance may be of naming a region when the divergences are scattered."""
"""The regions that are tried hold these shares of the divergences."""
HIGHER_TARGET = "raise `target_accept` to 0.95 or more"


class Region(NamedTuple):
    """The draws in which an entry is below a threshold (`side` is 1) or above it (-1)."""

    entry: Entry
    side: int
    threshold: float
    chance: float = 0.0
    """A bound on the chance that scattered divergences would gather so much anywhere."""


def explain_divergences(unknowns: Unknowns, diverging: np.ndarray, reparameterize: bool) -> str:
    """Count the divergences, and say where they gather and what to do."""
    count = diverging.sum()
    counted = f"There {'was 1 divergence' if count == 1 else f'were {count} divergences'}"
    opening = f"{counted} after tuning."
    if edge := _hard_edge(unknowns, diverging):
        label = unknowns.label(edge.entry)
        return (
            f"{opening} The density has a hard edge: the draws stop abruptly, and none is where "
            f"{_described(unknowns, edge)}. Give {label} a prior with that bound, such as "
            "pm.Truncated, or an interval transform. A higher `target_accept` will not help."
        )
    learn = "" if reparameterize else " Leaving `reparameterize=True` on may cure this by itself."
    regions = _regions(unknowns, diverging)
    if not regions:
        where = "They gather nowhere in particular."
        if count < DIVERGENCES.fewest_to_place:
            where = "That is too few to tell a cause."
        elif len(diverging) > 2 and (most := diverging.sum(axis=1).max()) > 0.8 * count:
            where = f"They gather nowhere in particular, though {most} are in one chain."
        return (
            f"{opening} {where} To shorten the steps, {HIGHER_TARGET}. If divergences stay, look "
            f"for a jump or a hard edge in the density, or tighten vague priors.{learn}"
        )
    first, *others = regions
    inside = first.side * first.entry.draws <= first.side * first.threshold
    share = f"{inside.mean():.0%}" if inside.mean() >= 0.01 else "under 1%"
    also = " and where ".join(_described(unknowns, region) for region in others)
    return (
        f"{opening} They gather where {_described(unknowns, first)}, which holds "
        f"{inside[diverging].mean():.0%} of them and {share} of the draws"
        f"{also and f', and also where {also}'}. {_way_out(unknowns, first)}, or "
        f"{HIGHER_TARGET}.{learn}"
    )


def _way_out(unknowns: Unknowns, region: Region) -> str:
    name = region.entry.name
    if _nears_zero(unknowns, region):
        return (
            f"Near zero, a scale narrows the posterior into a funnel. Give '{name}' a prior that "
            "keeps it off zero, such as a LogNormal or a Gamma with alpha of 2 or more"
        )
    cause = "The posterior curves more sharply there than elsewhere"
    if children := unknowns.children(name):
        named = quoted(children[: DIVERGENCES.most_named])
        cause += f", as in a funnel: '{name}' sets the prior of {named}"
    return f"{cause}. If such values are implausible, give '{name}' a prior that excludes them"


def _nears_zero(unknowns: Unknowns, region: Region) -> bool:
    name, _, draws = region.entry
    return region.side == 1 and unknowns.may_be_scale(name) and draws.min() < np.median(draws) / 2


def _described(unknowns: Unknowns, region: Region) -> str:
    # A threshold of 2021.4 needs more digits than one of 0.4 to say anything.
    lower, upper = np.quantile(region.entry.draws, [0.05, 0.95])
    digits = 2 + round(np.log10(np.fmin(np.fmax(abs(region.threshold) / (upper - lower), 1), 1e9)))
    rounded = float(f"{region.threshold:.{digits}g}")
    side = "below" if region.side == 1 else "above"
    return f"{unknowns.label(region.entry)} is {side} {rounded:.12g}"


def _regions(unknowns: Unknowns, diverging: np.ndarray) -> list[Region]:
    """Find the clear regions, one for each variable. A scale near zero comes first."""

    def score(name: str, block: np.ndarray) -> np.ndarray:
        values = np.log(block) if unknowns.may_be_scale(name) else block
        return np.abs(correlations(values, diverging))[None]

    # The budget of false alarms is split between the variables first, so that a long vector does
    # not hide the one scale beside it.
    tries = 2 * len(DIVERGENCES.shares) * len(unknowns.continuous)
    found = [
        region
        for entry in unknowns.search(unknowns.continuous, score)
        if np.isfinite(entry.draws).all() and diverging.shape[1] >= 4
        for region in _tried(entry, diverging, tries * unknowns.size(entry.name))
        if region.chance < DIVERGENCES.false_alarms
    ]
    clearest: dict[str, Region] = {}
    for region in sorted(found, key=lambda r: (not _nears_zero(unknowns, r), r.chance)):
        clearest.setdefault(region.entry.name, region)
    return list(clearest.values())[: DIVERGENCES.most_named]


def _tried(entry: Entry, diverging: np.ndarray, tries: int) -> list[Region]:
    # A chain that is stuck diverges again and again at one point, which is one piece of evidence.
    values, first = np.unique(entry.draws[diverging], return_index=True)
    count = _independent(entry, np.flatnonzero(diverging)[first])
    regions = []
    for side in (1, -1):
        for share in DIVERGENCES.shares:
            inside = int(np.ceil(share * len(values)))
            threshold = values[::side][inside - 1]
            expected = (side * entry.draws <= side * threshold).mean()
            if expected < 0.6 * share:
                hits = count * inside / len(values)
                chance = betainc(hits, count - hits + 1, expected)
                regions.append(Region(entry, side, threshold, chance * tries))
    return regions


def _independent(entry: Entry, times: np.ndarray) -> float:
    """Estimate how many independent values an entry's draws at these flat positions are worth."""
    _, (ess,) = rhat_and_ess(entry.draws[None])
    time = max(entry.draws.size / ess, 1.0)
    memory = (time - 1) / (time + 1)
    # Draws that are k apart have a correlation of memory**k, which is summed over all pairs.
    chain, draw = np.divmod(np.sort(times), entry.draws.shape[1])
    total = earlier = 0.0
    for link in np.where(np.diff(chain), 0, memory ** np.abs(np.diff(draw))):
        earlier = link * (earlier + 1)
        total += earlier
    return len(times) ** 2 / (len(times) + 2 * total)


def _hard_edge(unknowns: Unknowns, diverging: np.ndarray) -> Region | None:
    """Find an entry whose draws stop abruptly at a value that is not a bound of its own.

    Divergences need not gather there: a trajectory that ends at the edge can give any draw before.
    """
    # An edge that shows in the draws is hit often.
    if diverging.mean() < 0.03:
        return None

    def score(name: str, block: np.ndarray) -> np.ndarray:
        values = np.log(block) if unknowns.may_be_scale(name) else block
        ends = np.array([values.min(axis=(1, 2)), values.max(axis=(1, 2))])
        return values.std(axis=(1, 2)) / np.abs(ends - values.mean(axis=(1, 2)))

    # The neck of a funnel also stops the draws, though the density goes on.
    names = [
        n for n in unknowns.continuous if unknowns.model.potentials or not unknowns.children(n)
    ]
    # Among many entries, some tail looks abrupt by chance unless more of its draws are judged.
    fewest = DIVERGENCES.fewest_at_edge + int(3 * np.log1p(sum(map(unknowns.size, names))))
    edges = {}
    for entry in unknowns.search(names, score):
        for side, bound in zip((1, -1), unknowns.bounds(entry.name), strict=True):
            values = np.unique(side * entry.draws)
            count = max(len(values) // 100, fewest)
            if len(values) < 20 * count:
                continue
            end, outer, inner = values[[0, count, 4 * count]]
            # A chain that sticks also piles up draws, but in few visits.
            near = side * entry.draws < outer
            visited = (near[:, 1:] > near[:, :-1]).sum() > count / 2
            if visited and end - side * bound > inner - end:
                edges[(outer - end) / (inner - outer)] = Region(entry, side, side * end)
    return edges[min(edges)] if edges and min(edges) < DIVERGENCES.abrupt else None
