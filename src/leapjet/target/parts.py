"""Split the rows of the likelihood at random into parts, and differentiate each part alone.

A row is one entry of the log density of an observed variable, or of a potential.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array, lax
from jax.stages import Compiled, Lowered
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.tensor.math import Sum

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.lowering.program import BoundFunction
from leapjet.model import pipeline
from leapjet.model.density import gradients
from leapjet.model.graphs import ModelGraphs
from leapjet.model.patterns import addends, operation
from leapjet.target.target import BATCH_ENTRIES, Target

PARTS = 8


class RandomParts(Op):
    """Give each entry of an array of some shape the number of a part. The parts are equal."""

    __props__ = ("seed",)

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def make_node(self, *lengths: Variable) -> Apply:
        """Declare small integers, with an axis for each length."""
        return Apply(self, list(lengths), [pt.tensor(dtype="int8", shape=[None] * len(lengths))])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that the numbers have no gradient."""
        return [[False] for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Deal the entries out in a random order, which is the same at every call."""
        shape = tuple(map(int, inputs))
        order = np.random.default_rng(self.seed).permutation(np.prod(shape, dtype=int))
        outputs[0][0] = np.asarray(((order + self.seed) % PARTS).astype(np.int8).reshape(shape))


class PartGradients:
    """An instance gives the gradient of each part's log likelihood, without the prior."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """Evaluate rows of positions, and return (position, part, coordinate)."""
        program, arguments = self.compiled(), self._bound.on(self._target.device)
        with self._target.precision.scope():
            return np.array([program(arguments, position) for position in positions])

    def compiled(self) -> Compiled:
        """Compile the program, unless that has been done."""
        key = ExecutableKey("parts", (self._target.device,))
        with self._target.precision.scope():
            return self._bound.trace.executables.get(key, self._lowered)

    @cached_property
    def _bound(self) -> BoundFunction:
        target, graphs = self._target, self._target.graphs
        graph = graphs.cached("parts", partial(_graph, graphs))
        forms = [*target.coordinates.forms, jax.ShapeDtypeStruct((), np.int8)]
        return target.data.bind(graphs.program(graph, target.precision), forms)

    def _lowered(self) -> Lowered:
        trace, coordinates = self._bound.trace, self._target.coordinates
        # Parts that are evaluated together share all work but the last steps of the gradient.
        together = PARTS if PARTS * trace.cost <= BATCH_ENTRIES else 1

        def of_parts(arguments: Any, position: Array) -> Array:
            def of(part: Array) -> Array:
                slopes, _ = trace.call(arguments, *coordinates.to_model(position, ()), part)
                return jnp.concatenate([jnp.ravel(slope) for slope in slopes])

            return lax.map(of, jnp.arange(PARTS, dtype=np.int8), batch_size=together)

        operands = (self._bound.arguments, jax.ShapeDtypeStruct((coordinates.size,), float))
        return executables.lower(of_parts, operands, self._target.device)


def _graph(graphs: ModelGraphs) -> FunctionGraph:
    """Build the graph from the value variables and the number of a part to its gradients."""
    part, free = pt.scalar("part", dtype="int8"), set(graphs.model.free_RVs)
    terms = [term for owner, term in graphs.terms().items() if owner not in free]
    total = pt.constant(0.0, dtype="float64")
    for seed, rows in enumerate(rows for term in terms for rows in _rows(term)):
        numbers = pt.specify_shape(RandomParts(seed)(*rows.shape), rows.type.shape)
        total += pt.switch(pt.eq(numbers, part), rows, 0).sum()
    inputs, name = [*graphs.value_vars, part], ("parts", len(graphs.continuous))
    purpose = graphs.purpose(kinds=pipeline.DENSITY, name=name)
    return pipeline.prepare(inputs, [total], purpose, lambda passed: gradients(graphs, *passed))


def _rows(term: Variable) -> Iterator[Variable]:
    """Find the arrays whose entries add up to a term, which a user may have summed already."""
    for addend in addends(term) if term.ndim == 0 else [term]:
        if isinstance(operation(addend), Sum) and addend.ndim == 0:
            yield from _rows(addend.owner.inputs[0])
        else:
            yield addend
