"""Window adaptation on the host: a function from one state of the warm-up to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from leapjet.inference import refinement
from leapjet.inference.draws import Draws
from leapjet.inference.warmup import agreement, mass_matrix, step_size
from leapjet.inference.warmup.coordinates import CoordinateAdaptation
from leapjet.inference.warmup.length import short_depth
from leapjet.inference.warmup.mass_matrix import LowRankUpdate, WindowDraws
from leapjet.inference.warmup.parameters import AdaptedParameters
from leapjet.inference.warmup.schedule import Progress, Schedule, Window
from leapjet.options.warmup import SCHEDULE


class WarmupState(NamedTuple):
    """The state of the warm-up between two windows."""

    parameters: AdaptedParameters
    progress: Progress
    window: Window | None
    """The next window, or None once the warm-up is over."""
    gradients: int = 0
    divergences: int = 0
    previous: WindowDraws | None = None
    """The draws of the latest window, in the model's own coordinates."""
    moved: tuple[int, ...] = ()
    """The chains that have been moved out of a region of negligible mass."""
    superchains: int = 0
    """The number of starts that the chains shared, or 0 in a store that does not say."""
    has_tried_blocks: bool = False
    """Whether the block update has been found not to suit the model."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the state under the names that it has on disk."""
        progress = self.progress
        counts = [progress.draws, self.gradients, progress.windows, self.divergences]
        arrays = self.parameters.arrays() | {
            "counts": np.array(counts, np.int64),
            "flags": np.array([progress.inherited, progress.rough]),
            "window": np.array(self.window or (), np.int64),
            "moved": np.array(self.moved, np.int64),
            "tried_blocks": np.array(self.has_tried_blocks),
            "superchains": np.array(self.superchains, np.int64),
        }
        if self.previous:
            arrays |= dict(zip(_PREVIOUS, self.previous, strict=True))
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read what `arrays` gave."""
        draws, gradients, windows, divergences = arrays["counts"].tolist()
        window = arrays["window"].tolist()
        previous = [arrays[name] for name in _PREVIOUS if name in arrays]
        return cls(
            parameters=AdaptedParameters.from_arrays(arrays),
            progress=Progress(draws, windows, *arrays["flags"].tolist()),
            window=Window(*window) if window else None,
            gradients=gradients,
            divergences=divergences,
            previous=WindowDraws(*previous) if previous else None,
            moved=tuple(map(int, arrays.get("moved", ()))),
            superchains=int(arrays.get("superchains", 0)),
            has_tried_blocks=bool(arrays.get("tried_blocks", False)),
        )


_PREVIOUS = ("previous_position", "previous_gradient", "previous_lp")

type Moves = dict[int, int]
"""For each chain that is to move, the chain from whose position it goes on."""


@dataclass(frozen=True)
class WindowAdaptation:
    """Learns the mass matrix and the step sizes from all chains together, a window at a time."""

    schedule: Schedule
    largest_rank: int
    step_cost: float | None = None
    """The cost of a step, against which that of a direction is weighed. None takes them all."""
    cautious: bool = False
    """Whether a rough posterior gets only a part of the low-rank update."""
    movable: frozenset[int] = frozenset()
    """The chains that may be moved out of a region of negligible mass."""
    coordinates: CoordinateAdaptation = field(default_factory=CoordinateAdaptation)

    def init(self, gradients: np.ndarray, earlier: AdaptedParameters | None = None) -> WarmupState:
        """Begin from an earlier fit's parameters, or else from the gradients at the starts."""
        chains, size = gradients.shape
        if earlier is None:
            scales = np.tile(mass_matrix.initial_scale(gradients, np), (chains, 1))
            parameters = AdaptedParameters.unit(chains, size)._replace(scales=scales)
        else:
            low_rank = LowRankUpdate(*(part[: self.largest_rank] for part in earlier.low_rank))
            parameters = earlier.of_chains(np.arange(chains) % len(earlier.scales))
            parameters = parameters._replace(low_rank=low_rank, short_depth=0, alternates=False)
        parameters = parameters._replace(sites=self.coordinates.init(parameters.sites))
        progress = Progress(inherited=earlier is not None)
        return self._before(
            self.schedule.next_window(progress), WarmupState(parameters, progress, None)
        )

    # Chains that are still far away can overflow the estimates, which then count for nothing.
    @np.errstate(all="ignore")
    def update(
        self, state: WarmupState, made: Draws, step_sizes: np.ndarray
    ) -> tuple[WarmupState, Moves]:
        """Learn from the draws of `state.window`, and from the step sizes that it ended on."""
        assert state.window is not None
        final = state.window.final
        has_length = self.schedule.tune is not None
        parts = (made.position, made.gradient, made.stats.lp)
        draws = WindowDraws(*(np.asarray(part, float) for part in parts))
        state, turns_rough = _count_divergences(state, made.stats.diverging, draws.lp)
        progress = state.progress._replace(
            draws=state.progress.draws + made.length, windows=state.progress.windows + 1
        )
        if turns_rough:
            progress = progress._replace(rough=True, inherited=False)
            # The mass matrix is to change, so the step size must settle again.
            final = final and has_length
        if progress.inherited and not final:
            seen = self.coordinates.transported(draws, state.parameters.sites)
            progress = progress._replace(inherited=agreement.still_serves(seen, state.parameters))
            final = progress.inherited and not has_length
        gradients = state.gradients + int(made.stats.n_steps.sum())
        state = state._replace(progress=progress, gradients=gradients)
        if final:
            return self._settle(state, made, step_sizes), {}
        state = state._replace(parameters=state.parameters._replace(step_sizes=step_sizes))
        if progress.inherited:
            return self._before(self.schedule.next_window(progress), state), {}
        return self._adapt(state, draws)

    def _before(self, window: Window | None, state: WarmupState) -> WarmupState:
        """Refine steps once the mass matrix is final. Until then that would hide its faults."""
        is_final = window is None or window.final or state.progress.inherited
        halvings = refinement.most_halvings(self.schedule.depth_limit) if is_final else 0
        return state._replace(
            window=window, parameters=state.parameters._replace(halvings=halvings)
        )

    def _settle(self, state: WarmupState, made: Draws, last: np.ndarray) -> WarmupState:
        """End a window in which only the step size adapted."""
        parameters, stats = state.parameters, made.stats
        parameters = parameters._replace(short_depth=short_depth(made))
        used = np.column_stack([stats.step_size, last])
        step_sizes = step_size.final(used, used.shape[1], parameters.pooled, np)
        halvings = parameters.halvings * bool(refinement.is_affordable(stats, made.length, np))
        alternates = halvings > 0 and bool(refinement.is_frequent(stats, made.length, np))
        return state._replace(
            parameters=parameters._replace(
                step_sizes=step_sizes, halvings=halvings, alternates=alternates
            ),
            window=self.schedule.remainder(state.progress),
            previous=None,
        )

    def _adapt(self, state: WarmupState, draws: WindowDraws) -> tuple[WarmupState, Moves]:
        """End a window by estimating the mass matrix anew."""
        before = state.parameters
        recent = agreement.with_previous(draws, state.previous)
        learnt = before._replace(sites=self.coordinates.learnt(recent, before.sites))
        is_changed = learnt.reparameterized != before.reparameterized
        if is_changed:
            # What diverged in other coordinates says nothing of these.
            state = state._replace(divergences=0, progress=state.progress._replace(rough=False))
        recent = self.coordinates.transported(recent, learnt.sites)
        parameters = self._estimate(recent, state._replace(parameters=learnt))
        moves = self._moves(recent, parameters) if state.progress.draws >= SCHEDULE.shortest else {}
        settled = not (moves or is_changed) and agreement.has_settled(recent, before, parameters)
        sources = [moves.get(chain, chain) for chain in range(len(parameters.scales))]
        state = state._replace(
            parameters=parameters.of_chains(np.array(sources)),
            previous=None if moves else draws,
            moved=tuple(sorted({*state.moved, *moves})),
        )
        return self._before(self.schedule.next_window(state.progress, settled), state), moves

    def _estimate(self, draws: WindowDraws, state: WarmupState) -> AdaptedParameters:
        _, length, size = draws.position.shape
        if size == 0:
            return state.parameters
        found = mass_matrix.pooled_diagonal(draws, length, state.parameters.scales, np)
        x = found.position[found.pooled].reshape(-1, size)
        g = found.gradient[found.pooled].reshape(-1, size)
        low_rank = mass_matrix.low_rank(x, g, self.largest_rank)
        scales = found.scales
        if (narrowing := mass_matrix.beside_ridges(x, g, low_rank)) is not None:
            scales = np.where(found.pooled[:, None], scales * narrowing, scales)
            x, g = x / narrowing, g * narrowing
            low_rank = mass_matrix.low_rank(x, g, self.largest_rank)
        if state.progress.rough and self.cautious:
            low_rank = mass_matrix.tempered(x, g, low_rank)
        if self.step_cost is not None:
            low_rank = mass_matrix.worthwhile(low_rank, self.step_cost)
        return state.parameters._replace(scales=scales, low_rank=low_rank, pooled=found.pooled)

    def _moves(self, draws: WindowDraws, parameters: AdaptedParameters) -> Moves:
        caught = np.flatnonzero(agreement.negligible(draws, parameters)).tolist()
        sources = np.flatnonzero(parameters.pooled).tolist()
        return dict(zip(sorted(self.movable.intersection(caught)), sources, strict=False))


def _count_divergences(
    state: WarmupState, diverging: np.ndarray, lp: np.ndarray
) -> tuple[WarmupState, bool]:
    """Count a window's divergences, and tell whether they show the posterior to be rough.

    Any posterior has some in the first windows, and under a mass matrix from chains that were
    still on their way to it. So the verdict waits for a later window that has them too.
    """
    chains, length = diverging.shape
    if state.progress.rough or state.progress.draws < SCHEDULE.rough_after:
        return state, False
    latest = int(diverging[state.parameters.pooled].sum())
    state = state._replace(divergences=state.divergences + latest)
    if latest < 2:
        return state, False
    if state.previous and not agreement.had_arrived(state.previous.lp, lp[:, length // 2 :]):
        return state, False
    updated = len(state.parameters.low_rank.variances) > 0
    share = SCHEDULE.rough_share / (3 if updated else 1)
    watched = chains * (state.progress.draws + length - SCHEDULE.rough_after)
    return state, state.divergences >= max(share * watched, 4 if updated else 6)
