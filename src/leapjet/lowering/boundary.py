"""Call a graph as PyTensor calls one, with NumPy values and generators both in and out."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.stages import Lowered
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.scalar import ScalarType
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.random.type import RandomType

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.backend.precision import FLOAT64, Precision
from leapjet.lowering.host import as_host
from leapjet.lowering.program import BoundFunction, Program
from leapjet.lowering.rules.draws import key_data
from leapjet.lowering.walk import Walk


def is_rng(variable: Variable) -> bool:
    """Tell whether a variable stands for a random number generator."""
    return isinstance(variable.type, RandomType)


def on_host(graph: FunctionGraph, values: Sequence[Any]) -> list[Any]:
    """Evaluate a graph in NumPy, and return its outputs in their declared types."""
    with FLOAT64.scope():
        results = Walk().run(graph, [*map(as_host, graph.inputs, values)])
    return [*map(_declared, graph.outputs, results)]


class OnDevice:
    """An instance evaluates a graph on a device whenever it is called with the inputs' values.

    The inputs marked `traced` go to the device at each call. The others count as data.
    """

    def __init__(
        self, graph: FunctionGraph, traced: Sequence[bool], precision: Precision, device: jax.Device
    ) -> None:
        self._graph = graph
        self._traced = traced
        self._device = device
        self._program = Program(graph, precision)
        self._key_form = jax.eval_shape(as_threefry, np.zeros(2, np.uint32))

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        precision = self._program.precision
        inputs = list(values)
        operands = []
        generators = {}
        for i in np.flatnonzero(self._traced).tolist():
            variable = self._graph.inputs[i]
            if is_rng(variable):
                operand, inputs[i] = key_data(values[i]), self._key_form
                generators[operand.tobytes()] = values[i]
            else:
                operand = np.asarray(values[i], precision.dtype(variable.type.dtype))
                inputs[i] = jax.ShapeDtypeStruct(operand.shape, operand.dtype)
            operands.append(operand)
        bound = self._program.bind(inputs)
        with precision.scope():
            results, fault = self._executable(bound, operands)(bound.on(self._device), *operands)
        bound.trace.raise_for(fault)
        return [
            _generator(np.asarray(result), generators) if is_rng(v) else _declared(v, result)
            for v, result in zip(self._graph.outputs, results, strict=True)
        ]

    def _executable(
        self, bound: BoundFunction, operands: Sequence[np.ndarray]
    ) -> jax.stages.Compiled:
        graph, trace = self._graph, bound.trace
        random = [is_rng(v) for v, t in zip(graph.inputs, self._traced, strict=True) if t]

        def call(arguments: Any, *operands: jax.Array) -> Any:
            given = [as_threefry(o) if r else o for o, r in zip(operands, random, strict=True)]
            results, fault = trace.call(arguments, *given)
            pairs = zip(graph.outputs, results, strict=True)
            return [jax.random.key_data(r) if is_rng(v) else r for v, r in pairs], fault

        def lower() -> Lowered:
            return executables.lower(call, (bound.arguments, *operands), self._device)

        return trace.executables.get(ExecutableKey("function", (self._device,)), lower)


def as_threefry(words: Any) -> jax.Array:
    """Make a Threefry key of two words, whichever kind JAX is configured to prefer."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _generator(words: np.ndarray, given: dict[bytes, np.random.Generator]) -> np.random.Generator:
    """Turn a key back into a generator. One that nothing has drawn from keeps its state."""
    unused = given.get(words.tobytes())
    return np.random.default_rng(words) if unused is None else copy.deepcopy(unused)


def _declared(variable: Variable, value: Any) -> Any:
    """Copy a value into the type that the graph declares, so that the caller may change it."""
    kind = variable.type
    if isinstance(kind, SparseTensorType):
        matrix = value if scipy.sparse.issparse(value) else np.asarray(value)
        return kind.format_cls[kind.format](matrix, dtype=kind.dtype, copy=True)
    if not hasattr(kind, "dtype"):
        return copy.deepcopy(value)
    array = np.array(value, kind.dtype)
    return array[()] if isinstance(kind, ScalarType) else array
