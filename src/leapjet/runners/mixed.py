"""NUTS mixed with independence proposals, which spare a costly model most of its gradients.

The warm-up is that of NUTS alone, from the chains' own starts. Only at its end is a normal fitted
where the chains have arrived. If there is no reason to trust that normal, or nothing to gain from
it, the draws are those of NUTS alone too.
"""

import logging
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from leapjet.config import KEPT_DRAWS, SampleConfig
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import Draws
from leapjet.inference.independence import ROUND, Round
from leapjet.inference.normal import Normal
from leapjet.inference.warmup import coverage, laplace
from leapjet.inference.warmup.adaptation import WarmupState
from leapjet.inference.warmup.coverage import Trial
from leapjet.inference.warmup.parameters import AdaptedParameters
from leapjet.options.proposals import COVERAGE, PROPOSALS
from leapjet.options.warmup import SCHEDULE
from leapjet.runners.nuts import Nuts
from leapjet.runners.run import Plan, Run
from leapjet.target import guard
from leapjet.target.batches import LogDensities
from leapjet.target.parts import PartGradients
from leapjet.target.target import Target

_log = logging.getLogger("leapjet")


class Distrust(Exception):
    """Proposals are not to be used. The message gives the reason."""


def may_mix(target: Target, config: SampleConfig) -> bool:
    """Tell whether a run should try for independence proposals."""
    return (
        config.kernel == "auto"
        and target.cost >= PROPOSALS.least_cost
        and 0 < target.coordinates.size <= PROPOSALS.largest_size
        and target.precision.allows_shortcuts
        and not target.graphs.discrete
        and (config.tune is None or config.tune >= SCHEDULE.trial_window)
    )


class Mixed:
    """This transition is `nuts`, with proposals in between if they pass their checks."""

    def __init__(self, nuts: Nuts, target: Target, config: SampleConfig) -> None:
        self.kernel, self.largest_rank = nuts.kernel, nuts.largest_rank
        self._nuts, self._target = nuts, target
        self._log_densities = LogDensities(target, config.threads)
        self._needs_rows = target.coordinates.size > COVERAGE.most_without_rows
        self._part_gradients = PartGradients(target)

    def begin(self, run: Run) -> Plan[None]:
        """Begin as NUTS does, and meanwhile compile the checks, unless a hierarchy may not pass."""
        if not self._target.code.latents:
            run.other_programs.append(self._log_densities.compiled)
            if self._needs_rows:
                run.other_programs.append(self._part_gradients.compiled)
        yield from self._nuts.begin(run)

    def warm_up(self, run: Run) -> Plan[AdaptedParameters]:
        """Warm up by NUTS, and then choose. A store's normal must pass the checks again."""
        stored = self._nuts.resumed and self._nuts.resumed.warmup.parameters.normal
        parameters = yield from self._nuts.warm_up(run, partial(self._choose, run))
        if not stored or parameters.normal is not stored:
            return parameters
        try:
            yield from self._check(run, self._trial(run, stored))
        except Distrust as reason:
            warnings.warn(
                f"The store's draws were made with independence proposals, but {reason}. They may "
                "lack a part of the posterior, so fit again under a new path. Further draws are "
                "made by NUTS alone.",
                stacklevel=2,
            )
            return parameters._replace(normal=None)
        return parameters

    def draw(self, run: Run, parameters: AdaptedParameters, first: int, most: int) -> Plan[None]:
        """Begin each round with a draw of NUTS, and make its other draws on the host."""
        if parameters.normal is None:
            yield from self._nuts.draw(run, parameters, first, most)
            return
        assert run.checkpoint is not None
        number, place = divmod(first, ROUND)
        if place:
            places = range(place, min(ROUND, place + most))
            run.keep(self._walk(parameters.normal, run.checkpoint, number, places))
        else:
            run.chains = run.checkpoint.chains(self.kernel)
            yield from self._nuts.draw(run, parameters, first, 1)

    def _choose(self, run: Run, state: WarmupState, window: Draws) -> Plan[WarmupState]:
        """Add a normal to what the warm-up has learnt, if its last window bears one out."""
        normal, before = None, run.status.tuning_gradients
        try:
            settled = window.between(window.length // 4, window.length)
            normal = yield from self._normal(run, state, settled)
        except Distrust as reason:
            _log.info("NUTS runs without independence proposals, since %s.", reason)
        return state._replace(
            parameters=state.parameters._replace(normal=normal),
            gradients=state.gradients + run.status.tuning_gradients - before,
        )

    def _normal(self, run: Run, state: WarmupState, draws: Draws) -> Plan[Normal]:
        """Fit a normal where the draws are, or raise `Distrust`. The cheapest checks come first."""
        parameters, steps = state.parameters, float(draws.stats.n_steps.mean())
        if parameters.reparameterized or draws.stats.diverging.any():
            raise Distrust("the warm-up has diverged, or has needed other coordinates")
        self._weigh(state.gradients, steps, tail_time=1)
        positions, logp = np.concatenate(draws.position), np.ravel(draws.stats.lp)
        normal = yield from laplace.fit(
            run.evaluate, positions[logp.argmax()], parameters.covariance()
        )
        if normal is None:
            raise Distrust("the posterior has no smooth mode")
        if not coverage.has_arrived(normal, draws.position):
            raise Distrust("not every chain has arrived at the normal around the mode")
        trial = self._trial(run, normal)
        batched = self._log_densities(positions[-ROUND:])
        if not guard.is_close(logp[-ROUND:], batched, len(normal.mean)):
            raise Distrust("their program gives another log density than the sampler's")
        if not trial.weights_at(positions, logp).max() < COVERAGE.highest_weight:
            raise Distrust("NUTS has been where they seldom go")
        self._weigh(state.gradients, steps, trial.tail_time(positions, logp))
        yield from self._check(run, trial)
        return normal

    def _weigh(self, tuning_gradients: int, steps: float, tail_time: float) -> None:
        """Raise `Distrust` unless a first fit of the usual length gains in effective draws.

        The length that was asked for does not count, since it must not change the first draws.
        """
        fixed = (PROPOSALS.setup_cost / max(self._target.cost, 1) + tuning_gradients) / KEPT_DRAWS
        work = (steps + PROPOSALS.density_share * ROUND) / ROUND
        if PROPOSALS.mixed_efficiency / tail_time / (fixed + work) < PROPOSALS.nuts_efficiency / (
            fixed + steps
        ):
            raise Distrust("they would give fewer effective draws in the tails for their work")

    def _trial(self, run: Run, normal: Normal) -> Trial:
        _compile(self._log_densities.compiled)
        trial = Trial.made(normal, self._log_densities, _generator(run, 0))
        if not trial.acceptance >= COVERAGE.least_acceptance:
            raise Distrust(f"only {trial.acceptance:.0%} of them would be accepted")
        return trial

    def _check(self, run: Run, trial: Trial) -> Plan[None]:
        """Make the checks that follow from the normal and the seed alone."""
        normal, generator = trial.normal, _generator(run, 1)
        if self._needs_rows:
            _compile(self._part_gradients.compiled)
            if not coverage.is_informed_by_rows(normal, self._part_gradients):
                raise Distrust("some direction is informed by the prior, or by few rows")
        suspects = yield from laplace.departures(run.evaluate, normal, generator)
        if not coverage.covers_tails(trial, suspects, self._log_densities, generator):
            raise Distrust("the posterior has a heavier tail than they have")
        if not (yield from laplace.has_one_mode(run.evaluate, normal, generator)):
            raise Distrust("not every search leads to the same mode")

    def _walk(self, normal: Normal, before: Checkpoint, number: int, places: range) -> Draws:
        """Make the draws of all chains at these places of a round."""
        pairs = zip(before.position, before.key, strict=True)
        rounds = [Round.drawn(normal, position, key, number) for position, key in pairs]
        logp = self._log_densities(np.concatenate([each.candidates for each in rounds]))
        chains = zip(rounds, logp.reshape(len(rounds), -1), before.step_size.value, strict=True)
        walks = [each.walk(normal, own, places, step_size) for each, own, step_size in chains]
        positions, stats = map(np.array, zip(*walks, strict=True))
        return Draws(positions, None, (), stats, positions if self._target.code.latents else None)


def _compile(program: Callable[[], object]) -> None:
    """Compile a program that NUTS has no need of, so that its failure must not cost the fit."""
    try:
        program()
    except Exception as error:
        raise Distrust(f"a program of theirs cannot be made ({error!r})") from None


def _generator(run: Run, stream: int) -> np.random.Generator:
    """Make random numbers from the chains' keys, which a store holds too."""
    return np.random.default_rng([stream, *np.concatenate([chain.key for chain in run.chains])])
