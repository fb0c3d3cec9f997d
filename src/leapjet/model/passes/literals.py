"""Arithmetic on constants is done in 64 bits, wherever its result is used in 64 bits.

PyTensor 3.3 takes the literal 2.0 for a float32, and so folds `sqrt(2.0)` to seven digits. It takes
36 for an int8, whose square is then 16. Any version does the like to a user's narrow arrays.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from leapjet.lowering.copying import rebuild
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import is_elementwise, is_real

_NARROW_REALS = ("float16", "float32")
_NARROW_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
_OVERFLOWING = (ps.Add, ps.Sub, ps.Mul, ps.Pow, ps.Sqr, ps.Neg, ps.Abs)


def in_double(outputs: Outputs) -> Outputs:
    """Give each narrow result of constants a twin in 64 bits, to use where the type allows."""
    done: dict[Variable, Variable] = {}
    twins: dict[Variable, Variable] = {}
    constant: set[Variable] = set()
    # These narrow results may have overflowed on the way, which is worse than any rounding.
    suspect: set[Variable] = set()

    def wide(variable: Variable, dtype: str) -> Variable:
        if isinstance(variable, Constant):
            return pt.constant(variable.data.astype(dtype), variable.name, dtype=dtype)
        return twins.get(variable, done.get(variable, variable)).astype(dtype)

    def twin_of(node: Apply, is_entrywise: bool, has_twin: bool) -> Variable | None:
        result, inputs = node.outputs[0], node.inputs
        if all(v in constant or isinstance(v, Constant) for v in inputs):
            constant.add(result)
            if result.dtype in _NARROW_REALS and (has_twin or is_entrywise):
                return node.op(*(wide(v, "float64") for v in inputs))
            if result.dtype in _NARROW_INTEGERS and (
                has_twin or is_elementwise(result, _OVERFLOWING)
            ):
                suspect.add(result)
                # A switch may choose between integers by a real number.
                return node.op(*(wide(v, "float64" if is_real(v) else "int64") for v in inputs))
        is_needed = is_entrywise and has_twin
        return node.op(*(twins.get(v, done.get(v, v)) for v in inputs)) if is_needed else None

    for node in toposort(outputs):
        result, inputs = node.outputs[0], node.inputs
        is_entrywise = isinstance(node.op, Elemwise) and not is_elementwise(result, ps.Cast)
        new = None
        if (is_entrywise or isinstance(node.op, DimShuffle)) and len(node.outputs) == 1:
            new = twin_of(node, is_entrywise, any(v in twins for v in inputs))
        if new is not None and new.dtype == result.dtype:
            done[result] = new
            continue
        rebuild(node, done)
        is_suspect = not suspect.isdisjoint(inputs)
        if new is not None and (result in constant or is_suspect):
            twins[result] = new
            if is_suspect:
                suspect.add(result)
                if is_real(result):
                    done[result] = new.astype(result.dtype)
    return [done.get(output, output) for output in outputs]
