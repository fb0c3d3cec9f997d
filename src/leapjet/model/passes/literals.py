"""Arithmetic on constants is done in float64, wherever its result is used in float64.

PyTensor 3.3 takes a literal such as 2.0 for a float32, and so folds `sqrt(2.0)` to seven digits.
Any version does that to arrays which the user holds in float32.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from leapjet.lowering.copying import rebuild
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import is_elementwise

_NARROW = ("float16", "float32")


def in_double(outputs: Outputs) -> Outputs:
    """Give each narrow result of constants a twin in float64, to use where the type allows."""
    done: dict[Variable, Variable] = {}
    twins: dict[Variable, Variable] = {}
    rounded: set[Variable] = set()

    def twin(variable: Variable) -> Variable:
        if variable not in twins:
            twins[variable] = pt.constant(variable.data.astype("float64"), variable.name)
        return twins[variable]

    for node in toposort(outputs):
        result, inputs = node.outputs[0], node.inputs
        is_entrywise = isinstance(node.op, Elemwise) and not is_elementwise(result, ps.Cast)
        is_constant = all(v in twins or isinstance(v, pt.TensorConstant) for v in inputs)
        if is_constant and is_entrywise and result.dtype in _NARROW:
            twins[result] = node.op(*map(twin, inputs))
            rounded.add(result)
        elif is_constant and isinstance(node.op, DimShuffle) and result.dtype != "float64":
            twins[result] = node.op(twin(inputs[0]))
            rounded.update([result] * (inputs[0] in rounded))
        elif is_entrywise and result.dtype == "float64" and not rounded.isdisjoint(inputs):
            own = [twins[v] if v in rounded else done.get(v, v) for v in inputs]
            done[result] = node.op(*own)
        else:
            rebuild(node, done)
    return [done.get(output, output) for output in outputs]
