"""Two ways to run the same kernel in chunks from the host: threads, and `vmap`."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from leapjet.backend import executables
from leapjet.backend.precision import Precision
from leapjet.inference import chain as kernel
from leapjet.inference.chain import Chain, Record, Settings, Target
from leapjet.inference.metric import Metric

# Long enough to hide the cost of a call, short enough for progress and Ctrl-C.
CHUNK_SECONDS = 0.2
RECORD_ENTRIES = 2**17
MOST_RECORDED_DRAWS = 1000

_COMPILING = threading.Lock()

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
    other_devices: tuple[jax.Device, ...] = ()
    """Those that share vectorised chains with `device`."""
    verify: Callable[[np.ndarray, Any], None] | None = None
    """Raises if the precision does not serve at these positions and discrete values."""


class Pace:
    """The number of steps that should fill a chunk, learnt from the chunks so far."""

    def __init__(self, work: int) -> None:
        self.steps = int(np.clip(CHUNK_SECONDS * 1e8 / (work + 1000), 1, 10_000))

    def observe(self, seconds: float) -> None:
        """Take the duration of a chunk that used all its steps."""
        factor = min(CHUNK_SECONDS / max(seconds, 1e-9), 4)
        self.steps = int(np.clip(self.steps * factor, 1, 10**7))


class Driver:
    """Holds the chains' states between calls."""

    def __init__(self, problem: Problem, chains: Sequence[Chain]) -> None:
        self.problem = problem
        self.chains = list(chains)
        first = chains[0]
        entries = first.tree.sample.position.size + sum(v.size for v in first.latent.values)
        self.capacity = int(np.clip(RECORD_ENTRIES // max(entries, 1), 1, MOST_RECORDED_DRAWS))
        self._program: Any = None

    def lowered(self, settings: Sequence[Settings], platform: str | None = None) -> Any:
        raise NotImplementedError

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        """Run each chain until it rests, calling `tick` on this thread now and then."""
        raise NotImplementedError

    def compile(self, settings: Sequence[Settings]) -> None:
        problem = self.problem
        devices = (problem.device, *problem.other_devices)
        leaves = jax.tree.leaves((problem.arguments, self.chains[0], settings[0]))
        count = len(self.chains) if isinstance(self, Vectorised) else None
        key = ("sampler", count, devices, *((leaf.shape, leaf.dtype) for leaf in leaves))
        with _COMPILING, problem.precision.scope():
            if key not in problem.programs:
                problem.programs[key] = executables.executable(
                    self.lowered(settings), problem.device, others=problem.other_devices
                )
        self._program = problem.programs[key]


def on_threads(
    tasks: Sequence[Callable[[], None]], count: int, stop: threading.Event, tick: Callable[[], None]
) -> None:
    """`tick` runs on this thread meanwhile. On any error `stop` is set, and the tasks awaited."""
    with ThreadPoolExecutor(count, "leapjet-chain") as pool:
        try:
            running = {pool.submit(task) for task in tasks}
            while running:
                done, running = wait(running, CHUNK_SECONDS / 2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if running:
                    tick()
        finally:
            stop.set()


def _resting(chain: Chain, until: Any) -> Any:
    return (
        (np.asarray(chain.draws) >= until)
        & (np.asarray(chain.phase) == kernel.BEGIN)
        & ~np.asarray(chain.stale)
    )


class Threaded(Driver):
    """Chains on threads, with real branches. Compiled calls release the GIL."""

    def __init__(self, problem: Problem, chains: Sequence[Chain], threads: int) -> None:
        super().__init__(problem, chains)
        self._threads = threads
        self._paces = [Pace(problem.work) for _ in chains]

    def lowered(self, settings: Sequence[Settings], platform: str | None = None) -> Any:
        problem, capacity = self.problem, self.capacity

        def advance(arguments: Any, chain: Chain, settings: Settings, steps: Any) -> Any:
            target = problem.target(arguments)
            return kernel.advance_branching(target, chain, settings, steps, capacity)

        operands = (problem.arguments, self.chains[0], settings[0], np.int32(1))
        return executables.lower(advance, operands, problem.device, platform)

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        until, stop, lock = int(settings[0].until), threading.Event(), threading.Lock()
        waiting = {i: int(c.draws) for i, c in enumerate(self.chains) if not _resting(c, until)}
        with self.problem.precision.scope():
            directions = jax.device_put(settings[0].metric.directions, self.problem.device)
        settings = [s._replace(metric=s.metric._replace(directions=directions)) for s in settings]

        # The chain furthest behind goes next, so all have about as many draws at any moment.
        def work(tick: Callable[[], None] = lambda: None) -> None:
            with self.problem.precision.scope():
                while not stop.is_set():
                    with lock:
                        if not waiting:
                            return
                        number = min(waiting, key=waiting.__getitem__)
                        del waiting[number]
                    self._chunk(number, settings[number], sink)
                    if not _resting(self.chains[number], until):
                        with lock:
                            waiting[number] = int(self.chains[number].draws)
                    tick()

        if self._threads == 1:
            return work(tick)
        on_threads([work] * self._threads, self._threads, stop, tick)

    def _chunk(self, number: int, settings: Settings, sink: Sink) -> None:
        chain, pace = self.chains[number], self._paces[number]
        before, started = int(chain.draws), time.perf_counter()
        chain, record = self._program(self.problem.arguments, chain, settings, np.int32(pace.steps))
        made = int(chain.draws) - before
        if made < min(self.capacity, int(settings.until) - before):
            pace.observe(time.perf_counter() - started)
        self.chains[number] = chain
        sink(number, jax.tree.map(lambda rows: np.asarray(rows)[:made], record))


class Vectorised(Driver):
    """All chains in one program, under masks, in a counted loop that never waits for the host."""

    _AXES = Settings(Metric(0, None, 0, None), None, None, None, None)

    def __init__(self, problem: Problem, chains: Sequence[Chain]) -> None:
        super().__init__(problem, chains)
        self.capacity = max(min(self.capacity, 256, 64 * self.capacity // len(chains)), 1)
        self._pace = Pace(problem.work * len(chains))
        self._steps_per_draw = 1.0
        devices = [problem.device, *problem.other_devices]
        self._mesh = Mesh(devices, ("chain",)) if problem.other_devices else None
        # Devices take equal shares, so copies of chains make up the number.
        room = -(-len(chains) // len(devices)) * len(devices)
        self._rows = [row % len(chains) for row in range(room)]
        with problem.precision.scope():
            self._arguments = jax.device_put(problem.arguments, self._place(None))

    def _place(self, axis: int | None) -> Any:
        if self._mesh is None:
            return self.problem.device
        return NamedSharding(self._mesh, _specification(axis))

    def _shared(self, settings: Sequence[Settings]) -> Settings:
        scale, stretch = (
            [getattr(s.metric, name) for s in settings] for name in ("scale", "stretch")
        )
        metric = settings[0].metric._replace(scale=np.stack(scale), stretch=np.stack(stretch))
        return settings[0]._replace(metric=metric)

    def _operands(self, settings: Sequence[Settings]) -> tuple[Chain, Settings]:
        chains = jax.tree.map(lambda *xs: np.stack(xs), *(self.chains[row] for row in self._rows))
        shared = self._shared([settings[row] for row in self._rows])
        return jax.device_put((chains, shared), (self._place(0), self._each_axis(self._place)))

    def _each_axis(self, function: Callable[[int | None], Any]) -> Settings:
        return jax.tree.map(function, self._AXES, is_leaf=lambda axis: axis is None)

    def _function(self) -> Callable[..., Any]:
        target, capacity, axes = self.problem.target, self.capacity, self._AXES

        def advance(arguments: Any, chains: Chain, settings: Settings, steps: Any) -> Any:
            def one(chain: Chain, settings: Settings) -> Any:
                return kernel.advance_masked(target(arguments), chain, settings, steps, capacity)

            return jax.vmap(one, (0, axes))(chains, settings)

        return advance

    def lowered(self, settings: Sequence[Settings], platform: str | None = None) -> Any:
        function = self._function()
        operands = (self._arguments, *self._operands(settings), np.int32(1))
        if self._mesh is None:
            return executables.lower(function, operands, self.problem.device, platform)
        whole, split = _specification(None), _specification(0)
        inputs = (whole, split, self._each_axis(_specification), whole)
        function = jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=split, check_vma=False
        )
        return jax.jit(function, keep_unused=True).lower(*operands)

    def advance(self, settings: Sequence[Settings], sink: Sink, tick: Callable[[], None]) -> None:
        until, count = np.array([settings[row].until for row in self._rows]), len(self.chains)
        with self.problem.precision.scope():
            chains, shared = self._operands(settings)
            while not _resting(chains, until).all():
                before, started = np.asarray(chains.draws), time.perf_counter()
                # Steps after the last chain has come to rest are wasted, so aim a little short.
                wanted = min((until - before).max(), self.capacity)
                steps = int(np.clip(0.8 * wanted * self._steps_per_draw, 1, self._pace.steps))
                chains, record = self._program(self._arguments, chains, shared, np.int32(steps))
                made = np.asarray(chains.draws) - before
                if steps == self._pace.steps:
                    self._pace.observe(time.perf_counter() - started)
                slowest = made[(until - before).argmax()]
                guess = steps / slowest if slowest else self._steps_per_draw * 1.5
                self._steps_per_draw = min(guess, 2.0**30)
                if made.any():
                    record = jax.device_get(record)
                    for number in np.flatnonzero(made[:count]).tolist():
                        sink(number, _part(record, (number, slice(made[number]))))
                tick()
        chains = jax.device_get(chains)
        self.chains = [_part(chains, (number, ...)) for number in range(count)]


def _specification(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec("chain")


def _part[T](tree: T, index: tuple[Any, ...]) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)
