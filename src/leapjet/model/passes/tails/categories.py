"""These are the log probabilities of ordered categories, and the tails of any categorical."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from leapjet.backend.upstream.pymc import PROBABILITIES_CHECK
from leapjet.model.conditions import conjuncts
from leapjet.model.passes.formula import applied
from leapjet.model.passes.tails.families import Sides, at, between
from leapjet.model.passes.tails.ordered import Intervals, Stable, intervals_of
from leapjet.model.patterns import REARRANGING, operation
from leapjet.numerics.special.standard_tails import logistic, logistic_between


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
        """Pick from a table the entries that `probability` picks from its source."""
        for node in steps:
            table = node.op(table, *map(stable, node.inputs[1:]))
        return table

    op = operation(source)
    is_cumulative = isinstance(op, CumOp) and op.mode == "add" and op.axis == source.ndim - 1
    p = source.owner.inputs[0] if is_cumulative else source
    if intervals := intervals_of(p, stable):
        shape = stable(p).shape
        return _ordered(intervals, lambda x: read(pt.broadcast_to(x, shape)), is_cumulative)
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


def _ordered(intervals: Intervals, read: Stable, is_cumulative: bool) -> Sides:
    """Give the log mass or the log CDF of the categories that `read` picks."""

    def entries(table: Variable) -> Variable:
        """Read a table through its positions, so that it and its gradient stay small."""
        positions = pt.arange(table.size).reshape(table.shape, ndim=table.ndim)
        return table.ravel()[read(positions)]

    family = intervals.family
    start, end = entries(intervals.start), entries(intervals.end)
    if intervals.shift is not None:
        shift = entries(intervals.shift)
        start, end = (pt.switch(pt.isinf(x), x, x - shift) for x in (start, end))
    if is_cumulative:
        return at(family, end)
    if family is logistic:
        mass = applied(logistic_between, start, end)
    else:
        mass = between(at(family, start), at(family, end))
    return Sides(mass, pt.log1mexp(mass))


def cutpoints_in_order(check: Apply, stable: Stable) -> Variable | None:
    """Restate the check that ordered probabilities are a distribution, in their cutpoints.

    That spares a CDF for every category of every row, and does not rest on their rounding.
    """
    if PROBABILITIES_CHECK not in check.op.msg:
        return None
    tests = [test for condition in check.inputs[1:] for test, _ in conjuncts(condition)]
    if not isinstance(operation(tests[0]), ps.GE):
        return None
    p = tests[0].owner.inputs[0]
    if (intervals := intervals_of(p, stable)) is None:
        return None
    _, start, end, shift = intervals
    conditions = [start <= end, pt.isclose(start[..., 1:], end[..., :-1])]
    conditions += [] if shift is None else [~pt.isnan(shift)]
    conditions += [stable(test) for test in tests if p not in ancestors([test])]
    return check.op(stable(check.inputs[0]), pt.all([*map(pt.all, conditions)]))
