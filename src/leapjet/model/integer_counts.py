"""Truncated and censored counts that PyMC declares as floats, and so would sample as continuous."""

import copy
from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.model.core import BaseModel
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort

from leapjet.errors import ModelError


def with_integer_counts(model: BaseModel) -> BaseModel:
    """Return the model if it has no such count, or else a copy of it that shares its data."""
    if all(_retyped(rv, rv in model.free_RVs) is rv for rv in model.basic_RVs):
        return model
    # What depends on a count goes on reading it in the type that it was declared with.
    read: dict[Variable, Variable] = {}
    counts: dict[Variable, Variable] = {}
    for node in toposort([*model.basic_RVs, *model.deterministics, *model.potentials]):
        if any(variable in read for variable in node.inputs):
            clone = node.clone_with_new_inputs([read.get(v, v) for v in node.inputs])
            read.update(zip(node.outputs, clone.outputs, strict=True))
        for rv in set(node.outputs).intersection(model.basic_RVs):
            current = read.get(rv, rv)
            if (count := _retyped(current, rv in model.free_RVs)) is not current:
                count.name = rv.name
                counts[rv], read[rv] = count, count.astype(rv.type.dtype)

    free = [rv for rv in counts if rv in model.free_RVs]
    values = {model.rvs_to_values[rv]: counts[rv].type(name=rv.name) for rv in free}
    twin = _copy(model, read | counts | values)
    twin.rvs_to_transforms |= {counts[rv]: None for rv in free}
    return twin


def _copy(model: BaseModel, replacements: Mapping[Variable, Variable]) -> BaseModel:
    def new[T](item: T) -> T:
        return replacements.get(item, item) if isinstance(item, Variable) else item

    twin = copy.copy(model)
    for name in ("free_RVs", "observed_RVs", "deterministics", "potentials"):
        setattr(twin, name, [*map(new, getattr(model, name))])
    tables = ("rvs_to_values", "values_to_rvs", "rvs_to_transforms", "rvs_to_initial_values")
    for name in ("named_vars", *tables):
        setattr(twin, name, {new(k): new(v) for k, v in getattr(model, name).items()})
    return twin


def _retyped(rv: Variable, is_free: bool) -> Variable:
    """Rebuild a variable with an integer type if it is a count without one."""
    if not rv.type.dtype.startswith("float") or rv.owner is None:
        return rv
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, TruncatedRV) and _is_count(op.base_rv_op.make_node(*inputs[:-2]).out):
        graph = op.fgraph.unfreeze()
        draw, *rngs = graph.outputs
        options = {"base_rv_op": op.base_rv_op, "max_n_steps": op.max_n_steps, "ndim_supp": 0}
        return TruncatedRV(graph.inputs, [draw.astype("int64"), *rngs], **options)(*inputs)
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


def _whole_bound(bound: Variable, rv: Variable) -> Variable:
    if not bound.type.dtype.startswith("float"):
        return bound
    if isinstance(bound, Constant) and np.isinf(bound.data).all():
        return bound
    if isinstance(bound, Constant) and np.all(bound.data % 1 == 0):
        return pt.constant(bound.data.astype("int64"))
    raise ModelError(
        f"'{rv.name}' is a count that is censored at a bound which may not be a whole number. "
        "Give `lower` and `upper` an integer type, or None."
    )
