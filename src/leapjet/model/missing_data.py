"""NaN and infinity in the data. Either is a fault only where the density makes use of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.math import Dot

from leapjet.errors import DataStartError
from leapjet.model.data import ModelData

WAY_OUT = "Drop or fill those entries, or give them a distribution so that PyMC imputes them."


def first_bad(values: np.ndarray) -> str:
    """Describe the first entry that is not finite, and count the others."""
    bad = ~np.isfinite(values)
    first = tuple(np.argwhere(bad)[0].tolist())
    if not first:
        return str(values)
    more = f" and {bad.sum() - 1} more" if bad.sum() > 1 else ""
    return f"{values[first]} at entry {list(first)}{more}"


def arrays_with_gaps(
    outputs: Iterable[Variable], data: ModelData
) -> Iterator[tuple[Variable, np.ndarray]]:
    """Yield each array of data behind the outputs that holds NaN or an infinity."""
    for variable in ancestors(outputs):
        is_array = isinstance(variable, Constant) and (variable.name or np.size(variable.data) > 1)
        value: Any = data[variable] if is_array or isinstance(variable, SharedVariable) else None
        is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_real and not np.isfinite(value).all():
            yield variable, value


def described(variable: Variable, value: np.ndarray) -> str:
    """Write a sentence on the entries of an array that are not finite."""
    name = f"'{variable.name}'" if variable.name else f"An array of shape {value.shape}"
    return f"{name} holds {first_bad(value)}."


def scalar_op(node: Apply) -> Any:
    """Return the Op that a node applies to each entry or block, or else the node's own."""
    return getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)


def is_tested_for_nan(variable: Variable, outputs: list[Variable]) -> bool:
    """Tell whether the outputs ask if the variable, or something computed from it, is NaN."""

    def tests(node: Apply) -> bool:
        op = scalar_op(node)
        with_itself = isinstance(op, ps.EQ | ps.NEQ) and node.inputs[0] is node.inputs[1]
        inner = toposort(node.op.fgraph.outputs) if hasattr(node.op, "fgraph") else ()
        return with_itself or isinstance(op, ps.IsNan) or any(map(tests, inner))

    return any(tests(node) and variable in ancestors(node.inputs) for node in toposort(outputs))


def infinite_predictors(model: BaseModel, data: ModelData) -> list[str]:
    """Write a sentence on each array whose infinity multiplies a parameter, or is added to one.

    Other infinities have their uses: as a bound, or as the log of a zero exposure.
    """
    owners = [*model.basic_RVs, *model.potentials]
    found = []
    for variable, value in arrays_with_gaps(owners, data):
        kinds = (ps.Mul, Dot, ps.Add) if np.isposinf(value).any() else (ps.Mul, Dot)
        random, derived = set(model.free_RVs), {variable}
        for node in toposort(owners) if np.isinf(value).any() else ():
            is_random = not random.isdisjoint(node.inputs)
            is_derived = not derived.isdisjoint(node.inputs)
            if is_random and is_derived and isinstance(scalar_op(node), kinds):
                found.append(described(variable, value))
                break
            if is_random:
                random.update(node.outputs)
            elif is_derived and not isinstance(scalar_op(node), _BOUNDING):
                derived.update(node.outputs)
    return found


_BOUNDING = (ps.Switch, ps.Clip, ps.Minimum, ps.Maximum, ps.LogicalComparison, ps.IsInf)


def refuse_infinity(model: BaseModel, data: ModelData) -> None:
    """Blame an infinite predictor, if any, for a density or gradient that is not finite."""
    if found := infinite_predictors(model, data):
        raise DataStartError(f"{' '.join(found)} {WAY_OUT}")
