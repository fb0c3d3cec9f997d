"""Differences of `gammaln` are computed as ratios, so that they keep their digits as a shape grows.

At a shape of 1e16, each `gammaln` is rounded by more than their whole difference. That makes a
false mode wherever a family has a limit, as Student's t has the normal. The differences are found
in any sum, so this serves a user's own density as it does PyMC's.
"""

import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import GammaLn

from leapjet.lowering.copying import rebuild
from leapjet.model.passes.scalar_ops import log_rising
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import (
    is_below,
    is_data,
    is_elementwise,
    is_real,
    like,
    number,
    op_and_inputs,
    signed,
    unpadded,
)

# The `gammaln` of a constant below this is rounded by less than 1e-9.
HARMLESS = 1e5

type Form = dict[Variable | None, Fraction]
"""A linear form holds the coefficient of each variable, and under None a constant."""


class _Gamma(NamedTuple):
    """This is one addend `sign * gammaln(form)`."""

    sign: int
    form: Form
    variable: Variable


def with_stable_ratios(outputs: Outputs) -> Outputs:
    """Rewrite each sum in which such terms cancel."""
    nodes = list(toposort(outputs))
    # Only a whole sum is read, and not the brackets inside it.
    wholes = {*map(unpadded, outputs)}
    for node in nodes:
        if not _is_sum(unpadded(node.outputs[0])) and unpadded(node.outputs[0]).owner is node:
            wholes.update(map(unpadded, node.inputs))
    done: dict[Variable, Variable] = {}
    for node in nodes:
        rebuild(node, done)
        total = node.outputs[0]
        is_whole = total in wholes and _is_sum(total)
        if is_whole and (new := _stable_sum(done.get(total, total))) is not None:
            done[total] = total.type.filter_variable(like(total, new))
    return [done.get(output, output) for output in outputs]


def _is_sum(variable: Variable) -> bool:
    return is_elementwise(variable, (ps.Add, ps.Sub, ps.Neg)) and is_real(variable)


def _stable_sum(total: Variable) -> Variable | None:
    others, gammas = [], []
    for sign, part in signed(total):
        if is_elementwise(inner := unpadded(part), GammaLn):
            gammas.append(_Gamma(sign, _form(inner.owner.inputs[0]), inner))
        else:
            others.append((sign, part))
    if all(v is None or is_below(v, HARMLESS) for gamma in gammas for v in gamma.form):
        return None
    ratios = []
    # A shape is paired with itself plus a count before it can be taken for part of a beta function.
    for count, combine in ((2, _equal), (2, _shifted_by_less), (3, _beta), (2, _shifted)):
        left = set(range(len(gammas)))
        for places in itertools.permutations(range(len(gammas)), count):
            ratio = combine(*(gammas[i] for i in places)) if left.issuperset(places) else None
            if ratio is not None:
                ratios.append((gammas[places[0]].sign, ratio))
                left -= set(places)
        gammas = [gammas[i] for i in sorted(left)]
    if not ratios:
        return None
    parts = [*others, *ratios, *((gamma.sign, gamma.variable) for gamma in gammas)]
    new = pt.add(*(part if sign > 0 else -part for sign, part in parts))
    is_narrower = like(total, new).type.broadcastable != total.type.broadcastable
    return pt.second(total, new) if is_narrower else new


def _equal(one: _Gamma, other: _Gamma) -> Variable | None:
    return pt.zeros((), "float64") if one.sign != other.sign and one.form == other.form else None


def _shifted(end: _Gamma, start: _Gamma) -> Variable | None:
    """Pair `gammaln(x + h)` with `gammaln(x)`, where `h` has nothing of `x` in it."""
    shift = _sum(end.form, start.form, -1)
    own = start.form.keys() - {None}
    if end.sign == start.sign or not own or not own.isdisjoint(shift):
        return None
    if shift.keys() == {None} and shift[None] < 0:
        return None
    return log_rising(_built(start.form), _built(shift))


def _shifted_by_less(end: _Gamma, start: _Gamma) -> Variable | None:
    """Pair them only if `x` is likelier than `h` to be the one that grows."""
    is_less = _growth(_sum(end.form, start.form, -1)) < _growth(start.form)
    return _shifted(end, start) if is_less and _growth(start.form) > 1 else None


def _beta(one: _Gamma, other: _Gamma, both: _Gamma) -> Variable | None:
    """Write `gammaln(a) + gammaln(b) - gammaln(a + b + c)` from the larger of `a` and `b`."""
    rest = _sum(both.form, _sum(one.form, other.form), -1)
    if not one.sign == other.sign != both.sign or rest.keys() - {None}:
        return None
    a, b = _built(one.form), _built(other.form)
    smaller, larger = pt.switch(a < b, a, b), pt.switch(a < b, b, a)
    return pt.gammaln(smaller) - log_rising(larger, smaller + _built(rest))


def _growth(form: Form) -> int:
    """Rank a form by what it holds: a constant, integers, real data, or real unknowns."""
    ranks = (1 if not is_real(v) else 2 if is_data(v) else 3 for v in form if v is not None)
    return max(ranks, default=0)


def _form(variable: Variable) -> Form:
    """Multiply out sums and multiples. Fractions keep the coefficients exact."""
    variable = unpadded(variable)
    op, *inputs = op_and_inputs(variable)
    if (constant := number(variable)) is not None and abs(constant) < HARMLESS:
        return _sum({}, {None: Fraction(constant)})
    if isinstance(op, ps.Add | ps.Sub | ps.Neg) and variable.dtype != "bool":
        *first, last = map(_form, inputs)
        form = _sum({}, last, 1 if isinstance(op, ps.Add) else -1)
        for part in first:
            form = _sum(form, part)
        return form
    numbers = [n if n and np.isfinite(n) else None for n in map(number, inputs)]
    if isinstance(op, ps.TrueDiv) and numbers[1]:
        return _sum({}, _form(inputs[0]), 1 / Fraction(numbers[1]))
    if isinstance(op, ps.Mul) and len(inputs) == 2 and any(numbers):
        factor, rest = (numbers[0], inputs[1]) if numbers[0] else (numbers[1], inputs[0])
        if number(rest) is None:
            return _sum({}, _form(rest), Fraction(factor or 0))
    return {variable: Fraction(1)}


def _sum(form: Form, other: Form, factor: Fraction | int = 1) -> Form:
    total = {key: form.get(key, 0) + factor * other.get(key, 0) for key in form | other}
    return {key: Fraction(value) for key, value in total.items() if value}


def _built(form: Form) -> Variable:
    """Make the graph of a form. Counts are added first, as integers, which do not round."""
    counts: list[Variable] = []
    reals: list[Variable] = []
    value: np.number
    for variable, coefficient in form.items():
        is_whole = coefficient.denominator == 1 and abs(coefficient) < HARMLESS
        if is_whole and (variable is None or not is_real(variable)):
            value, parts = np.int64(coefficient.numerator), counts
        else:
            value, parts = np.float64(coefficient), reals
        if variable is None:
            parts.append(pt.constant(value))
        else:
            parts.append(variable.astype(value.dtype.name) * value if value != 1 else variable)
    whole = [pt.add(*(part.astype("int64") for part in counts))] if counts else []
    parts = [part.astype("float64") for part in (*whole, *reals)]
    return pt.add(*parts) if len(parts) > 1 else parts[0] if parts else pt.zeros((), "float64")
