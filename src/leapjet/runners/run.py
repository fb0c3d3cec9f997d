"""The course of one fit, whichever engine makes its draws: starts, warm-up, sampling."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from leapjet.config import SampleConfig
from leapjet.inference import optimizer
from leapjet.inference.blocks import DrawBlock, Status
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.curvature import Point
from leapjet.inference.draws import Draws, SampleStats
from leapjet.inference.kernel import Kernel, KernelSettings
from leapjet.inference.warmup.parameters import AdaptedParameters
from leapjet.model.diagnosis import diagnose
from leapjet.runners.drivers import Segment
from leapjet.target import guard, rounding
from leapjet.target.target import Target

# The most that the draws of one segment may take.
BUFFER_BYTES = 128 * 2**20
# If no warm-up has shown that the precision and the optimisations serve, this many draws are held
# back to show it.
CHECKED_DRAWS = 100
# A start can be finite and still useless. For lifetimes in days under a scale of one day, the log
# density is -1e30, whose rounding alone makes every step diverge. A chain climbs if its log density
# is below this, in float64 and in float32.
REMOTE = {True: -1e13, False: -1e9}
CLIMBING_STEPS = 200

type Plan[T] = Generator[DrawBlock | Segment, None, T]
"""Steps for the run loop: blocks to pass on, and segments to run before it asks for the next."""


class Transition(Protocol):
    """How a run's chains begin, warm up and draw. Each method plans work through the `Run`."""

    @property
    def kernel(self) -> Kernel[Any]:
        """What the driver compiles."""

    @property
    def largest_rank(self) -> int:
        """The most directions that the mass matrix may have beside its diagonal."""

    def begin(self, run: "Run") -> Plan[None]:
        """Make the chains, and evaluate the density where they start."""

    def warm_up(self, run: "Run") -> Plan[AdaptedParameters]:
        """Run the warm-up, and return what it has learnt."""

    def draw(self, run: "Run", parameters: AdaptedParameters, first: int, most: int) -> Plan[None]:
        """Make from one to `most` draws of each chain, whose numbers begin at `first`."""


class Run:
    """One fit's chains, and the plan of what they do. It runs nothing itself."""

    def __init__(self, target: Target, config: SampleConfig, transition: Transition) -> None:
        self.target, self.config = target, config
        self.transition, self.kernel = transition, transition.kernel
        self.chains: list[Any] = []
        self.other_programs: list[Callable[[], object]] = []
        """The transition lists here what should compile beside the kernel."""
        self.checkpoint: Checkpoint | None = None
        """While sampling, the state after the draws that have been passed on."""
        self.status = Status(
            phase="compiling",
            total=config.draws,
            draws=np.zeros(config.chains, int),
            divergences=np.zeros(config.chains, int),
            step_sizes=np.full(config.chains, np.nan),
        )
        self._generators = [*map(np.random.default_rng, config.run_seed.spawn(config.chains))]
        sources = self._generators
        if (count := config.superchains) < config.chains:
            seeds = config.run_seed.spawn(config.chains + count)[config.chains :]
            sources = [np.random.default_rng(seeds[i % count]) for i in range(config.chains)]
        pairs = zip(target.starts, sources, strict=True)
        self._candidates = [starts.candidates(generator) for starts, generator in pairs]
        self._phase_began = 0.0
        self._needs_check = bool(target.optimizations) or not target.precision.is_full
        self._passed_on = 0
        self._buffer: tuple[int, Draws] | None = None

    def plan(self) -> Iterator[DrawBlock | Segment]:
        """Yield every step of the fit."""
        yield self._enter("compiling")
        rounding.check_before_run(self.target)
        yield from self.transition.begin(self)
        yield self._enter("tuning")
        parameters = yield from self.transition.warm_up(self)
        self.status.divergences[:] = 0
        self.status = self.status._replace(total=self.status.tuning_steps + self.config.draws)
        self._passed_on = int(self.status.draws.min()) - self.status.tuning_steps
        yield self._enter("sampling")._replace(
            first_draw=self._passed_on, checkpoint=self.checkpoint
        )
        yield from self._sample(parameters)

    def latest_block(self) -> DrawBlock:
        """Report the progress, with the draws that all chains have made since the last report."""
        block = self.report()
        made = int(block.status.draws.min()) - self.status.tuning_steps
        if self._buffer is None or self._needs_check or made == self._passed_on:
            return block
        first, buffer = self._buffer
        draws = buffer.between(self._passed_on - first, made - first)
        self.checkpoint = self.checkpoint and self.checkpoint.after(draws, made)
        block = DrawBlock(block.status, self._passed_on, draws, self.checkpoint)
        self._passed_on = made
        return block

    def report(self) -> DrawBlock:
        """Make a block that carries a copy of the progress alone."""
        status = self.status
        seconds = {**status.seconds, status.phase: time.perf_counter() - self._phase_began}
        return DrawBlock(
            status._replace(
                draws=status.draws.copy(), divergences=status.divergences.copy(), seconds=seconds
            )
        )

    def new_chain(self, number: int) -> Any:
        """Make a chain at its next candidate start, or raise the reason why it has none."""
        point = next(self._candidates[number], None)
        if point is None:
            raise diagnose(self.target.starts[number])
        key = self._generators[number].integers(2**32, size=2, dtype=np.uint32)
        return self.kernel.new_chain(key, *self.target.chain_start(point))

    def evaluation(self, parameters: AdaptedParameters | None = None) -> Segment:
        """Make the segment in which chains evaluate the density, and make no draw.

        Their positions are in the coordinates of `parameters`, or else in the model's own.
        """
        unit = AdaptedParameters.unit(self.config.chains, self.target.coordinates.size)
        settings = self._settings(parameters or unit, 0)
        return Segment(self.chains, settings, lambda *_: None, self.other_programs)

    def evaluate(
        self, positions: np.ndarray, number: int = 0
    ) -> Plan[tuple[np.ndarray, np.ndarray]]:
        """Evaluate the density and its gradient at rows of positions, on copies of a chain."""
        points, idle, real = [], self.chains[number], self.target.precision.real
        for batch in itertools.batched(positions, len(self.chains)):
            spares = [self.kernel.new_chain(idle.key, x.astype(real), idle.discrete) for x in batch]
            spares += self.chains[len(batch) :]
            yield self.evaluation()._replace(chains=spares)
            points += [chain.point for chain in spares[: len(batch)]]
        gradients = self.status.tuning_gradients + len(points)
        self.status = self.status._replace(tuning_gradients=gradients)
        return np.array([p.logp for p in points]), np.array([p.gradient for p in points])

    def find_starts(self) -> Plan[None]:
        """Replace each chain until its position, density and gradient are all finite, and climb."""
        while True:
            yield self.evaluation()
            points = [chain.point for chain in self.chains]
            rows = [np.concatenate([p.position, p.gradient, [p.logp]]) for p in points]
            failed = np.flatnonzero(~np.isfinite(rows).all(axis=1))
            if not failed.size:
                break
            for number in failed.tolist():
                self.chains[number] = self.new_chain(number)
        yield from self._climb()

    def window(self, parameters: AdaptedParameters, length: int, depth_limit: int) -> Plan[Draws]:
        """Run a window of the warm-up, and return its draws with their gradients."""
        segment, draws = self._segment(parameters, length, depth_limit)
        yield segment
        self.count_window(draws)
        return draws

    def count_window(self, draws: Draws) -> None:
        """Add a window's draws and gradients to those of the warm-up."""
        self.status = self.status._replace(
            tuning_steps=self.status.tuning_steps + draws.length,
            tuning_gradients=self.status.tuning_gradients + int(draws.stats.n_steps.sum()),
        )

    def end_window(
        self, draws: Draws, is_last: bool, checkpoint: Checkpoint | None = None
    ) -> DrawBlock:
        """Make the block of a window. The end of the last also shows if the density is right."""
        if is_last:
            self._check(draws.between(draws.length // 2, draws.length))
        kept = draws._replace(gradient=None) if self.config.keep_warmup else None
        first = self.status.tuning_steps - draws.length
        return DrawBlock(self.report().status, first, kept, checkpoint)

    def advance(self, parameters: AdaptedParameters, length: int) -> Plan[None]:
        """Let the kernel make the next draws that are kept."""
        segment, draws = self._segment(parameters, length)
        self._buffer = self._passed_on, draws
        yield segment

    def keep(self, draws: Draws) -> None:
        """Take as the next draws some that were made on the host."""
        self._buffer = self._passed_on, draws
        self.status.draws[:] += draws.length

    def _climb(self) -> Plan[None]:
        """Bring the chains whose starts are remote to where the density has digits to spare."""
        target, has_moved = self.target, False
        is_double, size = target.precision.is_full, target.coordinates.size
        # The mode is not the aim: in a hierarchy it lies where no draw goes.
        limits = optimizer.Limits(CLIMBING_STEPS, rise=size, height=-max(target.cost, 1e4))
        for number, chain in enumerate(self.chains):
            position, gradient = (
                np.asarray(x, float) for x in (chain.point.position, chain.point.gradient)
            )
            start = Point(position, float(chain.point.logp), gradient, is_double)
            if start.logp < REMOTE[is_double] and not target.starts[number].is_placed:
                end = yield from optimizer.maximize(
                    partial(self.evaluate, number=number), start, limits
                )
                position = end.point.position.astype(target.precision.real)
                self.chains[number] = self.kernel.new_chain(chain.key, position, chain.discrete)
                has_moved = True
        if has_moved:
            yield self.evaluation()

    def _enter(self, phase: str) -> DrawBlock:
        seconds = self.report().status.seconds if self._phase_began else {}
        self.status = self.status._replace(phase=phase, seconds=seconds)
        self._phase_began = time.perf_counter()
        return self.report()

    def _check(self, draws: Draws) -> None:
        if self._needs_check:
            guard.check_at_draws(self.target, draws, np.asarray(draws.stats.lp))
            rounding.check_at_draws(self.target, draws)
            self._needs_check = False

    def _sample(self, parameters: AdaptedParameters) -> Plan[None]:
        """Make the draws that are kept, in segments as long as memory allows."""
        coordinates = self.target.coordinates
        entries = sum(form.size for form in coordinates.forms) + len(SampleStats._fields)
        entries += coordinates.size if self.target.code.latents else 0
        most = max(BUFFER_BYTES // (8 * self.config.chains * entries), 1)
        while (first := self._passed_on) < self.config.draws:
            limit = min(most, CHECKED_DRAWS) if self._needs_check else most
            limit = min(limit, self.config.draws - first)
            yield from self.transition.draw(self, parameters, first, limit)
            assert self._buffer is not None
            self._check(self._buffer[1])
            yield self.latest_block()

    def _settings(
        self, parameters: AdaptedParameters, until: int, tuning_depth: int | None = None
    ) -> Sequence[KernelSettings]:
        real, code = self.target.precision.real, self.target.code.latents
        limit = tuning_depth or self.config.max_treedepth
        # Among proposals, NUTS is there to go far.
        varies = not (tuning_depth or parameters.normal)
        short = parameters.short_depth if varies else 0
        settings = partial(
            KernelSettings,
            target_accept=real.type(self.config.target_accept),
            depth_limit=np.int32(limit),
            odd_depth_limit=np.int32(min(short or limit, limit)),
            adapting=np.bool_(tuning_depth is not None),
            until=np.int32(until),
            halvings=np.int32(parameters.halvings),
            alternates=np.bool_(varies and parameters.alternates),
            sites=code.latents.learner.listed(parameters.sites, real) if code else (),
        )
        rank = self.transition.largest_rank
        return [*map(settings, parameters.matrices(rank, self.config.vectorised, real))]

    def _segment(
        self, parameters: AdaptedParameters, length: int, tuning_depth: int | None = None
    ) -> tuple[Segment, Draws]:
        """Ask for the next `length` draws of every chain, and make the room that they fill."""
        status = self.status
        first = int(status.draws.min())
        position = np.zeros(self.target.coordinates.size, self.target.precision.real)
        gradient = position if tuning_depth else None
        stats = np.zeros(len(SampleStats._fields))
        learnt = position if self.target.code.latents else None
        row = Draws(position, gradient, self.target.coordinates.discrete_forms, stats, learnt)
        lead = (self.config.chains, length)
        draws = jax.tree.map(lambda form: np.empty(lead + form.shape, form.dtype), row)
        wholes = jax.tree.leaves(draws)

        def sink(number: int, new: Draws) -> None:
            if not new.length:
                return
            at = status.draws[number] - first
            parts = jax.tree.leaves(new if tuning_depth else new._replace(gradient=None))
            for whole, part in zip(wholes, parts, strict=True):
                whole[number, at : at + new.length] = part
            stats = new.stats
            status.divergences[number] += stats.diverging.sum()
            status.step_sizes[number] = stats.step_size[-1]
            status.draws[number] += new.length

        settings = self._settings(parameters, first + length, tuning_depth)
        return Segment(self.chains, settings, sink), draws
