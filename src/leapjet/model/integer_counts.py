"""PyMC declares some truncated and censored counts as floats. They become integers here."""

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.model.core import BaseModel
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort

from leapjet.errors import ModelError
from leapjet.lowering.copying import rebuild
from leapjet.model.patterns import is_real
from leapjet.model.twins import outputs_of, twin_of


def with_integer_counts(model: BaseModel) -> BaseModel:
    """Return the model if it has no such count, or else a copy of it that shares its data."""
    return twin_of(model, _replacements)


def _replacements(model: BaseModel) -> dict[Variable, Variable]:
    """Give the new form of each such count, of its value variable, and of what depends on it."""
    if all(_retyped(rv, rv in model.free_RVs) is rv for rv in model.basic_RVs):
        return {}
    # What depends on a count goes on reading it in the type that it was declared with.
    read: dict[Variable, Variable] = {}
    counts: dict[Variable, Variable] = {}
    for node in toposort(outputs_of(model)):
        rebuild(node, read, strict=True)
        for rv in set(node.outputs).intersection(model.basic_RVs):
            current = read.get(rv, rv)
            if (count := _retyped(current, rv in model.free_RVs)) is not current:
                count.name = rv.name
                counts[rv] = count
                read[rv] = count.astype(rv.type.dtype)
    free = [rv for rv in counts if rv in model.free_RVs]
    values = {model.rvs_to_values[rv]: counts[rv].type(name=rv.name) for rv in free}
    return read | counts | values


def _retyped(rv: Variable, is_free: bool) -> Variable:
    """Rebuild a variable with an integer type if it is a count without one."""
    if not is_real(rv) or rv.owner is None:
        return rv
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, TruncatedRV) and _is_count(op.base_rv_op.make_node(*inputs[:-2]).out):
        graph = op.fgraph.unfreeze()
        draw, *rngs = graph.outputs
        options = {"base_rv_op": op.base_rv_op, "max_n_steps": op.max_n_steps, "ndim_supp": 0}
        rebuilt = TruncatedRV(graph.inputs, [draw.astype("int64"), *rngs], **options)
        *parameters, lower, upper = inputs
        return rebuilt(*parameters, _rounded(lower, pt.ceil), _rounded(upper, pt.floor))
    if isinstance(op, CensoredRV) and _is_count(base := _retyped(inputs[0], is_free)):
        if is_free:
            return op.rv_op(base, *(_whole_bound(bound, rv) for bound in inputs[1:]))
        return rv if base is inputs[0] else op.rv_op(base, *inputs[1:])
    if isinstance(op, MixtureRV):
        parts = [_retyped(part, is_free=False) for part in inputs[2:]]
        if all(map(_is_count, parts)):
            return op.rv_op(inputs[1], *parts)
    return rv


def _is_count(rv: Variable) -> bool:
    return rv.type.dtype.startswith("int")


def _rounded(bound: Variable, inwards: Op) -> Variable:
    """Move a bound to a whole number, without which PyMC would draw counts beyond it."""
    return bound if _is_count(bound) or _is_whole(bound) else inwards(bound)


def _is_whole(bound: Variable) -> bool:
    return isinstance(bound, Constant) and np.array_equal(bound.data, np.floor(bound.data))


def _whole_bound(bound: Variable, rv: Variable) -> Variable:
    if not is_real(bound):
        return bound
    if isinstance(bound, Constant) and np.isinf(bound.data).all():
        return bound
    if _is_whole(bound) and np.isfinite(bound.data).all():
        return pt.constant(bound.data.astype("int64"))
    raise ModelError(
        f"'{rv.name}' is a count that is censored at a bound which may not be a whole number. "
        "Give `lower` and `upper` an integer type, or None."
    )
