"""Ending a run once its draws have reached the effective sample size that the user asked for.

A short run can reach its target just because it has yet to see a tail, which no diagnostic of its
own draws can reveal. So a run ends before the length of a usual fit only if it still meets the
target at twice the length at which it first did, and at half the usual length at least. It must
then know the spread of every entry as well.

The draws are judged at certain lengths, and each length follows from the draws up to the last one.
So where a run ends does not depend on the sizes of its blocks. A run that is resumed judges its
stored draws at the same lengths again, and ends where it would have without the break.
"""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr

from leapjet.config import KEPT_DRAWS
from leapjet.inference.blocks import DrawBlock, Status
from leapjet.options.diagnostics import CONVERGENCE, STOPPING
from leapjet.results.diagnostics import BATCHES, rhat_and_ess, suspicion, tail_ess, variance_error
from leapjet.results.storage import Storage
from leapjet.results.unknowns import Entry, Unknowns


class Mixing(NamedTuple):
    """The least bulk or tail ESS and the largest R-hat, with the entries that have them."""

    ess: float
    slowest: str
    rhat: float
    furthest_apart: str

    def reaches(self, target_ess: float) -> bool:
        """Tell whether the run may end."""
        return self.ess >= target_ess and self.rhat < CONVERGENCE.largest_rhat

    def growth(self, target_ess: float) -> float:
        """Estimate the factor by which the chains must grow, since R-hat - 1 falls as ESS rises."""
        return max(target_ess / self.ess, (self.rhat - 1) / (CONVERGENCE.largest_rhat - 1))


class Stopping:
    """Passes a run's blocks on to its storage, until the draws there reach `target_ess`.

    Without a target, it passes every block on.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._config = storage, storage.layout.config
        self._mixing: Mixing | None = None
        self._confirming = 0
        """Once the target has been met, the length at which it must hold again."""
        self._divergences = np.zeros(self._config.chains, int)
        self.has_ended = False
        """Whether the run is to stop now, although it has more draws to give."""
        if self._config.target_ess:
            storage.extend(min(CONVERGENCE.fewest_draws, self._config.draws))

    def take(self, block: DrawBlock) -> Status:
        """Store as much of a block as is needed, and return the progress to show."""
        storage, status, target_ess = self._storage, block.status, self._config.target_ess
        if target_ess is None:
            storage.append(block)
            return status
        if block.tuning:
            storage.append(block)
            return status._replace(total=status.total - self._config.draws + storage.length)
        rest: DrawBlock | None = block
        while rest and not self.has_ended:
            part, rest = _cut(rest, storage.length)
            storage.append(part)
            if part.draws:
                self._divergences += (part.draws.stats.diverging != 0).sum(axis=1)
                if part.first_draw + part.draws.length == storage.length:
                    storage.flush()
            while storage.draws >= storage.length and not self.has_ended:
                self._judge(target_ess)
        total = status.tuning_steps + storage.length
        return status._replace(
            total=total, draws=np.minimum(status.draws, total), divergences=self._divergences.copy()
        )

    def note(self) -> str:
        """Say how near the target the draws were when they were last judged."""
        target_ess, mixing = self._config.target_ess, self._mixing
        if target_ess is None:
            return ""
        if mixing is None:
            return f"until an ESS of {target_ess:.0f}"
        return f"ESS {math.floor(mixing.ess)}/{target_ess:.0f}, R-hat {mixing.rhat:.3f}"

    def _judge(self, target_ess: float) -> None:
        """End the run, or else extend the storage to the length of the next judgement."""
        storage, cap = self._storage, self._config.draws
        mixing = self._mixing = _mixing(storage, target_ess)
        if mixing and mixing.reaches(target_ess):
            self._confirm(target_ess)
        elif storage.length == cap:
            self._fall_short(
                "its cap", "Raise the cap with draws=, unless the chains disagree or diverge."
            )
        else:
            growth = STOPPING.margin * mixing.growth(target_ess) if mixing else STOPPING.most_growth
            length = math.ceil(
                storage.length * np.clip(growth, STOPPING.least_growth, STOPPING.most_growth)
            )
            self._extend(min(length, cap))

    def _confirm(self, target_ess: float) -> None:
        """End a run that meets its target, unless it is still too short to be believed."""
        length, usual = self._storage.length, math.ceil(KEPT_DRAWS / self._config.chains)
        self._confirming = self._confirming or max(2 * length, usual // 2)
        is_repeated = length >= self._confirming
        # The user's cap allows no further confirmation, and a fit of the usual length needs none.
        enough = min(usual, self._config.draws)
        if length >= enough or (is_repeated and _knows_spread(self._storage, target_ess)):
            self.has_ended = True
        else:
            self._extend(min(2 * length if is_repeated else self._confirming, enough))

    def _extend(self, length: int) -> None:
        try:
            self._storage.extend(length)
        except MemoryError:
            self._fall_short("the end of the memory", "Write the draws to disk with store=.")

    def _fall_short(self, limit: str, way_out: str) -> None:
        facts = "The draws are too few to judge, or never vary."
        if mixing := self._mixing:
            facts = (
                f"The ESS is {math.floor(mixing.ess)} in {mixing.slowest}, and R-hat is "
                f"{mixing.rhat:.3f} in {mixing.furthest_apart}."
            )
        self._storage.shortfall = (
            f"Sampling reached {limit}, at {self._storage.length} draws of each chain, before "
            f"target_ess={self._config.target_ess:.10g} with an R-hat under "
            f"{CONVERGENCE.largest_rhat}. {facts} {way_out}"
        )
        self.has_ended = True


def _cut(block: DrawBlock, length: int) -> tuple[DrawBlock, DrawBlock | None]:
    """Divide a block where the chains have `length` draws, if it goes beyond that."""
    count = length - block.first_draw
    if not block.draws or block.draws.length <= count:
        return block, None
    rest = block.draws.between(count, block.draws.length)
    return next(block.split(count)), block._replace(first_draw=length, draws=rest)


def _unknowns(storage: Storage) -> Unknowns:
    fit = xr.DataTree.from_dict({"posterior": storage.posterior()})
    return Unknowns(fit, storage.layout.target.graphs)


def _knows_spread(storage: Storage, target_ess: float) -> bool:
    """Tell whether no entry's variance rests on a few excursions, as with a tail just glimpsed."""
    unknowns = _unknowns(storage)
    blocks = (block for name in unknowns.variables for block in unknowns.blocks(name))
    largest = STOPPING.spread_error * math.sqrt(2 / target_ess)
    return all(variance_error(block).max() <= largest for block in blocks)


def _mixing(storage: Storage, target_ess: float) -> Mixing | None:
    """Judge the entries that a rough score doubts, and all entries only once those have passed."""
    if storage.length < 2 * BATCHES:
        return None
    unknowns = _unknowns(storage)
    doubted = unknowns.search(unknowns.variables, lambda _, block: suspicion(block))
    mixing = _worst(unknowns, doubted)
    is_all = len(doubted) == sum(map(unknowns.size, unknowns.variables))
    if is_all or (mixing and not mixing.reaches(target_ess)):
        return mixing
    return _worst(unknowns, unknowns.search(unknowns.variables, lambda _, block: _scores(block)))


def _scores(entries: np.ndarray) -> np.ndarray:
    """Give each entry's R-hat and its ESS in the bulk and the tails, so that higher is worse."""
    rhat, bulk = rhat_and_ess(entries)
    low, high = np.quantile(entries.astype(float), STOPPING.arviz_tails, axis=(1, 2), keepdims=True)
    # The lower tail of each truth value is where it is false, and its upper tail is empty.
    inner = np.minimum(tail_ess(entries > low), tail_ess(entries <= high))
    return np.array([rhat, -bulk, -tail_ess(entries), -inner])


def _worst(unknowns: Unknowns, entries: list[Entry]) -> Mixing | None:
    """Take the worse of our estimates and ArviZ's, which differ a little and which users will see.

    An entry that never varies, such as the diagonal of a correlation matrix, has neither.
    """
    # ArviZ takes a moment to import, which a fit without a target is spared.
    import arviz as az

    entries = [entry for entry in entries if np.ptp(entry.draws)]
    if not entries:
        return None
    values = np.array([entry.draws for entry in entries])
    axes = {"chain_axis": 1, "draw_axis": 2}
    with np.errstate(all="ignore"):
        rhat, *negated = _scores(values)
        bulk = az.ess(values, method="bulk", **axes)
        tails = [
            az.ess(values, method="tail", prob=p, **axes)
            for p in ((0.05, 0.95), STOPPING.arviz_tails)
        ]
        if values.shape[1] > 1:
            rhat = np.fmax(rhat, az.rhat(values, **axes))
    ess = np.fmin.reduce([*np.negative(negated), bulk, *tails])
    slowest, furthest_apart = (unknowns.label(entries[i]) for i in (ess.argmin(), rhat.argmax()))
    return Mixing(float(ess.min()), slowest, float(rhat.max()), furthest_apart)
