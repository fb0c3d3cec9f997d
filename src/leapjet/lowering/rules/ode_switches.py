"""Find the times at which the rates of a differential equation may switch.

Each comparison, rounding or kink in a function of the time gives a *level*, whose sign or whole
part changes there. So do the peaks of smooth pulses and waves, between which a comparison could
turn on and off again unseen.
"""

import math
from collections.abc import Iterator

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Erf, Erfc, Sigmoid, Softplus
from pytensor.tensor.extra_ops import SearchsortedOp

_OF_A_DIFFERENCE = (ps.LT, ps.LE, ps.GT, ps.GE, ps.Maximum, ps.Minimum)
_AT_ZERO = (ps.Sign, ps.Abs, ps.Sqr, ps.Tanh, Sigmoid, Softplus, Erf, Erfc)
_AT_WHOLE_NUMBERS = (ps.Floor, ps.Ceil, ps.Trunc)


def levels(rates: Variable, time: Variable, states: Variable) -> tuple[Variable, Variable] | None:
    """Give the levels whose sign counts, and those whose whole part does, as two vectors."""
    timed, moving = {time}, {states}
    found: dict[bool, list[Variable]] = {False: [], True: []}
    for node in toposort([rates]):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
        elif not timed.isdisjoint(node.inputs):
            timed.update(node.outputs)
            for is_whole, level in _levels(node, timed):
                found[is_whole].append(level.astype("float64").ravel())
    if not any(found.values()):
        return None
    signs, wholes = (pt.concatenate([*parts, pt.ones(1, "float64")]) for parts in found.values())
    return signs, wholes


def _levels(node: Apply, timed: set[Variable]) -> Iterator[tuple[bool, Variable]]:
    op = getattr(node.op, "scalar_op", node.op)
    # What is no float changes only where one of its own levels does.
    real = [x for x in node.inputs if x in timed and x.type.dtype.startswith("float")]
    if not real:
        return
    x, *others = node.inputs
    if isinstance(op, (*_OF_A_DIFFERENCE, ps.Clip)):
        yield from ((False, x - other) for other in others)
    elif isinstance(op, SearchsortedOp):
        yield False, others[0][..., None] - x
    elif isinstance(op, _AT_ZERO) or (isinstance(op, ps.Pow) and x in real):
        yield False, x
    elif isinstance(op, ps.Mul) and len(real) > 1:
        yield from ((False, factor) for factor in real)
    elif isinstance(op, _AT_WHOLE_NUMBERS) or (
        isinstance(op, ps.Cast) and not node.outputs[0].type.dtype.startswith("float")
    ):
        yield True, x
    elif isinstance(op, ps.RoundHalfToEven | ps.RoundHalfAwayFromZero):
        yield True, x + 0.5
    elif isinstance(op, ps.Mod | ps.IntDiv):
        yield True, x / others[0]
    elif isinstance(op, ps.Sin | ps.Cos):
        yield True, x / math.pi + 0.5 * isinstance(op, ps.Sin)
