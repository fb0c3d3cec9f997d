"""The passes and the checks share these ways to read a graph."""

from typing import Any

import pytensor.scalar as ps
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

REARRANGING = (AdvancedSubtensor, Alloc, DimShuffle, SpecifyShape, Subtensor)
"""Every entry that these Ops give is an entry of their first input."""


def operation(variable: Variable) -> Any:
    """Return the Op that computes the variable, or its scalar Op if it is elementwise."""
    op = variable.owner and variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def op_and_inputs(variable: Variable) -> tuple:
    """Give the `operation` that computes a variable, followed by its inputs."""
    return operation(variable), *(variable.owner.inputs if variable.owner else [])


def is_elementwise(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    """Tell whether a scalar Op of this kind computes the variable, entry by entry."""
    op = variable.owner and variable.owner.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, kind)


def is_data(variable: Variable) -> bool:
    """Tell whether it is computed from data and constants alone."""
    return next(explicit_graph_inputs(variable), None) is None


def is_real(variable: Variable) -> bool:
    """Tell whether the variable holds floats."""
    return str(getattr(variable.type, "dtype", "")).startswith("float")


def number(variable: Variable) -> float | None:
    """Return the value of a constant that has a single entry."""
    is_number = isinstance(variable, Constant) and variable.data.size == 1
    return variable.data.item() if is_number else None


def addends(variable: Variable) -> list[Variable]:
    """Take a sum of reals apart, through any brackets."""
    if not (is_elementwise(variable, ps.Add) and is_real(variable)):
        return [variable]
    return [addend for part in variable.owner.inputs for addend in addends(part)]
