"""Two ways to run the same kernel in chunks from the host: threads, and `vmap`."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leapjet import executables
from leapjet.mcmc import chain as kernel
from leapjet.mcmc.chain import Chain, Record, Settings, Target
from leapjet.mcmc.metric import Metric
from leapjet.precision import Precision

# Long enough to hide the cost of a call, short enough for progress and Ctrl-C.
CHUNK_SECONDS = 0.2
RECORD_ENTRIES = 2**20

type Sink = Callable[[int, Record], None]
"""Takes a chain's number and its next draws. It may be called from any thread."""


@dataclass(frozen=True)
class Problem:
    """A density on flat vectors, with its data."""

    target: Callable[[Any], Target]
    """From the arguments, as they are inside a trace."""
    arguments: Any
    programs: dict[Hashable, Any]
    """Where executables are kept for as long as `target` stays the same."""
    work: int
    device: jax.Device
    precision: Precision


class Pace:
    """The number of steps that should fill a chunk, learnt from the chunks so far."""

    def __init__(self, work: int) -> None:
        self.steps = int(np.clip(CHUNK_SECONDS * 1e8 / (work + 1000), 1, 10_000))

    def observe(self, seconds: float) -> None:
        """Take the duration of a chunk that used all its steps."""
        factor = min(CHUNK_SECONDS / max(seconds, 1e-9), 4)
        self.steps = int(np.clip(self.steps * factor, 1, 10**7))


class Driver:
    """Holds the chains' states, on the host between calls."""

    advance_one: Any

    def __init__(self, problem: Problem, chains: Sequence[Chain]) -> None:
        self.problem = problem
        self.chains = list(chains)
        first = chains[0]
        entries = first.tree.sample.position.size + sum(v.size for v in first.latent.values)
        self.capacity = int(np.clip(RECORD_ENTRIES // max(entries * self._together(), 1), 1, 256))
        self._program: Any = None

    def _together(self) -> int:
        return 1

    def _function(self) -> Callable[..., Any]:
        raise NotImplementedError

    def _operands(self, settings: Sequence[Settings]) -> tuple[Chain, Settings]:
        raise NotImplementedError

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        """Run each chain until it rests, calling `tick` on this thread now and then."""
        raise NotImplementedError

    def compile(self, settings: Sequence[Settings]) -> None:
        problem = self.problem
        operands = (problem.arguments, *self._operands(settings), np.int32(1))
        key = (type(self), problem.device, *((a.shape, a.dtype) for a in jax.tree.leaves(operands)))
        if key not in problem.programs:
            with problem.precision.scope():
                lowered = executables.lower(self._function(), operands, problem.device)
                problem.programs[key] = executables.executable(lowered, problem.device)
        self._program = problem.programs[key]


def _resting(chain: Chain, until: int) -> Any:
    return (
        (np.asarray(chain.draws) >= until)
        & (np.asarray(chain.phase) == kernel.BEGIN)
        & ~np.asarray(chain.stale)
    )


class Threaded(Driver):
    """Each chain on a thread of its own, with real branches. Compiled calls release the GIL."""

    def __init__(self, problem: Problem, chains: Sequence[Chain], threads: int) -> None:
        super().__init__(problem, chains)
        self._threads = threads
        self._paces = [Pace(problem.work) for _ in chains]

    def _function(self) -> Callable[..., Any]:
        target, capacity = self.problem.target, self.capacity

        def advance(arguments: Any, chain: Chain, settings: Settings, steps: Any) -> Any:
            return kernel.advance_branching(target(arguments), chain, settings, steps, capacity)

        return advance

    def _operands(self, settings: Sequence[Settings]) -> tuple[Chain, Settings]:
        return self.chains[0], settings[0]

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        stop = threading.Event()
        with ThreadPoolExecutor(self._threads, "leapjet-chain") as pool:
            try:
                running = {pool.submit(self._run, i, s, sink, stop) for i, s in enumerate(settings)}
                while running:
                    done, running = wait(running, CHUNK_SECONDS / 2, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    tick()
            finally:
                stop.set()

    def _run(self, number: int, settings: Settings, sink: Sink, stop: threading.Event) -> None:
        chain, pace, until = self.chains[number], self._paces[number], int(settings.until)
        with self.problem.precision.scope():
            while not (stop.is_set() or _resting(chain, until)):
                before, started = int(chain.draws), time.perf_counter()
                chain, record = self._program(
                    self.problem.arguments, chain, settings, np.int32(pace.steps)
                )
                made = int(chain.draws) - before
                if made < min(self.capacity, until - before):
                    pace.observe(time.perf_counter() - started)
                sink(number, jax.tree.map(lambda rows, n=made: np.asarray(rows)[:n], record))
        self.chains[number] = chain


class Vectorised(Driver):
    """All chains in one program, under masks, in a counted loop that never waits for the host."""

    _AXES = Settings(Metric(0, None, 0, None), None, None, None, None)

    def __init__(self, problem: Problem, chains: Sequence[Chain]) -> None:
        self._count = len(chains)
        super().__init__(problem, chains)
        self._pace = Pace(problem.work * len(chains))
        self._steps_per_draw = 1.0

    def _together(self) -> int:
        return self._count

    def _function(self) -> Callable[..., Any]:
        target, capacity, axes = self.problem.target, self.capacity, self._AXES

        def advance(arguments: Any, chains: Chain, settings: Settings, steps: Any) -> Any:
            def one(chain: Chain, settings: Settings) -> Any:
                return kernel.advance_masked(target(arguments), chain, settings, steps, capacity)

            return jax.vmap(one, (0, axes))(chains, settings)

        return advance

    def _operands(self, settings: Sequence[Settings]) -> tuple[Chain, Settings]:
        scale = np.stack([each.metric.scale for each in settings])
        stretch = np.stack([each.metric.stretch for each in settings])
        metric = settings[0].metric._replace(scale=scale, stretch=stretch)
        return jax.tree.map(lambda *xs: np.stack(xs), *self.chains), settings[0]._replace(
            metric=metric
        )

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        until = int(settings[0].until)
        with self.problem.precision.scope():
            chains, shared = jax.device_put(self._operands(settings), self.problem.device)
            while not _resting(chains, until).all():
                before, started = np.asarray(chains.draws), time.perf_counter()
                # Steps after the last chain has come to rest are wasted, so aim a little short.
                wanted = min(until - before.min(), self.capacity)
                steps = int(np.clip(0.8 * wanted * self._steps_per_draw, 1, self._pace.steps))
                chains, record = self._program(
                    self.problem.arguments, chains, shared, np.int32(steps)
                )
                made = np.asarray(chains.draws) - before
                if steps == self._pace.steps:
                    self._pace.observe(time.perf_counter() - started)
                slowest = made[before.argmin()]
                self._steps_per_draw = steps / slowest if slowest else self._steps_per_draw * 1.5
                if made.any():
                    record = jax.device_get(record)
                    for number in np.flatnonzero(made):
                        sink(
                            number,
                            jax.tree.map(lambda rows, i=number, n=made: rows[i, : n[i]], record),
                        )
                tick()
        leaves, structure = jax.tree.flatten(jax.device_get(chains))
        self.chains = [
            structure.unflatten([leaf[i, ...] for leaf in leaves]) for i in range(self._count)
        ]
