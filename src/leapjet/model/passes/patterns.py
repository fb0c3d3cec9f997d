"""These are the questions that the passes ask of a variable."""

import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import Elemwise


def is_elementwise(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    """Tell whether a scalar Op of this kind computes the variable, entry by entry."""
    op = variable.owner and variable.owner.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, kind)


def is_data(variable: Variable) -> bool:
    """Tell whether it is computed from data and constants alone."""
    return all(isinstance(root, Constant | SharedVariable) for root in graph_inputs([variable]))


def number(variable: Variable) -> float | None:
    """Return the value of a constant that has a single entry."""
    is_number = isinstance(variable, Constant) and variable.data.size == 1
    return variable.data.item() if is_number else None


def addends(variable: Variable) -> list[Variable]:
    """Take a sum of reals apart, through any brackets."""
    if not (is_elementwise(variable, ps.Add) and variable.type.dtype.startswith("float")):
        return [variable]
    return [addend for part in variable.owner.inputs for addend in addends(part)]
