"""The block update takes over from NUTS where that is slow, and the model has Gaussian effects.

Every run begins with NUTS from its chains' own starts. So a model that NUTS suits pays nothing, and
one that fails a check of the block update goes on with NUTS as if there had been none.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np

from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError, UnsupportedError
from leapjet.inference.draws import Draws
from leapjet.inference.effects import learning
from leapjet.inference.effects.conditional import Effects
from leapjet.inference.effects.parameters import BlockParameters
from leapjet.inference.effects.update import Walker
from leapjet.inference.warmup.adaptation import WarmupState
from leapjet.inference.warmup.schedule import Schedule, Window
from leapjet.options.block_update import BLOCK_UPDATE
from leapjet.options.warmup import SCHEDULE
from leapjet.runners.run import Plan, Run
from leapjet.target.effects import bind_effects
from leapjet.target.guard import LARGEST_COST_ON_HOST
from leapjet.target.target import Target

_log = logging.getLogger("leapjet")

DRAWS_BETWEEN_REPORTS = 25
# The pilot's draws have numbers that no other draw of a chain has.
FIRST_PILOT_DRAW = 2**32


class BlockUpdate:
    """This is the part of a transition that knows of the effects. It reads them only if need be."""

    def __init__(self, target: Target, config: SampleConfig, step_cost: float) -> None:
        self._target, self._config = target, config
        self._step_cost = step_cost - (
            BLOCK_UPDATE.fused_saving * target.cost if target.code.loops else 0
        )
        self._is_possible = (
            config.kernel == "auto"
            and config.reparameterize
            and target.precision.allows_shortcuts
            and target.precision.on_cpu
            and target.coordinates.size >= BLOCK_UPDATE.least_size
            and target.cost <= LARGEST_COST_ON_HOST
            and not (target.graphs.discrete or target.bound.trace.callbacks)
        )
        self._walkers: list[Walker] = []
        self._pilot_draws = 0

    @cached_property
    def _bound(self) -> tuple[Effects, int]:
        start = next(self._target.starts[0].candidates(np.random.default_rng(0)))
        return bind_effects(self._target, self._target.coordinates.from_model(start)[0])

    def has_effects(self) -> bool:
        """Tell whether the block update could take over, should NUTS be slow."""
        try:
            return self._is_possible and bool(self._bound)
        except LeapjetError:
            return False

    def consider(
        self, run: Run, schedule: Schedule, state: WarmupState, window: Draws
    ) -> Plan[WarmupState]:
        """Go over to the block update after a window of NUTS, if that is cheaper and sound."""
        steps = float(window.stats.n_steps.mean())
        least = (
            BLOCK_UPDATE.late_steps
            if state.progress.draws >= SCHEDULE.shortest
            else BLOCK_UPDATE.early_steps
        )
        spent = steps * (self._step_cost + state.parameters.low_rank.directions.size)
        is_slow = (
            steps >= least
            and spent > BLOCK_UPDATE.draw_cost + BLOCK_UPDATE.least_gradients * self._target.cost
        )
        if not (self._is_possible and is_slow) or state.has_tried_blocks:
            return state
        try:
            effects, cost = self._bound
            work = (
                (1 + 1 / BLOCK_UPDATE.local_every)
                * BLOCK_UPDATE.product_cost
                * effects.precisions.work
            )
            if spent < BLOCK_UPDATE.draw_cost + work + BLOCK_UPDATE.evaluations * cost:
                return state
            keys = np.concatenate([chain.key for chain in run.chains])
            generator, pilot = np.random.default_rng(keys), partial(self._pilot, run)
            block, positions = learning.learn(effects, window.position[:, -1], pilot, generator)
            last = self._walk(run, block, positions, self._pilot_numbers(1))
            expected, _ = yield from run.evaluate(last.position[:, 0])
            if not np.allclose(last.stats.lp[:, 0], expected, 1e-10, BLOCK_UPDATE.largest_error):
                raise UnsupportedError("the density of its rows differs from the sampler's")
        # NUTS has no need of any of this, so no failure of it may cost the fit.
        except Exception as error:
            _log.info("NUTS runs without the block update, since %s.", _reason(error))
            return state._replace(has_tried_blocks=True)
        _place(run, last, state.progress.draws)
        sites = {n: s._replace(used=np.False_) for n, s in state.parameters.sites.items()}
        unit = state.parameters.unit(*positions.shape)
        last_window = Window(SCHEDULE.trial_window, 0, True) if schedule.tune is None else None
        return state._replace(
            parameters=unit._replace(sites=sites, block=block),
            window=schedule.remainder(state.progress) or last_window,
            previous=None,
        )

    def window(self, run: Run, schedule: Schedule, state: WarmupState) -> tuple[WarmupState, Draws]:
        """Make the draws of a window, in which nothing is left to adapt."""
        assert state.window is not None and state.parameters.block is not None
        first, length = state.progress.draws, state.window.length
        positions = np.array([chain.point.position for chain in run.chains])
        draws = self._walk(run, state.parameters.block, positions, range(first, first + length))
        _place(run, draws, first + length)
        run.count_window(draws)
        run.status.draws[:] += length
        progress = state.progress._replace(draws=first + length, windows=state.progress.windows + 1)
        gradients = state.gradients + int(draws.stats.n_steps.sum())
        return state._replace(
            progress=progress, window=schedule.remainder(progress), gradients=gradients
        ), draws

    def draw(self, run: Run, block: BlockParameters, most: int) -> None:
        """Make the next few draws that are kept."""
        assert run.checkpoint is not None
        first = run.checkpoint.draws
        numbers = range(first, first + min(most, DRAWS_BETWEEN_REPORTS))
        draws = self._walk(run, block, run.checkpoint.position, numbers)
        run.status.divergences[:] += draws.stats.diverging.sum(axis=1).astype(int)
        run.keep(draws)

    def _pilot_numbers(self, length: int) -> range:
        self._pilot_draws += length
        return range(
            FIRST_PILOT_DRAW + self._pilot_draws - length, FIRST_PILOT_DRAW + self._pilot_draws
        )

    def _pilot(
        self, run: Run, block: BlockParameters, positions: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        draws = self._walk(run, block, positions, self._pilot_numbers(length))
        if draws.stats.diverging.any():
            raise np.linalg.LinAlgError
        refreshed = np.mean([walker.chances for walker in self._walkers])
        return draws.position[:, -1], draws.stats.acceptance_rate.mean(axis=1), float(refreshed)

    def _walk(
        self, run: Run, block: BlockParameters, positions: np.ndarray, numbers: range
    ) -> Draws:
        self._walkers = self._walkers or [Walker(self._bound[0], c.key) for c in run.chains]
        with ThreadPoolExecutor(self._config.threads, "leapjet-chain") as pool:
            walks = pool.map(
                lambda walker, x: walker.walk(block, x, numbers), self._walkers, positions
            )
            found, stats = map(np.array, zip(*walks, strict=True))
        return Draws(found, None, (), stats, found if self._target.code.latents else None)


def _reason(error: Exception) -> object:
    if isinstance(error, np.linalg.LinAlgError):
        return "the effects have no normal approximation at some hyperparameters"
    return error if isinstance(error, LeapjetError) else f"it cannot be set up ({error!r})"


def _place(run: Run, draws: Draws, count: int) -> None:
    """Put the chains at the last of these draws, from where a checkpoint takes them."""
    placed = []
    for chain, position, logp in zip(
        run.chains, draws.position[:, -1], draws.stats.lp[:, -1], strict=True
    ):
        new = run.kernel.new_chain(chain.key, position, chain.discrete)
        tree = new.tree._replace(sample=new.point._replace(logp=logp))
        placed.append(new._replace(draws=np.int32(count), tree=tree))
    run.chains = placed
