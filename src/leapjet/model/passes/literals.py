"""Arithmetic on constants is done in float64, wherever its result is used in float64.

PyTensor 3.3 takes a literal such as 2.0 for a float32, and so folds `sqrt(2.0)` to seven digits.
Any version does that to arrays which the user holds in float32.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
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
    constant: set[Variable] = set()

    def wide(variable: Variable) -> Variable:
        if isinstance(variable, Constant):
            return pt.constant(variable.data.astype("float64"), variable.name)
        return twins[variable] if variable in twins else variable.astype("float64")

    for node in toposort(outputs):
        result, inputs = node.outputs[0], node.inputs
        is_entrywise = isinstance(node.op, Elemwise) and not is_elementwise(result, ps.Cast)
        is_padding, is_rounded = isinstance(node.op, DimShuffle), any(v in twins for v in inputs)
        if (is_entrywise or is_padding) and all(
            v in constant or isinstance(v, Constant) for v in inputs
        ):
            constant.add(result)
            if result.dtype in _NARROW and (is_entrywise or is_rounded):
                twins[result] = node.op(*map(wide, inputs))
                continue
        if is_entrywise and is_rounded and result.dtype == "float64":
            done[result] = node.op(*(twins.get(v, done.get(v, v)) for v in inputs))
        else:
            rebuild(node, done)
    return [done.get(output, output) for output in outputs]
