"""The one matcher of graphs, and the ways to read a graph that the passes and the checks share.

A pattern is made by calling the very function whose graph is looked for, such as a `logcdf` of
PyMC's. So it follows that formula from one version of PyMC to the next.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ARange
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from leapjet.lowering.boundary import is_rng

type Builder = Callable[..., Variable]

REARRANGING = (AdvancedSubtensor, Alloc, DimShuffle, SpecifyShape, Subtensor)
"""Every entry that these Ops give is an entry of their first input."""


def operation(variable: Variable) -> Any:
    """Return the Op that computes the variable, or its scalar Op if it is elementwise."""
    op = variable.owner and variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def op_and_inputs(variable: Variable) -> tuple:
    """Give the `operation` that computes a variable, followed by its inputs."""
    return operation(variable), *(variable.owner.inputs if variable.owner else [])


def is_elementwise(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    """Tell whether a scalar Op of this kind computes the variable, entry by entry."""
    op = variable.owner and variable.owner.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, kind)


def is_data(variable: Variable) -> bool:
    """Tell whether it is computed from data and constants alone, and is not drawn."""
    leaves = graph_inputs([variable])
    return all(isinstance(v, Constant | SharedVariable) and not is_rng(v) for v in leaves)


def is_real(variable: Variable) -> bool:
    """Tell whether the variable holds floats."""
    return str(getattr(variable.type, "dtype", "")).startswith("float")


def is_single(variable: Variable) -> bool:
    """Tell whether the variable is declared to have exactly one entry."""
    return all(variable.type.broadcastable)


def varying_in(outputs: Sequence[Variable], unknowns: Collection[Variable]) -> set[Variable]:
    """Find the unknowns, and every variable behind `outputs` that depends on them."""
    varying = set(unknowns)
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return varying


def unpadded(variable: Variable) -> Variable:
    """Drop the leading axes of length 1 that broadcasting has added."""
    while isinstance(op := operation(variable), DimShuffle) and op.is_left_expand_dims:
        variable = variable.owner.inputs[0]
    return variable


def like(old: Variable, new: Variable) -> Variable:
    """Restore the leading axes of length 1 that matching drops, and the dtype."""
    return pt.atleast_Nd(new, n=old.ndim).astype(old.dtype)


def number(variable: Variable) -> float | None:
    """Return the value of a constant that has a single entry."""
    variable = unpadded(variable)
    is_number = isinstance(variable, pt.TensorConstant) and variable.data.size == 1
    return variable.data.item() if is_number else None


def is_below(variable: Variable, bound: float) -> bool:
    """Tell whether the variable is a fixed number, and every entry is below `bound` in size."""
    while isinstance(operation(variable), DimShuffle | ps.Cast):
        variable = variable.owner.inputs[0]
    if isinstance(variable, pt.TensorConstant):
        return bool(np.all(np.abs(variable.data) < bound))
    return hasattr(variable.tag, "below") and variable.tag.below <= bound


def addends(variable: Variable) -> list[Variable]:
    """Take a sum of reals apart, through any brackets."""
    if not (is_elementwise(variable, ps.Add) and is_real(variable)):
        return [variable]
    return [addend for part in variable.owner.inputs for addend in addends(part)]


def signed(
    variable: Variable, is_whole: Callable[[Variable], bool] = lambda _: False, sign: int = 1
) -> Iterator[tuple[int, Variable]]:
    """Take sums and differences of reals apart, and give each part with its sign, 1 or -1."""
    inner = unpadded(variable)
    if not (is_real(inner) and is_elementwise(inner, (ps.Add, ps.Sub, ps.Neg))) or is_whole(inner):
        yield sign, variable
        return
    *first, last = inner.owner.inputs
    for part in first:
        yield from signed(part, is_whole, sign)
    yield from signed(last, is_whole, sign if is_elementwise(inner, ps.Add) else -sign)


def arguments_of(
    builder: Builder, variable: Variable, ndims: tuple[int, ...] = ()
) -> list[Variable] | None:
    """Return the arguments from which `builder` gives `variable`, if there are any.

    An elementwise builder is recognised at any rank. Another needs the `ndims` of its arguments.
    """
    op = operation(variable)
    # A check's message is written in its builder, and building every pattern takes 0.2 s.
    if isinstance(op, CheckAndRaise) and op.msg not in builder.__code__.co_consts:
        return None
    holes, pattern = _pattern(builder, ndims, pytensor.config.floatX)
    found: dict[Variable, Variable] = {}
    if not _matches(pattern, variable, found):
        return None
    return [found[hole] for hole in holes]


def in_order(test: Variable) -> tuple[str, Variable, Variable] | None:
    """Read a comparison as "<" or "<=", and its two sides.

    Python turns `a < b` into `b > a` if the class of `b` is a subclass, as a constant's is.
    """
    match op_and_inputs(test):
        case (ps.LT() | ps.LE() as op, low, high) | (ps.GT() | ps.GE() as op, high, low):
            return "<" if isinstance(op, ps.LT | ps.GT) else "<=", low, high
    return None


def same(one: Variable, other: Variable) -> bool:
    """Tell whether they are one variable, or equal constants."""
    one, other = unpadded(one), unpadded(other)
    if isinstance(one, Constant) and isinstance(other, Constant):
        return np.array_equal(one.data, other.data)
    return one is other


@cache
def _pattern(
    builder: Builder, ndims: tuple[int, ...], dtype: str
) -> tuple[list[Variable], Variable]:
    ndims = ndims or (0,) * len(inspect.signature(builder).parameters)
    holes = [pt.tensor(dtype=dtype, shape=(None,) * ndim) for ndim in ndims]
    return holes, builder(*holes)


def _matches(pattern: Variable, variable: Variable, found: dict[Variable, Variable]) -> bool:
    """Compare two graphs but for broadcasting, and note what each part of the pattern is."""
    pattern, variable = unpadded(pattern), unpadded(variable)
    if isinstance(pattern, Constant):
        return same(pattern, variable)
    if pattern in found:
        return same(found[pattern], variable)
    found[pattern] = variable
    ours, theirs = pattern.owner, variable.owner
    if ours is None:
        return True
    if theirs is None or len(ours.inputs) != len(theirs.inputs):
        return False
    if (sides := in_order(pattern)) and (others := in_order(variable)):
        pairs = zip(sides[1:], others[1:], strict=True)
        return sides[0] == others[0] and all(_matches(a, b, found) for a, b in pairs)
    pairs = zip(ours.inputs, theirs.inputs, strict=True)
    return _same_step(ours, theirs) and all(_matches(a, b, found) for a, b in pairs)


def _same_step(ours: Apply, theirs: Apply) -> bool:
    if isinstance(ours.op, All):
        # A check reduces its condition over however many axes that has.
        return isinstance(theirs.op, All) and theirs.outputs[0].type.ndim == 0
    if isinstance(ours.op, ARange):
        # Its dtype follows that of the arguments.
        return isinstance(theirs.op, ARange)
    if ours.op != theirs.op:
        return False
    # Other Ops count their axes from the left.
    is_elementwise = isinstance(ours.op, Elemwise | CheckAndRaise)
    return is_elementwise or _rank(ours.outputs[0]) == _rank(theirs.outputs[0])


def _rank(variable: Variable) -> int:
    return getattr(variable.type, "ndim", 0)
