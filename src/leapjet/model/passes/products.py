"""A cumulative product is given its gradient where a factor is exactly zero.

PyTensor divides by each factor. In stick-breaking one is zero as soon as a share rounds to 1, which
a probit's does at 8.3, and chains would stop there as at a wall.
"""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.extra_ops import CumOp

from leapjet.model.passes.sweeps import Outputs, replaced
from leapjet.model.patterns import is_data, is_real


def with_guards(outputs: Outputs) -> Outputs:
    """Rewrite each cumulative product of unknowns, and leave its value as it is."""
    return replaced(outputs, lambda n: _guarded(n.op, *n.inputs) if _is_product(n) else None)


def _is_product(node: Apply) -> bool:
    is_product = isinstance(node.op, CumOp) and node.op.mode == "mul"
    return is_product and is_real(node.outputs[0]) and not is_data(node.outputs[0])


def _guarded(op: CumOp, factors: Variable) -> Variable:
    """Multiply the other factors first. Only a zero that is the sole one so far has a gradient."""
    is_zero = pt.eq(factors, 0)
    count = pt.cumsum(is_zero.astype("int32"), op.axis)
    zero = pt.cumsum(pt.switch(is_zero, factors, 0), op.axis)
    others = op(pt.switch(is_zero, 1, factors))
    return others * pt.switch(count > 1, 0, zero + pt.eq(count, 0))
