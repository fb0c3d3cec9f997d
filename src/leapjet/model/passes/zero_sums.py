"""PyMC's check that a value sums to zero is given a tolerance that single precision can meet.

PyMC chooses the tolerance by the dtype that the graph declares, which need not be the device's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i

from leapjet.backend.upstream.pymc import ZERO_SUM_CHECK
from leapjet.lowering.registry import raw_rule
from leapjet.lowering.values import Value, is_traced
from leapjet.lowering.walk import Walk

# Of the sum of magnitudes: about 30 roundings of float32.
TOLERANCE = 4e-6


class BeyondRounding(Op):
    """Take sums and the array that was summed, and set to 0 the sums that rounding explains."""

    __props__ = ()

    def make_node(self, sums: Variable, array: Variable) -> Apply:
        """Declare a result of the same type as the sums."""
        return Apply(self, [sums, array], [sums.type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Copy the sums, since the host computes in the precision that PyMC expects."""
        outputs[0][0] = inputs[0].copy()


@raw_rule(BeyondRounding)
def beyond_rounding(walk: Walk, node: Apply, sums: Value, array: Value) -> Value:
    """Set to 0 the sums that are within single precision's rounding of it."""
    if walk.precision.is_full or not is_traced(sums):
        return sums
    return jnp.where(abs(sums) <= TOLERANCE * abs(walk.array(array)).sum(), 0, sums)


def with_tolerant_checks(terms: Sequence[Variable]) -> list[Variable]:
    """Make each check of a zero sum in the terms allow for the device's rounding."""
    replacements = {}
    for node in toposort(terms):
        if isinstance(node.op, CheckParameterValue) and node.op.msg == ZERO_SUM_CHECK:
            for condition in node.inputs[1:]:
                sums = {v: BeyondRounding()(v, *v.owner.inputs) for v in _nearest_sums(condition)}
                if sums:
                    replacements[condition] = graph_replace(condition, sums)
    return graph_replace(list(terms), replacements) if replacements else list(terms)


def _nearest_sums(variable: Variable) -> Iterator[Variable]:
    node = variable.owner
    if node and isinstance(node.op, Sum):
        yield variable
    elif node and not isinstance(node.op, Shape | Shape_i | BeyondRounding):
        for operand in node.inputs:
            yield from _nearest_sums(operand)
