"""A graph mapped over many draws, in batches that keep to a memory budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leapjet import executables
from leapjet.lowering.program import Bound

BUDGET_BYTES = 128 * 2**20
# The size of a batch depends on the graph alone, so that another number of draws compiles nothing.
LARGEST_BATCH = 500


class Batches:
    """The traced inputs of `bound` are one draw's values, followed by any number of RNGs."""

    def __init__(self, bound: Bound, device: jax.Device) -> None:
        self.bound, self._device = bound, device
        trace = bound.trace
        forms = [form for form in trace.signature if form is not None]
        self._forms = [f for f in forms if not jax.dtypes.issubdtype(f.dtype, jax.dtypes.prng_key)]
        self._streams = len(forms) - len(self._forms)
        entries = trace.work + sum(form.size for form in (*self._forms, *trace.outputs))
        self.size = int(np.clip(BUDGET_BYTES // (8 * max(entries, 1)), 1, LARGEST_BATCH))

    def compile(self) -> Callable[..., Any]:
        bound, streams, size = self.bound, self._streams, self.size
        call = bound.trace.call

        def batch(arguments: Any, seed: Any, numbers: Any, *values: Any) -> Any:
            def one(number: Any, *values: Any) -> Any:
                # A draw's streams follow from its number, not from its place in a batch.
                key = (
                    jax.random.fold_in(jax.random.wrap_key_data(seed), number) if streams else None
                )
                return call(
                    arguments, *values, *(jax.random.split(key, streams) if streams else ())
                )

            return jax.vmap(one)(numbers, *values)

        key = ("batch", size, self._device)
        if key not in bound.trace.programs:
            stacked = [
                jax.ShapeDtypeStruct((size, *form.shape), form.dtype) for form in self._forms
            ]
            operands = (
                bound.arguments,
                np.zeros(2, np.uint32),
                np.zeros(size, np.uint32),
                *stacked,
            )
            with bound.precision.scope():
                lowered = executables.lower(batch, operands, self._device)
                bound.trace.programs[key] = executables.executable(lowered, self._device)
        return bound.trace.programs[key]

    def each(
        self, values: Sequence[np.ndarray], count: int, seed: np.ndarray
    ) -> Iterator[tuple[slice, list[np.ndarray], np.ndarray]]:
        """For each batch of the `count` draws: its place, its outputs, and each draw's fault."""
        program, arguments = self.compile(), self.bound.on(self._device)
        for start in range(0, count, self.size):
            stop = min(start + self.size, count)
            numbers = np.minimum(np.arange(start, start + self.size, dtype=np.uint32), stop - 1)
            rows = [
                np.asarray(v[numbers], f.dtype) for v, f in zip(values, self._forms, strict=True)
            ]
            with self.bound.precision.scope():
                outputs, faults = jax.device_get(program(arguments, seed, numbers, *rows))
            faults = np.zeros(self.size, np.int32) if faults is None else faults
            yield (
                slice(start, stop),
                [output[: stop - start] for output in outputs],
                faults[: stop - start],
            )

    def whole(
        self, values: Sequence[np.ndarray], shape: tuple[int, ...], seed: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The outputs and faults for values whose leading axes are `shape`."""
        count = math.prod(shape)
        flat = [value.reshape(count, *value.shape[len(shape) :]) for value in values]
        results = [np.empty((count, *form.shape), form.dtype) for form in self.bound.trace.outputs]
        faults = np.zeros(count, np.int32)
        for place, outputs, faults[place] in self.each(flat, count, seed):
            for result, output in zip(results, outputs, strict=True):
                result[place] = output
        return [result.reshape(shape + result.shape[1:]) for result in results], faults.reshape(
            shape
        )
