"""The log probabilities of ordered categories, and the tails of any categorical variable."""

from collections.abc import Callable

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.basic import Alloc, Join, get_underlying_scalar_constant_value
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from leapjet.model.conditions import operation
from leapjet.model.tails.families import Sides, at
from leapjet.model.tails.formula import applied
from leapjet.model.tails.matching import unpadded
from leapjet.numerics.special.standard_tails import logistic, logistic_between

REARRANGING = (AdvancedSubtensor, Alloc, DimShuffle, SpecifyShape, Subtensor)
"""Ops whose every entry is an entry of their first input."""

type Stable = Callable[[Variable], Variable]


def log_of(probability: Variable, stable: Stable) -> Sides | None:
    """Give the log of entries that are read from ordered probabilities, or from a running sum.

    `stable` gives the rewritten form of a variable. Only the entries that are read are computed.
    """
    source = probability
    steps: list[Apply] = []
    while isinstance(operation(source), REARRANGING):
        steps.insert(0, source.owner)
        source = source.owner.inputs[0]

    def read(table: Variable) -> Variable:
        for node in steps:
            table = node.op(table, *map(stable, node.inputs[1:]))
        return table

    op = operation(source)
    is_cumulative = isinstance(op, CumOp) and op.mode == "add" and op.axis == source.ndim - 1
    p = source.owner.inputs[0] if is_cumulative else source
    if (cuts := _cutpoints(p)) is not None:
        cuts = pt.atleast_Nd(stable(cuts), n=p.ndim)
        far = pt.full_like(cuts[..., :1], np.inf)
        start = read(pt.concatenate([-far, cuts], axis=-1))
        end = read(pt.concatenate([cuts, far], axis=-1))
        mass = applied(logistic_between, start, end)
        return at(logistic, end) if is_cumulative else Sides(mass, pt.log1mexp(mass))
    if isinstance(op, ps.Exp) and isinstance(operation(unpadded(p.owner.inputs[0])), Join):
        # An ordered probit joins the logs of its probabilities, and PyMC exponentiates them.
        mass = read(stable(p.owner.inputs[0]))
        return Sides(mass, pt.log1mexp(mass))
    if not is_cumulative:
        return None
    p = stable(p)
    later = pt.concatenate([p[..., 1:], pt.zeros_like(p[..., :1])], axis=-1)
    rest = read(pt.cumsum(later[..., ::-1], axis=-1)[..., ::-1])
    # What lies beyond a running sum is one minus that sum only if the whole is 1.
    whole = read(pt.broadcast_to(p.sum(-1, keepdims=True), p.shape))
    rest = pt.switch(pt.isclose(whole, 1), rest, 1 - stable(probability))
    log_rest = pt.switch(pt.eq(rest, 0), -np.inf, pt.log(pt.switch(pt.eq(rest, 0), 1, rest)))
    return Sides(pt.log(stable(probability)), log_rest)


def _cutpoints(p: Variable) -> Variable | None:
    """Return z if `p` is the differences of [0, sigmoid(z), 1] along its last axis.

    PyMC folds the constants in a parameter before it derives a density, so only the outline of
    the graph can be relied on.
    """
    p = unpadded(p)
    if not isinstance(operation(p), ps.Sub):
        return None
    later, earlier = map(unpadded, p.owner.inputs)
    if not (isinstance(operation(later), Subtensor) and later.ndim > 0):
        return None
    table = later.owner.inputs[0]
    if not isinstance(op := operation(table), Join) or op.axis != table.ndim - 1:
        return None
    if not equal_computations([later, earlier], [table[..., 1:], table[..., :-1]]):
        return None
    first, *middle, last = table.owner.inputs
    if len(middle) != 1 or not isinstance(operation(middle[0]), Sigmoid):
        return None
    return middle[0].owner.inputs[0] if _is_column(first, 0) and _is_column(last, 1) else None


def _is_column(variable: Variable, entry: int) -> bool:
    value = get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return variable.type.shape[-1] == 1 and not isinstance(value, Variable) and value == entry
