"""A run of a costly model, which needs few gradients if its posterior is close to a normal one.

Such a run starts from an optimiser, has a short warm-up, and mixes NUTS with independence
proposals. If a check fails, it goes on from its first starts as a run of NUTS alone does.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from leapjet.config import SampleConfig
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import Draws
from leapjet.inference.independence import ROUND, Round
from leapjet.inference.normal import Normal
from leapjet.inference.warmup import coverage, laplace
from leapjet.inference.warmup.adaptation import WarmupState
from leapjet.inference.warmup.parameters import AdaptedParameters, WarmStart
from leapjet.inference.warmup.schedule import TRIAL_WINDOW
from leapjet.runners.nuts import NutsRun
from leapjet.runners.run import Plan
from leapjet.target.batches import LogDensities
from leapjet.target.target import Target

# Below this `Target.cost`, a whole run of NUTS takes no longer than the optimiser and its program.
LEAST_COST = 150_000
# With so few coordinates NUTS takes about three steps a draw, so the cost must be higher.
FEW_COORDINATES = 4
COST_FACTOR_WITH_FEW = 5
# With more coordinates, small departures from a normal add up until few proposals are accepted.
LARGEST_SIZE = 256


def may_mix(target: Target, start: Checkpoint | WarmStart | None, config: SampleConfig) -> bool:
    """Tell whether a run should try for independence proposals, or has been using them."""
    if isinstance(start, Checkpoint):
        return start.warmup.parameters.normal is not None
    size = target.coordinates.size
    return (
        config.kernel == "auto"
        and target.cost >= LEAST_COST * (COST_FACTOR_WITH_FEW if size <= FEW_COORDINATES else 1)
        and 0 < size <= LARGEST_SIZE
        and target.precision.is_full
        and not target.graphs.discrete
        and (config.tune is None or config.tune >= TRIAL_WINDOW)
        and not (start and start.parameters.reparameterized)
    )


class MixedRun(NutsRun):
    """A run of NUTS that first tries to fit a normal to the posterior."""

    def __init__(
        self, target: Target, config: SampleConfig, start: Checkpoint | WarmStart | None
    ) -> None:
        super().__init__(target, config, start)
        self._log_densities = LogDensities(target, config.threads)

    def other_programs(self) -> Iterator[Callable[[], object]]:
        """Add the batched density, unless a hierarchy makes it unlikely to be needed."""
        yield from super().other_programs()
        if not self.target.code.latents:
            yield self._log_densities.compiled

    def first_state(self) -> Plan[WarmupState]:
        """Fit a normal. If it covers the posterior, start from its draws and its covariance.

        Chains that the user has placed stay where they are, and warm up in full.
        """
        generator = np.random.default_rng(np.concatenate([chain.key for chain in self.chains]))
        starts = np.array([chain.point.position for chain in self.chains])
        normal = yield from laplace.fit(self._evaluate, starts, generator)
        if normal is None or not coverage.covers(normal, self._log_densities, generator):
            return (yield from super().first_state())
        if any(starts.is_placed for starts in self.target.starts):
            state = yield from super().first_state()
        else:
            draws = generator.standard_normal((self.config.superchains, starts.shape[1]))
            yield from self._move(np.resize(normal.positions(draws), starts.shape))
            state = self._adaptation.from_normal(normal, self.config.chains)
        return state._replace(parameters=state.parameters._replace(normal=normal, stand_ins={}))

    def sample(self, parameters: AdaptedParameters) -> Plan[None]:
        """Begin each round with a draw of NUTS, and make its other draws on the host."""
        normal = parameters.normal
        if normal is None:
            yield from super().sample(parameters)
            return
        while (first := self._passed_on) < self.config.draws:
            assert self.checkpoint is not None
            number, place = divmod(first, ROUND)
            if place:
                places = range(place, min(ROUND, place + self.config.draws - first))
                self._buffer = first, self._walk(normal, self.checkpoint, number, places)
                self.status.draws[:] += len(places)
            else:
                self.chains = self.checkpoint.chains(self.kernel)
                segment, draws = self._segment(parameters, 1)
                self._buffer = first, draws
                yield segment
            yield self.latest_block()

    def _walk(self, normal: Normal, before: Checkpoint, number: int, places: range) -> Draws:
        """Make the draws of all chains at these places of a round."""
        pairs = zip(before.position, before.key, strict=True)
        rounds = [Round.drawn(normal, position, key, number) for position, key in pairs]
        logp = self._log_densities(np.concatenate([each.candidates for each in rounds]))
        chains = zip(rounds, logp.reshape(len(rounds), -1), before.step_size.value, strict=True)
        walks = [each.walk(normal, own, places, step_size) for each, own, step_size in chains]
        positions, stats = map(np.array, zip(*walks, strict=True))
        return Draws(positions, None, (), stats, positions if self.target.code.latents else None)

    def _evaluate(self, positions: np.ndarray) -> Plan[tuple[np.ndarray, np.ndarray]]:
        """Evaluate the density and its gradient with the sampler's program, on spare chains."""
        points, idle = [], self.chains[0]
        for batch in itertools.batched(positions, len(self.chains)):
            spares = [idle.moved_to(position) for position in batch]
            spares += self.chains[len(batch) :]
            yield self.evaluation()._replace(chains=spares)
            points += [chain.point for chain in spares[: len(batch)]]
        gradients = self.status.tuning_gradients + len(points)
        self.status = self.status._replace(tuning_gradients=gradients)
        return np.array([p.logp for p in points]), np.array([p.gradient for p in points])

    def _move(self, positions: np.ndarray) -> Plan[None]:
        """Move each chain to its row, unless there is no density or no gradient there."""
        logp, gradients = yield from self._evaluate(positions)
        for i in np.flatnonzero(np.isfinite(np.column_stack([logp, gradients])).all(axis=1)):
            self.chains[i] = self.chains[i].moved_to(positions[i])
