"""A run of leapjet's own NUTS, whose chains meet after each window of the warm-up."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from leapjet.config import MAX_TREEDEPTH, SampleConfig
from leapjet.errors import StoreError
from leapjet.inference.chain import ChainState, NutsKernel
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.reparameterization.latent import StandIn
from leapjet.inference.warmup import step_size
from leapjet.inference.warmup.adaptation import WarmupState, WindowAdaptation
from leapjet.inference.warmup.coordinates import CoordinateAdaptation
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.parameters import BLOCK_WIDTH, AdaptedParameters, WarmStart
from leapjet.inference.warmup.schedule import Schedule
from leapjet.runners.run import Plan, Run
from leapjet.target.target import Target
from leapjet.target.transport import Transport

LARGEST_RANK = 128
LARGEST_MATRIX_ENTRIES = 2**22
# The sampler's own work in one step, on each coordinate and besides, in units of `Target.cost`.
COORDINATE_COST = 25
STEP_COST = 1000


class NutsRun(Run):
    """A fit from new starts, from those of a warm start, or from a checkpoint."""

    kernel: NutsKernel

    def __init__(
        self, target: Target, config: SampleConfig, start: Checkpoint | WarmStart | None
    ) -> None:
        # Room for the default depth at least, so that a lower limit compiles nothing.
        depth = max(config.max_treedepth, MAX_TREEDEPTH)
        kernel = NutsKernel(depth, has_hierarchy=target.code.latents is not None)
        self._adaptation = _adaptation(target, config)
        super().__init__(target, config, kernel, self._adaptation.largest_rank)
        self._resumed = start if isinstance(start, Checkpoint) else None
        self._warm = start if isinstance(start, WarmStart) else None

    def begin(self) -> Plan[None]:
        """Restore the chains from the checkpoint, or else find a start for each."""
        # XLA compiles on one core, so the other programs compile beside the kernel.
        with ThreadPoolExecutor(1, "leapjet-compile") as pool:
            for compile_program in self.other_programs():
                pool.submit(compile_program)
            yield from self._start()

    def other_programs(self) -> Iterator[Callable[[], object]]:
        """Give the calls that compile what the run needs besides the kernel."""
        if self.target.code.latents:
            yield Transport(self.target).compiled

    def first_state(self) -> Plan[WarmupState]:
        """Begin the warm-up from the gradients at the starts, or from the warm start."""
        gradients = np.array([chain.point.gradient for chain in self.chains], float)
        state = self._adaptation.init(gradients, self._warm.parameters if self._warm else None)
        self._change_coordinates({}, state.parameters)
        yield from ()
        return state

    def _start(self) -> Plan[None]:
        if self._resumed:
            yield from self._resume(self._resumed)
            return
        self.chains = [self.new_chain(number) for number in range(self.config.chains)]
        if self._warm:
            self.chains = [_placed(self.kernel, self._warm, *c) for c in enumerate(self.chains)]
        yield from self.find_starts()

    def warm_up(self) -> Plan[AdaptedParameters]:
        """Run each window, and adapt the mass matrix and the step sizes after it."""
        if self._resumed:
            state = self._resumed.warmup
        else:
            state = yield from self.first_state()
            state = state._replace(
                gradients=self.status.tuning_gradients, superchains=self.config.superchains
            )
        while window := state.window:
            expected = self._adaptation.schedule.expected_length(state.progress, window)
            self.status = self.status._replace(total=expected + self.config.draws)
            self._restart_step_sizes(state.parameters)
            draws = yield from self.window(state.parameters, window.length, window.depth_limit)
            step_sizes = np.array([chain.step_size.value for chain in self.chains], float)
            before = state.parameters.stand_ins
            state, moves = self._adaptation.update(state, draws, step_sizes)
            for number, source in moves.items():
                self.chains[number] = self.chains[source]._replace(key=self.chains[number].key)
            self._change_coordinates(before, state.parameters)
            checkpoint = Checkpoint.of(self.chains, state) if self.config.resumable else None
            yield self.end_window(draws, state.window is None, checkpoint)
        self._restart_step_sizes(state.parameters)
        if self._resumed and self._resumed.draws > state.progress.draws:
            self.checkpoint = self._resumed
        else:
            self.checkpoint = Checkpoint.of(self.chains, state)
        return state.parameters

    def _change_coordinates(
        self, before: Mapping[str, StandIn], parameters: AdaptedParameters
    ) -> None:
        """Carry each chain's position over to new coordinates, through the model's own."""
        stand_ins = parameters.stand_ins
        if stand_ins is before or not any(s.used for s in (*before.values(), *stand_ins.values())):
            return
        points = np.array([chain.point.in_model for chain in self.chains], float)
        draws = WindowDraws(points[:, :1], points[:, 1:], np.zeros((len(points), 1)))
        positions = self._adaptation.coordinates.transported(draws, stand_ins).position[:, 0]
        self.chains = [c.moved_to(x) for c, x in zip(self.chains, positions, strict=True)]

    def _resume(self, checkpoint: Checkpoint) -> Plan[None]:
        self.chains = checkpoint.chains(self.kernel)
        yield self.evaluation(checkpoint.warmup.parameters)
        logps = np.array([chain.point.logp for chain in self.chains], float)
        # Another version of PyMC may round a constant of the density to float32.
        tolerance = 1e-6 if self.target.precision.is_full else 1e-4
        if not np.allclose(logps, checkpoint.lp, tolerance, tolerance):
            raise StoreError(
                f"The store holds a run of another model: the log density of its last draw was "
                f"{checkpoint.lp[0]:.10g}, and is {logps[0]:.10g} now. Give store= a new path."
            )
        self.chains = [chain._replace(phase=checkpoint.phase) for chain in self.chains]
        self.status.draws[:] = checkpoint.draws
        self.status = self.status._replace(
            tuning_steps=checkpoint.warmup.progress.draws,
            tuning_gradients=checkpoint.warmup.gradients,
        )

    def _restart_step_sizes(self, parameters: AdaptedParameters) -> None:
        self.chains = [
            chain._replace(step_size=step_size.restart(chain.step_size, value, np))
            for chain, value in zip(self.chains, parameters.step_sizes, strict=True)
        ]


def _adaptation(target: Target, config: SampleConfig) -> WindowAdaptation:
    size = target.coordinates.size
    largest_rank = 0
    if config.metric != "diag" and size >= 2:
        largest_rank = min(size, LARGEST_RANK, max(LARGEST_MATRIX_ENTRIES // size, BLOCK_WIDTH))
    # Under masks every direction is paid for, used or not.
    takes_all = config.metric == "low_rank" or config.vectorised
    # With discrete variables, no bound on the mass of a region holds.
    unplaced = [i for i, starts in enumerate(target.starts) if not starts.is_placed]
    code = target.code.latents
    learning = (code.latents.learner, Transport(target)) if code else ()
    return WindowAdaptation(
        schedule=Schedule(config.tune, config.max_treedepth, config.chains * size),
        largest_rank=largest_rank,
        step_cost=None if takes_all else target.cost + COORDINATE_COST * size + STEP_COST,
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
