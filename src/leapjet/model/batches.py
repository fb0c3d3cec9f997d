"""Map a graph over many draws, in batches that keep to a memory budget."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.backend.devices import usable_cores
from leapjet.backend.upstream.jax import WIDE_VECTORS
from leapjet.lowering.boundary import as_threefry
from leapjet.lowering.program import BoundFunction

BUDGET_BYTES = 128 * 2**20
# On a CPU, what a batch stores should still be in the cache when it is read again. This counts all
# that it computes, of which fusion stores about a fifth. With less, the cost of a call shows.
CACHE_BYTES = 32 * 2**20
# The size of a batch depends on the graph alone, so that another number of draws compiles nothing.
LARGEST_BATCH = 500
# Calls back to Python gain nothing from a batch, and the padding of the last one costs time.
LARGEST_PYTHON_BATCH = 10


class Batches:
    """This evaluates a bound program at many draws, `size` of them in each call.

    The traced inputs of `bound` are one draw's values, followed by any number of RNGs.
    """

    def __init__(self, bound: BoundFunction, device: jax.Device) -> None:
        self.bound, self._device = bound, device
        trace = bound.trace
        forms = [form for form in trace.signature if form is not None]
        self._forms = [f for f in forms if not jax.dtypes.issubdtype(f.dtype, jax.dtypes.prng_key)]
        self._streams = len(forms) - len(self._forms)
        entries = trace.cost + sum(form.size for form in (*self._forms, *trace.outputs))
        draw_bytes = 8 * max(entries, 1)
        room = BUDGET_BYTES
        if device.platform == "cpu":
            # Each batch reads all the data, which only as much work of its own repays.
            data_bytes = sum(argument.nbytes for argument in bound.arguments)
            room = min(max(CACHE_BYTES, 2 * data_bytes), BUDGET_BYTES // 2)
        largest = LARGEST_PYTHON_BATCH if trace.callbacks else LARGEST_BATCH
        self.size = max(min(room // draw_bytes, largest), 1)

    def _threads(self) -> int:
        # A user's Python function need not be safe to call from two threads.
        if self.bound.trace.callbacks or self._device.platform != "cpu":
            return 1
        used = self.compile().memory_analysis()
        assert used is not None
        rows = 8 * self.size * sum(form.size for form in self._forms)
        # The rows are gathered on the host, and copied to the device.
        each = used.temp_size_in_bytes + used.output_size_in_bytes + 2 * rows
        return max(min(usable_cores(), BUDGET_BYTES // max(each, 1)), 1)

    def lowered(self, platform: str | None = None) -> Lowered:
        """Lower the program for one batch, for the device or for another platform."""
        bound, size = self.bound, self.size
        call = bound.trace.call

        def batch(arguments: list[jax.Array], words: jax.Array, *values: jax.Array) -> Any:
            def one(words: jax.Array, *values: jax.Array) -> Any:
                return call(arguments, *values, *map(as_threefry, words))

            return jax.vmap(one)(words, *values)

        operands = (
            bound.arguments,
            jax.ShapeDtypeStruct((size, self._streams, 2), np.uint32),
            *(jax.ShapeDtypeStruct((size, *form.shape), form.dtype) for form in self._forms),
        )
        with bound.precision.scope():
            return executables.lower(batch, operands, self._device, platform)

    def compile(self) -> Compiled:
        """Return the executable for one batch."""
        key = ExecutableKey("batch", (self._device,), self.size)
        # Batches are long loops of arithmetic, which gain a third from a CPU's widest vectors.
        with self.bound.precision.scope():
            return self.bound.trace.executables.get(key, self.lowered, WIDE_VECTORS)

    def _words(self, seed: np.ndarray, start: int) -> np.ndarray:
        """Make a key for each stream of each draw, from the draw's number and not its batch."""
        if not self._streams:
            return np.zeros((self.size, 0, 2), np.uint32)
        source = np.random.PCG64(seed).advance(start * self._streams)
        words = source.random_raw(self.size * self._streams).view(np.uint32)
        return words.reshape(self.size, self._streams, 2)

    def fill(
        self,
        results: Sequence[np.ndarray],
        values: Sequence[np.ndarray],
        shape: tuple[int, ...],
        seed: np.ndarray,
        first: int = 0,
    ) -> Generator[np.ndarray]:
        """Write the outputs into `results`. After each batch, in order, give its draws' faults.

        The leading axes of `values` and of `results`, which must be contiguous, are `shape`.
        Draws are numbered from `first`. Each takes the same place in its batch however they are
        split over calls, so that not even its rounding depends on that.
        """
        count = math.prod(shape)
        if count == 0:
            return
        program, arguments = self.compile(), self.bound.on(self._device)
        flat = [result.reshape(count, *result.shape[len(shape) :]) for result in results]

        def run(start: int) -> np.ndarray:
            own = slice(max(-start, 0), min(self.size, count - start))
            numbers = np.arange(start, start + self.size).clip(0, count - 1)
            places = np.unravel_index(numbers, shape)
            rows = [
                np.asarray(v[places], f.dtype) for v, f in zip(values, self._forms, strict=True)
            ]
            with self.bound.precision.scope():
                outputs, faults = program(arguments, self._words(seed, first + start), *rows)
                for result, output in zip(flat, outputs, strict=True):
                    result[start + own.start : start + own.stop] = np.asarray(output)[own]
            return (np.zeros(self.size, np.int32) if faults is None else np.asarray(faults))[own]

        threads = self._threads() if count > self.size else 1
        yield from _in_order(run, range(-(first % self.size), count, self.size), threads)

    def whole(
        self, values: Sequence[np.ndarray], shape: tuple[int, ...], seed: np.ndarray, first: int = 0
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the outputs and the faults for values whose leading axes are `shape`."""
        results = [np.empty(shape + form.shape, form.dtype) for form in self.bound.trace.outputs]
        batches = self.fill(results, values, shape, seed, first)
        faults = np.concatenate([np.zeros(0, np.int32), *batches])
        return results, faults.reshape(shape)


def _in_order[T](function: Callable[[int], T], items: Iterable[int], threads: int) -> Iterator[T]:
    """Map on threads, in order. An error or Ctrl-C waits only for the calls that are under way."""
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "leapjet")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
