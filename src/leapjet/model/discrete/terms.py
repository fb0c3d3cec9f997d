"""The part of the density that depends on discrete unknowns is cut into its smallest pieces."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pytensor.scalar.basic as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort, variable_depends_on
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Sum

from leapjet.lowering.copying import rebuild
from leapjet.model import pipeline
from leapjet.model.conditions import VIEWS, Condition, conjuncts, is_impossible
from leapjet.model.discrete.facts import READS, WRITES, indices_by_axis
from leapjet.model.graphs import ModelGraphs
from leapjet.model.patterns import is_real, op_and_inputs, operation


def totals(graphs: ModelGraphs) -> dict[Variable, Variable]:
    """Give the summed term of each variable or potential that involves a discrete unknown.

    Apart from lowering named dimensions they are as PyMC wrote them, since rewrites hide the
    conditions on the support.
    """
    terms = {
        owner: term.sum()
        for owner, term in graphs.terms().items()
        if variable_depends_on(term, graphs.discrete)
    }
    plain = pipeline.merged(graphs.value_vars, list(terms.values()))
    return dict(zip(terms, plain, strict=True))


def pieces(
    sums: Sequence[Variable], moving: Collection[Variable], check_bounds: bool
) -> list[Variable]:
    """Give arrays whose entries add up to the `sums`, but for what does not depend on `moving`.

    A check that would fail as a whole, such as an index out of range or a negative scale, becomes
    an array that is minus infinity only at the entries at fault.
    """
    found = []
    for term in (term for total in sums for term in _summands(total, moving)):
        bare, guards = _without_checks(term, check_bounds)
        found += [*_summands(bare, moving), *guards]
    found += map(_penalty, dict.fromkeys(_faults(sums, moving, check_bounds)))
    return [piece for piece in found if variable_depends_on(piece, moving)]


def _summands(term: Variable, moving: Collection[Variable]) -> list[Variable]:
    if not variable_depends_on(term, moving):
        return []
    op, *inputs = op_and_inputs(term)
    if isinstance(op, (*VIEWS, Sum)) and isinstance(inputs[0], pt.TensorVariable):
        return _summands(inputs[0], moving)
    # Arrays might be broadcast, and small integers might wrap around.
    if term.type.ndim == 0 and term.type.dtype in ("float32", "float64", "int64"):
        if isinstance(op, ps.Add):
            return [piece for part in inputs for piece in _summands(part, moving)]
        if isinstance(op, ps.Sub | ps.Neg):
            *added, taken = (_summands(part, moving) for part in inputs)
            return [*(added[0] if added else []), *(-piece for piece in taken)]
        varying = [i for i, part in enumerate(inputs) if variable_depends_on(part, moving)]
        if isinstance(op, ps.Mul) and len(varying) == 1:
            factors = [part for i, part in enumerate(inputs) if i not in varying]
            return [pt.mul(piece, *factors) for piece in _summands(inputs[varying[0]], moving)]
        if isinstance(op, ps.TrueDiv) and varying == [0]:
            return [piece / inputs[1] for piece in _summands(inputs[0], moving)]
    return [term.astype("float64")]


def _penalty(condition: Condition) -> Variable:
    met, unmet = np.float64(0), np.float64(-np.inf)
    return pt.switch(condition.variable, *((met, unmet) if condition.truth else (unmet, met)))


def _tests(variable: Variable) -> list[Condition]:
    return [found for test in variable.owner.inputs[1:] for found in conjuncts(test)]


def is_soft_check(op: object) -> bool:
    """Tell whether this is a check whose failure gives minus infinity. Other checks raise."""
    return isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf


def _without_checks(term: Variable, check_bounds: bool) -> tuple[Variable, list[Variable]]:
    """Give the term without the parameter checks that are fatal to it, and a penalty for each."""
    fatal = _fatal(term)
    copies: dict[Variable, Variable] = {}
    for node in toposort([term]):
        if isinstance(node.op, CheckParameterValue) and (
            not check_bounds or (is_soft_check(node.op) and not set(_tests(node.out)) - set(fatal))
        ):
            copies[node.out] = copies.get(node.inputs[0], node.inputs[0])
        else:
            rebuild(node, copies)
    bare = copies.get(term, term)
    penalties = [_penalty(Condition(copies.get(test, test), truth)) for test, truth in fatal]
    # A term without entries has none to spoil.
    return bare, [pt.switch(bare.size > 0, p, 0) for p in penalties] if check_bounds else []


def _fatal(term: Variable) -> list[Condition]:
    """List the checks whose failure leaves no entry finite, unlike one in a mixture's part."""
    found: dict[Variable, list[Condition]] = {}
    for node in toposort([term]):
        output = node.outputs[0]
        op, behind = operation(output), [found.get(variable, []) for variable in node.inputs]
        if not is_real(output):
            continue
        if is_soft_check(op):
            tests = behind[0] + _tests(output)
        elif isinstance(op, ps.Add | ps.Sub | ps.Mul | ps.Neg):
            tests = [test for part in behind for test in part]
        elif isinstance(op, (*VIEWS, *READS, Alloc, ps.Cast, ps.TrueDiv)):
            tests = behind[0]
        elif isinstance(op, ps.Switch):
            sides = [behind[i] for i in (1, 2) if not is_impossible(node.inputs[i])] or [[]]
            tests = [test for test in sides[0] if test in sides[-1]]
        else:
            continue
        found[output] = list(dict.fromkeys(tests))
    return found.get(term, [])


def _faults(
    sums: Sequence[Variable], moving: Collection[Variable], check_bounds: bool
) -> Iterator[Condition]:
    """Yield the conditions that must hold for PyTensor not to raise."""
    for node in toposort(sums):
        if isinstance(node.op, CheckAndRaise):
            removed = isinstance(node.op, CheckParameterValue) and not check_bounds
            yield from [] if removed or is_soft_check(node.op) else _tests(node.out)
        elif isinstance(node.op, READS + WRITES):
            for axis, index in indices_by_axis(node, node.inputs):
                integral = not isinstance(index, slice) and index.type.dtype != "bool"
                if integral and variable_depends_on(index, moving):
                    length, index = node.inputs[0].shape[axis], pt.as_tensor(index)
                    yield Condition((-length <= index) & (index < length), True)
