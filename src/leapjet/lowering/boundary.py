"""Call a graph as PyTensor calls one, with NumPy values and generators both in and out."""

import copy
from collections.abc import Sequence
from functools import lru_cache, partial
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
from pytensor.tensor.type import TensorType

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
        self._device = device
        self._program = Program(graph, precision, slices=True)
        self._key_form = jax.eval_shape(as_threefry, np.zeros(2, np.uint32))
        # An optimiser's step may take 100 µs, so whatever can be is decided here.
        self._dtypes = {
            i: None if is_rng(variable) else precision.dtype(variable.type.dtype)
            for i, variable in enumerate(graph.inputs)
            if traced[i]
        }
        self._is_random = [*map(is_rng, graph.outputs)]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        inputs = list(values)
        operands = []
        generators = {}
        for i, dtype in self._dtypes.items():
            if dtype is None:
                operand, inputs[i] = key_data(values[i]), self._key_form
                generators[operand.tobytes()] = values[i]
            else:
                operand = np.asarray(values[i], dtype)
                inputs[i] = _form(operand.shape, dtype)
            operands.append(operand)
        bound = self._program.bind(inputs)
        lower = partial(self._lowered, bound, operands)
        with bound.precision.scope():
            program = bound.trace.executables.get(ExecutableKey("function", (self._device,)), lower)
            results, fault = program(bound.on(self._device), *operands)
        bound.trace.raise_for(fault)
        outputs = zip(self._graph.outputs, self._is_random, results, strict=True)
        return [
            _generator(np.asarray(result), generators) if is_random else _declared(v, result)
            for v, is_random, result in outputs
        ]

    def _lowered(self, bound: BoundFunction, operands: Sequence[np.ndarray]) -> Lowered:
        def call(arguments: Any, *operands: jax.Array) -> Any:
            pairs = zip(operands, self._dtypes.values(), strict=True)
            given = [as_threefry(x) if dtype is None else x for x, dtype in pairs]
            results, fault = bound.trace.call(arguments, *given)
            outputs = zip(results, self._is_random, strict=True)
            return [jax.random.key_data(x) if is_key else x for x, is_key in outputs], fault

        return executables.lower(call, (bound.arguments, *operands), self._device)


_form = lru_cache(256)(jax.ShapeDtypeStruct)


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
    if type(kind) is TensorType:
        return np.array(value, kind.dtype)
    if isinstance(kind, SparseTensorType):
        matrix = value if scipy.sparse.issparse(value) else np.asarray(value)
        return kind.format_cls[kind.format](matrix, dtype=kind.dtype, copy=True)
    if not hasattr(kind, "dtype"):
        return copy.deepcopy(value)
    array = np.array(value, kind.dtype)
    return array[()] if isinstance(kind, ScalarType) else array
