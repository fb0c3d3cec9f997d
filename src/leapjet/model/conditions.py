"""Conditions that a term of the density sets are read here from the form of its graph."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pytensor.scalar.basic as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from leapjet.model.patterns import op_and_inputs, operation

VIEWS = (DimShuffle, Reshape, JoinDims, SplitDims, SpecifyShape, TypeCastingOp, ScalarFromTensor)
"""These Ops give each entry of their first input exactly once."""


class Condition(NamedTuple):
    """Every entry of `variable` has this truth."""

    variable: Variable
    truth: bool


def viewed(variable: Variable) -> Variable:
    """Return the variable of which this is only another arrangement, or a wider copy."""
    while isinstance(op := operation(variable), VIEWS) or (
        isinstance(op, ps.Cast)
        and np.can_cast(variable.owner.inputs[0].type.dtype, variable.type.dtype)
    ):
        variable = variable.owner.inputs[0]
    return variable


def is_impossible(variable: Variable) -> bool:
    """Tell whether the variable is the constant minus infinity."""
    variable = viewed(variable)
    if isinstance(operation(variable), Alloc):
        return is_impossible(variable.owner.inputs[0])
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


def conjuncts(variable: Variable, truth: bool = True) -> list[Condition]:
    """Split a condition into simpler ones that all hold exactly when it does."""
    op = operation(variable)
    joins = (ps.AND, ps.Mul, All) if truth else (ps.OR, AnyOf)
    if isinstance(op, (*VIEWS, ps.Cast)):
        parts = variable.owner.inputs[:1]
    elif isinstance(op, (*joins, MakeVector, ps.Invert)):
        parts = variable.owner.inputs
    else:
        return [Condition(variable, truth)]
    if any(part.type.dtype != "bool" for part in parts):
        return [Condition(variable, truth)]
    truth ^= isinstance(op, ps.Invert)
    return [found for part in parts for found in conjuncts(part, truth)]


def necessary(term: Variable) -> Iterator[Condition]:
    """Yield conditions without which some entry of the term is not finite."""
    op, *inputs = op_and_inputs(term)
    if isinstance(op, ps.Add):
        for part in inputs:
            yield from necessary(part)
    elif isinstance(op, (*VIEWS, Alloc, ps.Sub, ps.Cast, Sum, CheckAndRaise)):
        yield from necessary(inputs[0])
    elif isinstance(op, ps.Log) and viewed(inputs[0]).type.dtype == "bool":
        yield from conjuncts(viewed(inputs[0]))
    elif isinstance(op, ps.Switch):
        test, yes, no = inputs
        for truth, taken, other in ((True, yes, no), (False, no, yes)):
            if is_impossible(other):
                yield from conjuncts(test, truth)
                yield from necessary(taken)
