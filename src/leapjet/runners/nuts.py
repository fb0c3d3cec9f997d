"""leapjet's own NUTS, whose chains meet after each window of the warm-up."""

from collections.abc import Callable, Mapping

import numpy as np

from leapjet.config import MAX_TREEDEPTH, SampleConfig
from leapjet.errors import StoreError
from leapjet.inference.chain import ChainState, NutsKernel
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import Draws
from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.inference.warmup import step_size
from leapjet.inference.warmup.adaptation import WarmupState, WindowAdaptation
from leapjet.inference.warmup.coordinates import CoordinateAdaptation
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.parameters import BLOCK_WIDTH, AdaptedParameters, WarmStart
from leapjet.inference.warmup.schedule import Schedule, Window
from leapjet.options.warmup import MASS_MATRIX
from leapjet.runners.effects import BlockUpdate
from leapjet.runners.run import Plan, Run
from leapjet.target.target import Target
from leapjet.target.transport import Transport

type Conclusion = Callable[[WarmupState, Draws], Plan[WarmupState]]
"""Adds to the final state of a warm-up, given the draws of its last window."""


class Nuts:
    """This transition begins at new starts, at those of a warm start, or at a checkpoint."""

    def __init__(
        self, target: Target, config: SampleConfig, start: Checkpoint | WarmStart | None
    ) -> None:
        # Room for the default depth at least, so that a lower limit compiles nothing.
        depth = max(config.max_treedepth, MAX_TREEDEPTH)
        self.kernel = NutsKernel(
            depth,
            is_reparameterized=target.code.latents is not None,
            packs=not target.precision.on_cpu,
        )
        self._adaptation = _adaptation(target, config)
        self._blocks = BlockUpdate(target, config, _step_cost(target))
        self.largest_rank = self._adaptation.largest_rank
        self.resumed = start if isinstance(start, Checkpoint) else None
        self._warm = start if isinstance(start, WarmStart) else None

    def begin(self, run: Run) -> Plan[None]:
        """Restore the chains from the checkpoint, or else find a start for each."""
        if run.target.code.latents:
            run.other_programs.append(Transport(run.target).compiled)
        if self.resumed:
            yield from self._resume(run, self.resumed)
            return
        run.chains = [run.new_chain(number) for number in range(run.config.chains)]
        if self._warm:
            run.chains = [_placed(self.kernel, self._warm, *c) for c in enumerate(run.chains)]
        yield from run.find_starts()

    def warm_up(self, run: Run, conclude: Conclusion | None = None) -> Plan[AdaptedParameters]:
        """Run each window, and adapt the mass matrix and the step sizes after it."""
        state = self.resumed.warmup if self.resumed else self._first_state(run)
        schedule = self._adaptation.schedule
        while window := state.window:
            expected = schedule.expected_length(state.progress, window)
            run.status = run.status._replace(total=expected + run.config.draws)
            if state.parameters.block:
                state, draws = self._blocks.window(run, schedule, state)
            else:
                state, draws = yield from self._window(run, state, window)
                state = yield from self._blocks.consider(run, schedule, state, draws)
                if conclude and not (state.window or state.parameters.block):
                    state = yield from conclude(state, draws)
            checkpoint = Checkpoint.of(run.chains, state) if run.config.resumable else None
            yield run.end_window(draws, state.window is None, checkpoint)
        _restart(run, state.parameters)
        if self.resumed and self.resumed.draws > state.progress.draws:
            run.checkpoint = self.resumed
        else:
            run.checkpoint = Checkpoint.of(run.chains, state)
        return state.parameters

    def draw(self, run: Run, parameters: AdaptedParameters, first: int, most: int) -> Plan[None]:
        """Make all the draws that there is room for, or a few by the block update."""
        if parameters.block:
            self._blocks.draw(run, parameters.block, most)
        else:
            yield from run.advance(parameters, most)

    def _window(
        self, run: Run, state: WarmupState, window: Window
    ) -> Plan[tuple[WarmupState, Draws]]:
        _restart(run, state.parameters)
        draws = yield from run.window(state.parameters, window.length, window.depth_limit)
        step_sizes = np.array([chain.step_size.value for chain in run.chains], float)
        before = state.parameters.sites
        state, moves = self._adaptation.update(state, draws, step_sizes)
        for number, source in moves.items():
            run.chains[number] = run.chains[source]._replace(key=run.chains[number].key)
        self._change_coordinates(run, before, state.parameters)
        return state, draws

    def _first_state(self, run: Run) -> WarmupState:
        """Begin the warm-up from the gradients at the starts, or from the warm start."""
        gradients = np.array([chain.point.gradient for chain in run.chains], float)
        state = self._adaptation.init(gradients, self._warm.parameters if self._warm else None)
        self._change_coordinates(run, {}, state.parameters)
        return state._replace(superchains=run.config.superchains)

    def _change_coordinates(
        self, run: Run, before: Mapping[str, GaussianSite], parameters: AdaptedParameters
    ) -> None:
        """Carry each chain's position over to new coordinates, through the model's own."""
        sites = parameters.sites
        if sites is before or not any(s.used for s in (*before.values(), *sites.values())):
            return
        points = np.array([chain.point.in_model for chain in run.chains], float)
        draws = WindowDraws(points[:, :1], points[:, 1:], np.zeros((len(points), 1)))
        positions = self._adaptation.coordinates.transported(draws, sites).position[:, 0]
        run.chains = [c.moved_to(x) for c, x in zip(run.chains, positions, strict=True)]

    def _resume(self, run: Run, checkpoint: Checkpoint) -> Plan[None]:
        run.chains = checkpoint.chains(self.kernel)
        yield run.evaluation(checkpoint.warmup.parameters)
        logps = np.array([chain.point.logp for chain in run.chains], float)
        tolerance = run.target.precision.tolerances.versions
        if not np.allclose(logps, checkpoint.lp, tolerance, tolerance):
            raise StoreError(
                f"The store holds a run of another model: the log density of its last draw was "
                f"{checkpoint.lp[0]:.10g}, and is {logps[0]:.10g} now. Give store= a new path."
            )
        run.chains = [chain._replace(phase=checkpoint.phase) for chain in run.chains]
        run.status.draws[:] = checkpoint.draws
        run.status = run.status._replace(
            tuning_steps=checkpoint.warmup.progress.draws,
            tuning_gradients=checkpoint.warmup.gradients,
        )


def _restart(run: Run, parameters: AdaptedParameters) -> None:
    """Prepare the chains for a new mass matrix and new step sizes."""
    run.chains = [
        chain._replace(step_size=step_size.restart(chain.step_size, value, np), stale=np.True_)
        for chain, value in zip(run.chains, parameters.step_sizes, strict=True)
    ]


def _step_cost(target: Target) -> float:
    return (
        target.cost + MASS_MATRIX.coordinate_cost * target.coordinates.size + MASS_MATRIX.step_cost
    )


def _adaptation(target: Target, config: SampleConfig) -> WindowAdaptation:
    size = target.coordinates.size
    largest_rank = 0
    if config.metric != "diag" and size >= 2:
        largest_rank = min(
            size,
            MASS_MATRIX.largest_rank,
            max(MASS_MATRIX.largest_matrix_entries // size, BLOCK_WIDTH),
        )
    # Under masks every direction is paid for, used or not.
    takes_all = config.metric == "low_rank" or config.vectorised
    # With discrete variables, no bound on the mass of a region holds.
    unplaced = [i for i, starts in enumerate(target.starts) if not starts.is_placed]
    code = target.code.latents
    learning = (code.latents.learner, Transport(target)) if code else ()
    return WindowAdaptation(
        schedule=Schedule(config.tune, config.max_treedepth, config.chains * size),
        largest_rank=largest_rank,
        step_cost=None if takes_all else _step_cost(target),
        cautious=config.metric == "auto",
        movable=frozenset(() if target.graphs.discrete else unplaced),
        coordinates=CoordinateAdaptation(*learning),
    )


def _placed(kernel: NutsKernel, warm: WarmStart, number: int, chain: ChainState) -> ChainState:
    """Move a new chain to where one of an earlier fit ended."""
    row = number % len(warm.positions)
    pairs = zip(warm.discrete, chain.discrete.values, strict=True)
    values = tuple(np.asarray(earlier[row], own.dtype) for earlier, own in pairs)
    position = warm.positions[row].astype(chain.point.position.dtype)
    return kernel.new_chain(chain.key, position, chain.discrete._replace(values=values))
