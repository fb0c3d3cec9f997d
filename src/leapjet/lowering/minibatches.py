"""A random batch of rows is taken from shared data on the host, and only the batch moves on.

Shared data may have been changed in place, so a program must compare all of it at each call. For a
batch of 256 rows out of 200,000, that would be nearly all the work.
"""

from collections.abc import Sequence
from typing import Any

import jax
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from leapjet.backend.precision import Precision
from leapjet.lowering import host
from leapjet.lowering.boundary import OnDevice, is_rng


def random_batches(graph: FunctionGraph, traced: Sequence[bool]) -> list[Variable]:
    """List what is indexed out of data by a draw that depends on nothing but data."""
    changing = {v for v, is_traced in zip(graph.inputs, traced, strict=True) if is_traced}
    return [
        node.outputs[0]
        for node in graph.toposort()
        if isinstance(node.op, AdvancedSubtensor)
        and node.inputs[0] in graph.inputs
        and node.inputs[0] not in changing
        and (reached := changing.intersection(ancestors(node.inputs)))
        and all(map(is_rng, reached))
    ]


class InBatches:
    """An instance is called like an `OnDevice`, and first takes the batches on the host."""

    def __init__(
        self,
        graph: FunctionGraph,
        traced: Sequence[bool],
        batches: Sequence[Variable],
        precision: Precision,
        device: jax.Device,
    ) -> None:
        self._graph, behind = graph, set(ancestors(batches))
        self._nodes = [
            node
            for node in graph.toposort()
            if not behind.isdisjoint(node.outputs)
            or (isinstance(node.op, Shape | Shape_i) and node.inputs[0] in behind)
        ]
        known = {*graph.inputs, *(output for node in self._nodes for output in node.outputs)}
        self._results = [output for output in graph.outputs if output not in known]
        self._operands = [v for v in ancestors(self._results, known) if v in known]
        changing = {v for v, is_traced in zip(graph.inputs, traced, strict=True) if is_traced}
        for node in self._nodes:
            if not changing.isdisjoint(node.inputs) and not isinstance(node.op, Shape | Shape_i):
                changing.update(node.outputs)
        rest = FunctionGraph(self._operands, self._results, clone=True)
        self._rest = OnDevice(rest, [v in changing for v in self._operands], precision, device)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        found = dict(zip(self._graph.inputs, values, strict=True))
        for node in self._nodes:
            inputs = (v.data if isinstance(v, Constant) else found[v] for v in node.inputs)
            found.update(zip(node.outputs, host.perform(node, *inputs), strict=True))
        results = self._rest([found[operand] for operand in self._operands])
        found.update(zip(self._results, results, strict=True))
        return [found[output] for output in self._graph.outputs]
