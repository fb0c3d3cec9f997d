"""One run of leapjet's own NUTS: starts, warm-up, draws."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg  # noqa: F401  XLA calls its LAPACK, which must be loaded to be limited.
from threadpoolctl import ThreadpoolController

from leapjet.engines.drivers import Driver, Problem, Threaded, Vectorised
from leapjet.mcmc.chain import STATISTICS, Chain, Latent, Record, Settings, new_chain
from leapjet.mcmc.estimation import Correction
from leapjet.mcmc.metric import Metric
from leapjet.mcmc.step_size import StepSize
from leapjet.mcmc.warmup import Warmup

DIVERGING, STEP_SIZE = (list(STATISTICS).index(name) for name in ("diverging", "step_size"))

# The sampler's own work on one coordinate in one step, in the units of `Problem.work`.
KERNEL_WORK = 25
LARGEST_RANK = 128
LARGEST_METRIC_ENTRIES = 2**22
BLOCK_WIDTH = 8


@dataclass(frozen=True)
class Options:
    draws: int
    tune: int | None
    """None ends the warm-up when the metric has settled."""
    chains: int
    target_accept: float = 0.8
    max_treedepth: int = 10
    metric: str = "auto"
    vectorised: bool = False
    threads: int = 4
    start_attempts: int = 11
    keep_warmup: bool = False


class Start(NamedTuple):
    position: np.ndarray
    latent: Latent = Latent((), ())


class NoStart(Exception):
    """Every attempt gave a density or gradient that is not finite. The argument is the last one."""


@dataclass
class Status:
    """What a progress display shows. Arrays have an entry for each chain."""

    phase: str
    total: int
    draws: np.ndarray
    divergences: np.ndarray
    step_sizes: np.ndarray


@dataclass
class Outcome:
    """Records are (chain, draw, ...), without gradients."""

    draws: Record
    warmup: Record | None
    tuning_steps: int
    tuning_gradients: int
    rank: int
    seconds: dict[str, float] = field(default_factory=dict)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Run:
    def __init__(
        self,
        problem: Problem,
        options: Options,
        start: Callable[[int, np.random.Generator], Start],
        seed: np.random.SeedSequence,
        report: Callable[[Status], None] = lambda status: None,
    ) -> None:
        self._problem, self._options, self._start, self._report = problem, options, start, report
        self._generators = [np.random.default_rng(child) for child in seed.spawn(options.chains)]
        self._real = problem.precision.real
        counts = np.zeros((2, options.chains), int)
        self._status = Status("compiling", options.draws, *counts, np.full(options.chains, np.nan))
        self.seconds: dict[str, float] = {}
        chains = [self._new_chain(number) for number in range(options.chains)]
        self._size = len(chains[0].tree.sample.position)
        self._driver: Driver = (
            Vectorised(problem, chains)
            if options.vectorised
            else Threaded(problem, chains, options.threads)
        )

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self._status.phase, started = phase, time.perf_counter()
        self._report(self._status)
        yield
        self.seconds[phase] = time.perf_counter() - started

    def finish(self) -> Outcome:
        options = self._options
        nothing = Correction(np.zeros((0, self._size)), np.zeros(0))
        unit = self._metrics(
            np.ones((options.chains, self._size)), nothing, np.zeros(options.chains)
        )
        with self._timed("compiling"):
            self._driver.compile(self._settings(unit, until=0))
        # BLAS threads would fight the chains for the cores.
        with _thread_pools().limit(limits=1):
            with self._timed("tuning"):
                warmup, kept, gradients = self._warm_up(self._find_starts(unit))
            with self._timed("sampling"):
                self._status.divergences[:] = 0
                self._status.total = warmup.draws + options.draws
                self._set_step_sizes(warmup.step_sizes)
                metrics = self._metrics(warmup.scales, warmup.correction, warmup.pooled)
                draws = self._collect(self._settings(metrics, self._status.total), options.draws)
        history = (
            jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *kept) if kept else None
        )
        rank = len(warmup.correction.variances)
        return Outcome(draws, history, warmup.draws, gradients, rank, self.seconds)

    def _new_chain(self, number: int) -> Chain:
        generator = self._generators[number]
        start = self._start(number, generator)
        key = generator.integers(2**32, size=2, dtype=np.uint32)
        # Room for the default depth at least, so that a lower limit compiles nothing.
        depth = max(self._options.max_treedepth, Options.max_treedepth)
        return new_chain(key, start.position.astype(self._real), start.latent, 1.0, depth)

    def _find_starts(self, unit: list[Metric]) -> np.ndarray:
        """Draw each start again until it is usable, and give the gradients there."""
        driver, attempts = self._driver, 0
        while True:
            driver.advance(self._settings(unit, until=0), lambda *_: None, lambda: None)
            points = [jax.device_get(chain.tree.sample) for chain in driver.chains]
            failed = [
                i
                for i, p in enumerate(points)
                if not all(np.isfinite(part).all() for part in p[:3])
            ]
            attempts += 1
            if not failed:
                return np.array([point.gradient for point in points], float)
            if attempts >= self._options.start_attempts:
                raise NoStart(Start(points[failed[0]].position, driver.chains[failed[0]].latent))
            for number in failed:
                driver.chains[number] = self._new_chain(number)

    def _warm_up(self, gradients: np.ndarray) -> tuple[Warmup, list[Record], int]:
        options = self._options
        warmup = Warmup(
            gradients,
            tune=options.tune,
            depth_limit=options.max_treedepth,
            largest_rank=self._largest_rank,
            step_cost=self._step_cost(),
        )
        kept, steps = [], 0
        while window := warmup.window:
            self._status.total = warmup.expected_draws + options.draws
            self._set_step_sizes(warmup.step_sizes)
            metrics = self._metrics(warmup.scales, warmup.correction, warmup.pooled)
            settings = self._settings(metrics, warmup.draws + window.length, window.depth_limit)
            record = self._collect(settings, window.length)
            warmup.learn(record, np.array([float(c.step_size.value) for c in self._driver.chains]))
            steps += int(record.statistics[..., list(STATISTICS).index("n_steps")].sum())
            if __import__("os").environ.get("LJ_DEBUG"):
                print(
                    warmup.draws,
                    record.statistics[..., 4].mean(1).round(),
                    record.statistics[..., 0].mean(1).round(),
                    warmup.step_sizes.round(3),
                    warmup.pooled * 1,
                    len(warmup.correction.variances),
                    warmup.correction.variances[:4].round(3),
                    getattr(warmup, "debug", 0),
                )
            if options.keep_warmup:
                kept.append(record._replace(gradient=None))
        return warmup, kept, steps

    @property
    def _largest_rank(self) -> int:
        if self._options.metric == "diag" or self._size < 2:
            return 0
        return min(self._size, LARGEST_RANK, max(LARGEST_METRIC_ENTRIES // self._size, BLOCK_WIDTH))

    def _step_cost(self) -> float | None:
        # Under masks every direction is paid for, used or not.
        if self._options.metric == "low_rank" or self._options.vectorised:
            return None
        return self._problem.work + KERNEL_WORK * self._size + 1000

    def _metrics(
        self, scales: np.ndarray, correction: Correction, pooled: np.ndarray
    ) -> list[Metric]:
        """The warm-up's estimate in the kernel's padded form."""
        room, rank = self._largest_rank, len(correction.variances)
        whole = self._options.vectorised or room <= 4 * BLOCK_WIDTH
        width = max(room, 1) if whole else BLOCK_WIDTH
        blocks = math.ceil(room / width)
        directions = np.zeros((blocks * width, self._size), self._real)
        stretch = np.zeros(blocks * width, self._real)
        directions[:rank], stretch[:rank] = correction.directions, np.sqrt(correction.variances) - 1
        with self._problem.precision.scope():
            shared = jax.device_put(
                directions.reshape(blocks, width, self._size), self._problem.device
            )
        used = np.int32(math.ceil(rank / width))
        return [
            Metric(
                scale.astype(self._real),
                shared,
                stretch.reshape(blocks, width) * bool(member),
                used,
            )
            for scale, member in zip(scales, pooled, strict=True)
        ]

    def _settings(
        self, metrics: list[Metric], until: int, tuning_depth: int | None = None
    ) -> list[Settings]:
        target = self._real.type(self._options.target_accept)
        depth = np.int32(tuning_depth or self._options.max_treedepth)
        adapting = np.bool_(tuning_depth is not None)
        return [Settings(metric, target, depth, adapting, np.int32(until)) for metric in metrics]

    def _set_step_sizes(self, values: np.ndarray) -> None:
        """A new metric also restores some of the adaptation's gain."""
        chains = self._driver.chains
        for number, (chain, value) in enumerate(zip(chains, values, strict=True)):
            crossings = min(float(chain.step_size.crossings) / 2, 4)
            step = StepSize(
                self._real.type(value), self._real.type(crossings), chain.step_size.was_high
            )
            chains[number] = chain._replace(step_size=step)

    def _collect(self, settings: list[Settings], count: int) -> Record:
        """The next `count` draws of every chain. Gradients are kept only while adapting."""
        status, first = self._status, self._driver.chains[0]
        offset = int(settings[0].until) - count
        row = first.tree.sample.position
        forms = Record(
            row,
            row if settings[0].adapting else None,
            first.latent.values,
            np.zeros(len(STATISTICS)),
        )
        record = jax.tree.map(lambda a: np.empty((len(settings), count, *a.shape), a.dtype), forms)

        def sink(number: int, new: Record) -> None:
            if made := len(new.position):
                at = status.draws[number] - offset
                new = new if settings[0].adapting else new._replace(gradient=None)
                for whole, part in zip(jax.tree.leaves(record), jax.tree.leaves(new), strict=True):
                    whole[number, at : at + made] = part
                status.divergences[number] += new.statistics[:, DIVERGING].sum()
                status.step_sizes[number] = new.statistics[-1, STEP_SIZE]
                status.draws[number] += made

        self._driver.advance(settings, sink, lambda: self._report(status))
        return record
