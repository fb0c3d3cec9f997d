"""The root of a number that has underflowed to zero is given a gradient of zero.

A Hilbert-space Gaussian process takes the root of a spectral density, which underflows at high
frequencies once the length scale is long. The gradient would be infinity times zero there, and
chains would stop at that length scale as at a wall.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import walk
from pytensor.scalar.math import Ive
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape

from leapjet.model.passes.sweeps import Outputs, swept
from leapjet.model.patterns import REARRANGING, is_data, is_elementwise, number, operation


def with_guards(outputs: Outputs) -> Outputs:
    """Guard every such root, and leave its value as it is."""
    return swept(outputs, guard_roots)


@node_rewriter([pt.sqrt, pt.pow])
def guard_roots(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Give a safe argument to a square root whose own may underflow."""
    argument, *exponent = node.inputs
    if any(number(each) != 0.5 for each in exponent) or not _may_underflow(argument):
        return None
    is_zero = pt.eq(argument, 0)
    root = pt.switch(is_zero, 0, pt.sqrt(pt.switch(is_zero, 1, argument)))
    if is_elementwise(argument, ps.Exp):
        root = pt.exp(argument.owner.inputs[0] / 2)
    return [root.astype(node.outputs[0].type.dtype)]


def _may_underflow(argument: Variable) -> bool:
    """The exponential of a value variable, which is how a scale is sampled, does not count."""

    def sources(variable: Variable) -> list[Variable]:
        if is_elementwise(variable, (ps.Mul, ps.Add, ps.TrueDiv)):
            return variable.owner.inputs
        passes_on = isinstance(operation(variable), (*REARRANGING, Reshape, Sum))
        return variable.owner.inputs[:1] if passes_on else []

    return any(
        is_elementwise(each, (ps.Exp, Ive)) and each.owner.inputs[-1].owner and not is_data(each)
        for each in walk([argument], sources)
    )
