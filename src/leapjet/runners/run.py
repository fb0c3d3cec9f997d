"""One run of leapjet's own NUTS: starts, warm-up, draws."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from leapjet.errors import StoreError
from leapjet.inference.chain import STATISTICS, UPDATE, Chain, Record, Settings, new_chain
from leapjet.inference.step_size import StepSize
from leapjet.inference.warmup import DIVERGING, STEP_SIZE, Estimate, Warmup
from leapjet.runners import checkpoints, metrics
from leapjet.runners.blas import one_blas_thread
from leapjet.runners.drivers import Driver, Problem, Sink, Threaded, Vectorised
from leapjet.runners.interface import (
    Keeper,
    NoStart,
    Options,
    Outcome,
    Start,
    State,
    Status,
    Tuned,
    between,
    in_warm_up,
    timed,
)

_log = logging.getLogger("pymc.stats.convergence")

# The most that the draws may take on their way to the keeper.
BUFFER_BYTES = 128 * 2**20
# How often the keeper gets them, and how long it may take over them after Ctrl-C.
KEEP_SECONDS = 1.0
PARTING_SECONDS = 0.5


class Run:
    def __init__(
        self,
        problem: Problem,
        options: Options,
        start: Callable[[int, np.random.Generator], Start],
        seed: np.random.SeedSequence,
        report: Callable[[Status], None],
        keeper: Keeper,
        earlier: Tuned | None = None,
        driver: Callable[[Problem, list[Chain]], Driver] | None = None,
    ) -> None:
        self._problem, self._options, self._start = problem, options, start
        self._report, self._keeper, self._earlier = report, keeper, earlier
        self._generators = [np.random.default_rng(child) for child in seed.spawn(options.chains)]
        self._real = problem.precision.real
        # Room for the default depth at least, so that a lower limit compiles nothing.
        self._depth = max(options.max_treedepth, Options.max_treedepth)
        self._status = Status.at_start(options.draws, options.chains)
        self._seconds = dict.fromkeys(("compiling", "tuning", "sampling", "keeping"), 0.0)
        self._timed = partial(timed, self._status, report, self._seconds)
        self._kept_at = time.monotonic()
        self._state: State = {}
        self._verified = False
        chains = [
            checkpoints.restored(keeper.saved, number, self._depth)
            if keeper.saved
            else self._new_chain(number, earlier)
            for number in range(options.chains)
        ]
        self._size = len(chains[0].tree.sample.position)
        own = Vectorised if options.vectorised else partial(Threaded, threads=options.threads)
        self._driver = (driver or own)(problem, chains)

    def _at_rest(self) -> list[Settings]:
        return self._settings(Estimate.unit(self._options.chains, self._size), until=0)

    def lowered(self, platform: str) -> Any:
        with self._problem.precision.scope():
            return self._driver.lowered(self._at_rest(), platform)

    def finish(self) -> Outcome:
        at_rest = self._at_rest()
        warmup, interrupted = None, False
        try:
            with self._timed("compiling"):
                self._driver.compile(at_rest)
            with one_blas_thread():
                with self._timed("tuning"):
                    warmup = self._warm_up(at_rest)
                self._status.divergences[:] = 0
                with self._timed("sampling"):
                    self._sample(warmup)
        except KeyboardInterrupt:
            if warmup is None or not self._keeper.draws:
                raise in_warm_up() from None
            interrupted = True
        self._seconds["sampling"] -= self._seconds["keeping"]
        tuned = checkpoints.tuned(self._state)
        rank = len(tuned.estimate.correction.variances)
        return Outcome(
            None, None, warmup.draws, warmup.gradients, rank, self._seconds, tuned, interrupted
        )

    def _new_chain(self, number: int, earlier: Tuned | None = None) -> Chain:
        generator = self._generators[number]
        position, latent = self._start(number, generator)
        if earlier:
            row = number % len(earlier.positions)
            position = earlier.positions[row]
            pairs = zip(earlier.discrete, latent.values, strict=True)
            latent = latent._replace(values=tuple(np.asarray(a[row], b.dtype) for a, b in pairs))
        key = generator.integers(2**32, size=2, dtype=np.uint32)
        return new_chain(key, position.astype(self._real), latent, 1.0, self._depth)

    def _evaluate(self, at_rest: list[Settings]) -> tuple[np.ndarray, ...]:
        """Each chain's position, with the gradient and the log density there."""
        self._driver.advance(at_rest, lambda *_: None, lambda: None)
        points = [chain.tree.sample[:3] for chain in self._driver.chains]
        return tuple(np.array(part, float) for part in zip(*points, strict=True))

    def _find_starts(self, at_rest: list[Settings]) -> np.ndarray:
        """Draw each start again until it is usable, and give the gradients there."""
        attempts = 0
        while True:
            positions, gradients, logps = self._evaluate(at_rest)
            usable = np.isfinite(np.column_stack([positions, gradients, logps])).all(axis=1)
            attempts += 1
            if usable.all():
                return gradients
            if attempts >= self._options.start_attempts:
                failed = int(usable.argmin())
                raise NoStart(Start(positions[failed], self._driver.chains[failed].latent))
            for number in np.flatnonzero(~usable).tolist():
                self._driver.chains[number] = self._new_chain(number)

    def _resume(self, at_rest: list[Settings], saved: State) -> np.ndarray:
        _, gradients, logps = self._evaluate(at_rest)
        tolerance = 1e-6 if self._problem.precision.name == "float64" else 1e-4
        if not np.allclose(logps, saved["lp"], tolerance, tolerance):
            raise StoreError(
                f"The store holds a run of another model: the log density of its last draw was "
                f"{saved['lp'][0]:.10g}, and is {logps[0]:.10g} now. Give store= a new path."
            )
        for number in np.flatnonzero(~saved["updated"]):
            self._driver.chains[number] = self._driver.chains[number]._replace(phase=UPDATE)
        self._status.draws[:] = saved["draws"]
        return gradients

    def _warm_up(self, at_rest: list[Settings]) -> Warmup:
        options, saved = self._options, self._keeper.saved
        warmup = Warmup(
            self._resume(at_rest, saved) if saved else self._find_starts(at_rest),
            tune=options.tune,
            depth_limit=options.max_treedepth,
            largest_rank=metrics.largest_rank(options, self._size),
            step_cost=metrics.step_cost(self._problem, options, self._size),
            cautious=options.metric == "auto",
            earlier=self._earlier.estimate if self._earlier else None,
        )
        if saved:
            warmup.restore(checkpoints.warmup_part(saved))
        while window := warmup.window:
            self._status.total = warmup.expected_draws + options.draws
            self._set_step_sizes(warmup.estimate.step_sizes)
            settings = self._settings(
                warmup.estimate, warmup.draws + window.length, window.depth_limit
            )
            record, sink = self._buffer(warmup.draws, window.length, gradients=True)
            self._driver.advance(settings, sink, lambda: self._report(self._status))
            warmup.learn(record, np.array([float(c.step_size.value) for c in self._driver.chains]))
            self._move(warmup.moves)
            self._report(self._status)
            if warmup.window is None:
                self._verify(between(record, window.length // 2, window.length))
            if options.keep_warmup:
                for start in range(0, window.length, self._keeper.rows):
                    self._keeper.keep(between(record, start, start + self._keeper.rows), True)
            if self._is_time_to_keep():
                self._keeper.keep(None, True, partial(self._state_at_rest, warmup))
                self._kept_at = time.monotonic()
        return warmup

    def _move(self, moves: dict[int, int]) -> None:
        chains = self._driver.chains
        for number, source in moves.items():
            chains[number] = chains[source]._replace(key=chains[number].key)
            _log.warning(
                f"Chain {number} was caught in a region that holds a negligible share of the "
                f"posterior. It goes on with its warm-up from where chain {source} is."
            )

    def _verify(self, record: Record) -> None:
        """Once, on the end of the warm-up or else on the first draws."""
        if self._problem.verify and not self._verified:
            self._problem.verify(record.position, record.latent)
            self._verified = True

    def _state_at_rest(self, warmup: Warmup) -> State:
        return checkpoints.of_chains(self._driver.chains) | checkpoints.of_warmup(warmup.arrays())

    def _is_time_to_keep(self) -> bool:
        return time.monotonic() - self._kept_at >= KEEP_SECONDS

    def _sample(self, warmup: Warmup) -> None:
        options, keeper = self._options, self._keeper
        self._status.total = warmup.draws + options.draws
        self._set_step_sizes(warmup.estimate.step_sizes)
        self._state = self._state_at_rest(warmup)
        if not options.draws and not keeper.draws:
            keeper.keep(None, False, lambda: self._state)
        entries = self._size + sum(v.size for v in self._driver.chains[0].latent.values)
        most = max(BUFFER_BYTES // (8 * options.chains * (entries + len(STATISTICS))), 1)
        while keeper.draws < options.draws:
            self._sample_some(warmup, min(options.draws - keeper.draws, most))

    def _sample_some(self, warmup: Warmup, count: int) -> None:
        keeper, before = self._keeper, self._keeper.draws
        first = warmup.draws + before
        record, sink = self._buffer(first, count, gradients=False)

        def hand_over(seconds: float = math.inf) -> None:
            ready, started = self._status.draws.min() - first, time.monotonic()
            while (start := keeper.draws - before) < ready and time.monotonic() - started < seconds:
                stop = min(start + keeper.rows, ready)
                part = between(record, start, stop)
                self._verify(part)
                self._state = checkpoints.after_draw(self._state, part, first + stop)
                keeper.keep(part, False, lambda: self._state)
                self._report(self._status)
            self._kept_at = time.monotonic()

        def tick() -> None:
            self._report(self._status)
            if self._is_time_to_keep():
                hand_over(KEEP_SECONDS)

        try:
            self._driver.advance(self._settings(warmup.estimate, first + count), sink, tick)
            ended = time.perf_counter()
            hand_over()
            self._seconds["keeping"] += time.perf_counter() - ended
        except KeyboardInterrupt:
            hand_over(PARTING_SECONDS)
            raise

    def _settings(
        self, estimate: Estimate, until: int, tuning_depth: int | None = None
    ) -> list[Settings]:
        target = self._real.type(self._options.target_accept)
        depth = np.int32(tuning_depth or self._options.max_treedepth)
        adapting = np.bool_(tuning_depth is not None)
        return [
            Settings(metric, target, depth, adapting, np.int32(until))
            for metric in metrics.padded(estimate, self._options, self._real)
        ]

    def _set_step_sizes(self, values: np.ndarray) -> None:
        """A new metric also restores some of the adaptation's gain."""
        chains = self._driver.chains
        for number, (chain, value) in enumerate(zip(chains, values, strict=True)):
            crossings = min(float(chain.step_size.crossings) / 2, 4)
            step = StepSize(
                self._real.type(value), self._real.type(crossings), chain.step_size.was_high
            )
            chains[number] = chain._replace(step_size=step)

    def _buffer(self, first: int, count: int, gradients: bool) -> tuple[Record, Sink]:
        """Room for `count` draws of every chain from number `first` on, and what fills it."""
        status, example = self._status, self._driver.chains[0]
        row = example.tree.sample.position
        forms = Record(
            row, row if gradients else None, example.latent.values, np.zeros(len(STATISTICS))
        )
        shape = (self._options.chains, count)
        record = jax.tree.map(lambda form: np.empty(shape + form.shape, form.dtype), forms)
        wholes = jax.tree.leaves(record)

        def sink(number: int, new: Record) -> None:
            if made := len(new.position):
                at = status.draws[number] - first
                parts = jax.tree.leaves(new if gradients else new._replace(gradient=None))
                for whole, part in zip(wholes, parts, strict=True):
                    whole[number, at : at + made] = part
                status.divergences[number] += new.statistics[:, DIVERGING].sum()
                status.step_sizes[number] = new.statistics[-1, STEP_SIZE]
                status.draws[number] += made

        return record, sink
