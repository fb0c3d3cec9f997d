"""Subtract the data in a residual from each other before any unknown is added to them.

In `arrived - (sent + lag)` on Unix seconds, the inner sum rounds `lag` to the spacing of the
timestamps, in the same way in every row. With many rows that spacing is as wide as the posterior.
`(arrived - sent) - lag` is exact, and its first part is computed only once.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from jax import Array
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import node_rewriter

from leapjet.lowering.registry import rule
from leapjet.model.patterns import is_data, is_elementwise, is_real


class Bracket(Op):
    """Give an array as it is. PyTensor cannot see through this, and so leaves a sum grouped."""

    __props__ = ()

    def make_node(self, array: Variable) -> Apply:
        """Declare an array of the same type."""
        return Apply(self, [array], [array.type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[list]) -> None:
        """Copy the array."""
        outputs[0][0] = inputs[0].copy()


@rule(Bracket)
def bracket(node: Apply, array: Array) -> Array:
    """Pass the array on, since XLA never regroups a sum of floats."""
    return array


@node_rewriter([pt.sub])
def data_first(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Regroup a difference that has data on both of its sides, and unknowns too."""
    (result,) = node.outputs
    if not is_real(result) or is_data(result):
        return None
    known: dict[bool, list[Variable]] = {True: [], False: []}
    unknown = []
    for is_added, part in _signed(result, True):
        if is_data(part):
            known[is_added].append(part.astype(result.dtype))
        else:
            unknown.append((is_added, part))
    if not all(known.values()):
        return None
    total = Bracket()(pt.add(*known[True]) - pt.add(*known[False]))
    for is_added, part in unknown:
        total = total + part if is_added else total - part
    return [total] if result.type.is_super(total.type) else None


def _signed(variable: Variable, is_added: bool) -> Iterator[tuple[bool, Variable]]:
    """Take sums and differences of reals apart, and tell of each part whether it is added."""
    if not (is_real(variable) and is_elementwise(variable, (ps.Add, ps.Sub))) or is_data(variable):
        yield is_added, variable
        return
    *first, last = variable.owner.inputs
    for part in first:
        yield from _signed(part, is_added)
    yield from _signed(last, is_added == is_elementwise(variable, ps.Add))
