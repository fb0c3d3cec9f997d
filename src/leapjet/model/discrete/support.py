"""Find bounds between which all entries of a discrete unknown lie, wherever it has a density."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pytensor.scalar.basic as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc, Join, MakeVector

from leapjet.model.conditions import VIEWS, necessary, viewed
from leapjet.model.discrete.facts import READS, Facts, Unproven
from leapjet.model.patterns import operation

type Interval = tuple[float, float]

EVERYTHING = -np.inf, np.inf
# For `a op b`: whether it puts `a` above `b`, and whether strictly.
_ORDERS = {ps.GT: (True, True), ps.GE: (True, False), ps.LT: (False, True), ps.LE: (False, False)}


def support(
    value: Variable, term: Variable, facts: Facts, known: Mapping[Variable, Interval]
) -> Interval:
    """Read the bounds from the comparisons in the unknown's own `term`, given those `known`."""
    lower, upper = _representable(value)
    for test, truth in necessary(term):
        if (order := _ORDERS.get(type(operation(test)))) is None:
            continue
        above, strict = (flag == truth for flag in order)
        a, b = test.owner.inputs
        for own, bound, is_lower in ((a, b, above), (b, a, not above)):
            if viewed(own) is value:
                with contextlib.suppress(Unproven):
                    least, most = _interval(bound, facts, known)
                    if is_lower:
                        lower = max(lower, np.floor(least) + 1 if strict else np.ceil(least))
                    else:
                        upper = min(upper, np.ceil(most) - 1 if strict else np.floor(most))
    return lower, upper


def _representable(variable: Variable) -> Interval:
    dtype = np.dtype(variable.type.dtype)
    if dtype.kind in "iu":
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else EVERYTHING


def _interval(variable: Variable, facts: Facts, known: Mapping[Variable, Interval]) -> Interval:
    if variable in known:
        return known[variable]
    least, most = _representable(variable)
    if facts[variable].varies:
        lower, upper = _from_inputs(variable, facts, known)
    else:
        value = np.asarray(facts[variable].value, float)
        lower, upper = (value.min(), value.max()) if value.size else EVERYTHING
    # Otherwise it wraps around, or is NaN. From 2**53 on, floats skip integers.
    if not least <= lower <= upper <= most:
        return least, most
    return lower if abs(lower) < 2**53 else -np.inf, upper if abs(upper) < 2**53 else np.inf


def _from_inputs(variable: Variable, facts: Facts, known: Mapping[Variable, Interval]) -> Interval:
    op = operation(variable)

    def ends(chosen: slice) -> np.ndarray:
        return np.array([_interval(v, facts, known) for v in variable.owner.inputs[chosen]]).T

    if isinstance(op, (*VIEWS, *READS, Alloc, ps.Cast, ps.Floor, ps.Ceil)):
        lower, upper = ends(slice(1))
        return np.floor(lower[0]), np.ceil(upper[0])
    if isinstance(op, ps.Add):
        lower, upper = ends(slice(None))
        return lower.sum(), upper.sum()
    if isinstance(op, ps.Sub):
        lower, upper = ends(slice(None))
        return lower[0] - upper[1], upper[0] - lower[1]
    if isinstance(op, ps.Switch | ps.Maximum | ps.Minimum | Join | MakeVector):
        lower, upper = ends(slice(isinstance(op, ps.Switch), None))
        return lower.min(), upper.max()
    return EVERYTHING
