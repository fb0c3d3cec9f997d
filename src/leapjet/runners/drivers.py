"""Two ways to run a kernel in chunks from the host: a thread for each chain, and `vmap`."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.stages import Compiled, Lowered

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.backend.upstream.jax import lowered_once
from leapjet.config import SampleConfig
from leapjet.inference.arrays import AnyArray
from leapjet.inference.chain import STEPS_PER_ROUND
from leapjet.inference.draws import Draws
from leapjet.inference.kernel import SETTINGS_AXES, Kernel, KernelSettings, KernelState
from leapjet.options.running import CHUNKS
from leapjet.target.target import Target, TargetArguments


class Segment(NamedTuple):
    """A request to advance the chains of one fit until they rest."""

    chains: list[Any]
    """The kernel's states, which the driver replaces in place."""
    settings: Sequence[KernelSettings]
    sink: Callable[[int, Draws], None]
    """Takes a chain's number and its next draws. It may be called from any thread."""
    other_programs: Sequence[Callable[[], object]] = ()
    """Each compiles a program that the fit will need, and is called while the kernel compiles."""


class Pace:
    """The number of steps that should fill a chunk, learnt from the chunks so far."""

    def __init__(self, cost: int, unknowns: int = 0) -> None:
        self._seconds = max(CHUNKS.seconds, CHUNKS.seconds_per_unknown * unknowns)
        self.steps = int(np.clip(self._seconds * 1e8 / (cost + 1000), 1, 10_000))

    def observe(self, seconds: float) -> None:
        """Learn from the duration of a chunk that used all its steps."""
        factor = min(self._seconds / max(seconds, 1e-9), 4)
        self.steps = int(np.clip(self.steps * factor, 1, 10**7))


class Driver(ABC):
    """Compiles a kernel for a target, and runs it."""

    def __init__(self, kernel: Kernel[Any], target: Target, config: SampleConfig) -> None:
        self._kernel, self._target, self._config = kernel, target, config
        self._unknowns = sum(math.prod(form.shape) for form in target.coordinates.forms)
        fitting = CHUNKS.record_entries // max(self._unknowns, 1)
        self._capacity = min(max(fitting, CHUNKS.least_recorded_draws), CHUNKS.most_recorded_draws)
        self._program: Compiled | None = None

    @abstractmethod
    def lowered(self, example: Segment, platform: str | None = None) -> Lowered:
        """Lower the kernel, for the target's device or for another platform."""

    @abstractmethod
    def advance(self, segments: Mapping[int, Segment]) -> Generator[None]:
        """Run the chains of each numbered fit until they rest, and yield now and then meanwhile.

        Closing the iterator stops them.
        """

    def _advance_chain(
        self, masked: bool, arguments: TargetArguments, *operands: Any
    ) -> tuple[KernelState, Draws]:
        chain, settings, steps = operands
        functions = self._target.code.functions(arguments)
        return self._kernel.advance(functions, chain, settings, steps, self._capacity, masked)

    def _compiled(self, example: Segment, chains: int | None) -> Compiled:
        if self._program is None:
            target = self._target
            leaves = jax.tree.leaves((target.arguments, example.chains[0], example.settings[0]))
            forms = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            details = (target.code.key, self._kernel, chains, forms)
            key = ExecutableKey(type(self).__name__, self._config.devices, details)

            def lower() -> Lowered:
                # Lowering holds the interpreter and compiling does not, so the kernel goes first.
                lowered = self.lowered(example)
                for program in example.other_programs:
                    pool.submit(program)
                return lowered

            with ThreadPoolExecutor(1, "leapjet-compile") as pool, target.precision.scope():
                self._program = target.executables.get(key, lower)
        return self._program


class Threaded(Driver):
    """Runs the chains of one fit on threads, with real branches. Compiled calls release the GIL."""

    def __init__(self, kernel: Kernel[Any], target: Target, config: SampleConfig) -> None:
        super().__init__(kernel, target, config)
        self._paces = [Pace(target.cost, self._unknowns) for _ in range(config.chains)]

    def lowered(self, example: Segment, platform: str | None = None) -> Lowered:
        """Lower the kernel for one chain. All chains share that program."""
        operands = (self._target.arguments, example.chains[0], example.settings[0], np.int32(1))
        function = partial(self._advance_chain, False)
        return executables.lower(function, operands, self._target.device, platform)

    def advance(self, segments: Mapping[int, Segment]) -> Generator[None]:
        """Run the chains a chunk at a time. With a single thread, it is the calling one."""
        (segment,) = segments.values()
        program = self._compiled(segment, None)
        until = segment.settings[0].until
        segment = segment._replace(settings=self._placed(segment.settings))
        waiting = {i: int(c.draws) for i, c in enumerate(segment.chains) if c.has_work(until, np)}
        lock, stop = threading.Lock(), threading.Event()

        def chunks() -> Iterator[None]:
            """The chain furthest behind goes next, so all have about as many draws at any time."""
            while not stop.is_set():
                with lock:
                    if not waiting:
                        return
                    number = min(waiting, key=waiting.__getitem__)
                    del waiting[number]
                self._chunk(program, segment, number)
                if segment.chains[number].has_work(until, np):
                    with lock:
                        waiting[number] = int(segment.chains[number].draws)
                yield

        threads = self._config.threads
        if threads == 1:
            yield from chunks()
            return
        with ThreadPoolExecutor(threads, "leapjet-chain") as pool:
            try:
                running = {pool.submit(lambda: list(chunks())) for _ in range(threads)}
                while running:
                    done, running = wait(running, CHUNKS.seconds / 2, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    yield
            finally:
                stop.set()

    def _placed(self, settings: Sequence[KernelSettings]) -> list[KernelSettings]:
        """Copy the directions, which all chains share, to the device once."""
        matrices = [each.inverse_mass_matrix for each in settings]
        with self._target.precision.scope():
            directions = jax.device_put(matrices[0].directions, self._target.device)
        return [
            each._replace(inverse_mass_matrix=matrix._replace(directions=directions))
            for each, matrix in zip(settings, matrices, strict=True)
        ]

    def _chunk(self, program: Compiled, segment: Segment, number: int) -> None:
        settings, pace = segment.settings[number], self._paces[number]
        before = int(segment.chains[number].draws)
        started = time.perf_counter()
        with self._target.precision.scope():
            chain, draws = program(
                self._target.arguments, segment.chains[number], settings, np.int32(pace.steps)
            )
        made = int(chain.draws) - before
        if made < min(self._capacity, int(settings.until) - before):
            pace.observe(time.perf_counter() - started)
        segment.chains[number] = chain
        segment.sink(number, jax.tree.map(lambda rows: np.asarray(rows)[:made], draws))


class Vectorised(Driver):
    """Runs all chains of one fit in one program, under masks, on one device or several."""

    def __init__(
        self, kernel: Kernel[Any], target: Target, config: SampleConfig, fits: int = 1
    ) -> None:
        super().__init__(kernel, target, config)
        chains = config.chains * fits
        self._capacity = max(min(self._capacity, 256, 64 * self._capacity // chains), 1)
        self._pace = Pace(target.cost * chains)
        self._steps_per_draw = 1.0
        devices = len(config.devices)
        self._mesh = Mesh(list(config.devices), ("chain",)) if devices > 1 else None
        # Devices take equal shares, so copies of chains make up the number.
        self._rows = [row % chains for row in range(math.ceil(chains / devices) * devices)]
        with target.precision.scope():
            self._arguments = jax.device_put(target.arguments, self._place(None))

    def lowered(self, example: Segment, platform: str | None = None) -> Lowered:
        """Lower the kernel under a `vmap` over chains, which several devices share out."""
        operands = (self._arguments, *self._operands(example), np.int32(1))
        if self._mesh is None:
            return executables.lower(self._advance_all, operands, self._target.device, platform)
        whole, split = _specification(None), _specification(0)
        inputs = (whole, split, _for_each_setting(_specification), whole)
        function = jax.shard_map(
            self._advance_all, mesh=self._mesh, in_specs=inputs, out_specs=split, check_vma=False
        )
        return lowered_once(jax.jit(function, keep_unused=True).trace(*operands))

    def advance(self, segments: Mapping[int, Segment]) -> Generator[None]:
        """Call the program until every chain rests, and yield after each call."""
        (segment,) = segments.values()
        count = len(segment.chains)
        program = self._compiled(segment, count)
        until = np.array([segment.settings[row].until for row in self._rows])
        with self._target.precision.scope():
            chains, settings = self._operands(segment)
        while chains.has_work(until, np).any():
            before = np.asarray(chains.draws)
            # Steps after the last chain has come to rest are wasted, so aim a little short.
            wanted = min((until - before).max(), self._capacity)
            steps = int(np.clip(0.8 * wanted * self._steps_per_draw, 1, self._pace.steps))
            steps += -steps % STEPS_PER_ROUND
            started = time.perf_counter()
            with self._target.precision.scope():
                chains, draws = program(self._arguments, chains, settings, np.int32(steps))
            made = np.asarray(chains.draws) - before
            if steps >= self._pace.steps:
                self._pace.observe(time.perf_counter() - started)
            slowest = made[(until - before).argmax()]
            guess = steps / slowest if slowest else self._steps_per_draw * 1.5
            self._steps_per_draw = min(guess, 2.0**30)
            draws = jax.device_get(draws) if made.any() else draws
            for number in np.flatnonzero(made[:count]).tolist():
                segment.sink(number, _part(draws, (number, slice(made[number]))))
            yield
        chains = jax.device_get(chains)
        segment.chains[:] = [_part(chains, (number, ...)) for number in range(count)]

    def _advance_all(self, *operands: Any) -> tuple[KernelState, Draws]:
        axes = (None, 0, SETTINGS_AXES, None)
        return jax.vmap(partial(self._advance_chain, True), axes)(*operands)

    def _joined_settings(self, settings: Sequence[KernelSettings]) -> KernelSettings:
        def join(axis: int | None, *each: AnyArray) -> AnyArray:
            return each[0] if axis is None else np.stack(each)

        return _for_each_setting(join, *settings)

    def _operands(self, segment: Segment) -> tuple[KernelState, KernelSettings]:
        chains = _stacked([segment.chains[row] for row in self._rows])
        settings = self._joined_settings([segment.settings[row] for row in self._rows])
        return jax.device_put((chains, settings), (self._place(0), _for_each_setting(self._place)))

    def _place(self, axis: int | None) -> jax.Device | Sharding:
        if self._mesh is None:
            return self._target.device
        return NamedSharding(self._mesh, _specification(axis))


class Stacked(Vectorised):
    """Runs several fits of the same code on different data, as one more `vmap`."""

    def __init__(
        self, kernel: Kernel[Any], targets: Sequence[Target], config: SampleConfig
    ) -> None:
        super().__init__(kernel, targets[0], config, len(targets))
        self._fits = len(targets)
        with self._target.precision.scope():
            arguments = _stacked([target.arguments for target in targets])
            self._arguments = jax.device_put(arguments, self._target.device)

    def advance(self, segments: Mapping[int, Segment]) -> Generator[None]:
        """Run the chains of all these fits as if they belonged to one."""
        count = self._config.chains
        # The place of a fit that has ended is taken by a copy of another, which makes no draws.
        example = next(iter(segments.values()))
        idle = example._replace(settings=[s._replace(until=np.int32(0)) for s in example.settings])
        parts = [segments.get(number, idle) for number in range(self._fits)]
        whole = Segment(
            [chain for part in parts for chain in part.chains],
            [settings for part in parts for settings in part.settings],
            lambda row, draws: parts[row // count].sink(row % count, draws),
            example.other_programs,
        )
        yield from super().advance({0: whole})
        for number, segment in segments.items():
            segment.chains[:] = whole.chains[number * count : (number + 1) * count]

    def _advance_all(self, *operands: Any) -> tuple[KernelState, Draws]:
        arguments, chains, settings, steps = operands
        lead = (self._fits, self._config.chains)
        by_fit = jax.tree.map(lambda leaf: leaf.reshape(lead + leaf.shape[1:]), chains)
        results = jax.vmap(super()._advance_all, (0, 0, 0, None))(
            arguments, by_fit, settings, steps
        )
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), results)

    def _joined_settings(self, settings: Sequence[KernelSettings]) -> KernelSettings:
        join, count = super()._joined_settings, self._config.chains
        return _stacked([join(settings[i : i + count]) for i in range(0, len(settings), count)])


def _specification(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec("chain")


def _for_each_setting(function: Callable[..., Any], *others: KernelSettings) -> KernelSettings:
    return jax.tree.map(function, SETTINGS_AXES, *others, is_leaf=lambda axis: axis is None)


def _stacked[T](trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _part[T](tree: T, index: tuple[Any, ...]) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)
