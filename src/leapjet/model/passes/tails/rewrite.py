"""This replaces the log CDFs in a derived density, and the differences that PyMC takes of them."""

from collections.abc import Sequence

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import log_diff_normal_cdf, normal_lccdf, normal_lcdf
from pymc.logprob.utils import CheckParameterValue
from pymc.math import logdiffexp
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Erfcx, Log1mexp
from pytensor.tensor.basic import Alloc, Join, MakeVector

from leapjet.backend.upstream.pymc import MIXTURE_WEIGHTS_CHECK
from leapjet.lowering.copying import rebuild
from leapjet.model.passes.tails import categories, families, ordered
from leapjet.model.passes.tails.bounds import cuts_below_counts
from leapjet.model.passes.tails.families import Sides, above, at, between
from leapjet.model.patterns import (
    REARRANGING,
    Builder,
    arguments_of,
    like,
    operation,
    same,
    unpadded,
)
from leapjet.numerics.special.distribution_tails import normal

_COMPLEMENTS = (
    lambda x: pt.log1mexp(x),
    lambda x: pt.log(1 - pt.exp(x)),
    lambda x: pt.log1p(-pt.exp(x)),
)
# How a truncated normal with one bound is normalised.
_ONE_BOUND = (
    (lambda logp, x, mu, sigma: logp - normal_lcdf(mu, sigma, x), at),
    (lambda logp, x, mu, sigma: logp - normal_lccdf(mu, sigma, x), above),
)


class Rewrite:
    """This is one pass from the inputs of some terms to their outputs, which it leaves unchanged.

    It carries both sides of each probability, so that log(1 - P) is never computed from log P.
    Every table is keyed by the variables of the original graph.
    """

    def __init__(self, terms: Sequence[Variable]) -> None:
        self._stable: dict[Variable, Variable] = {}
        self._opposite: dict[Variable, Variable] = {}
        self._intervals: dict[Variable, tuple[Sides, Sides]] = {}
        self._points: dict[Variable, tuple[Builder, list[Variable]]] = {}
        """Each continuous log CDF has here its family's log density, and the arguments of both."""
        self._cuts = cuts_below_counts(terms)
        nodes = list(toposort(terms))
        self._has_normal_tails = any(isinstance(operation(n.outputs[0]), Erfcx) for n in nodes)
        self._columns = {x for node in nodes for x in ordered.probit_columns(node.outputs[0])}
        """These stay as they are, since a later run must know them once PyMC takes their log."""
        for node in nodes:
            rebuild(node, self._stable)
            if len(node.outputs) == 1 and isinstance(node.outputs[0], pt.TensorVariable):
                self._visit(node, node.outputs[0])

    def stable(self, variable: Variable) -> Variable:
        """Give the rewritten form of a variable."""
        return self._stable.get(variable, variable)

    def _sides(self, variable: Variable) -> Sides:
        own = self.stable(variable)
        is_known = variable in self._opposite
        return Sides(own, self._opposite[variable] if is_known else pt.log1mexp(own))

    def _set(self, variable: Variable, own: Variable, opposite: Variable | None = None) -> None:
        self._stable[variable] = like(variable, own)
        if opposite is not None:
            self._opposite[variable] = like(variable, opposite)

    def _visit(self, node: Apply, out: Variable) -> None:
        op = operation(out)
        if out in self._cuts:
            self._set(out, pt.ceil(self.stable(out)))
        elif isinstance(op, CheckParameterValue):
            if (checked := categories.cutpoints_in_order(node, self.stable)) is not None:
                self._set(out, checked)
            if not (self._distribution(node, out) or self._mixture(node, out)):
                self._carry(node, [0])
        elif isinstance(op, ps.Log | ps.Log1p | Log1mexp):
            self._logarithm(node, out)
        elif isinstance(op, ps.Switch):
            if not self._difference(out):
                self._carry(node, [1, 2])
        elif isinstance(op, ps.Add) and self._has_normal_tails and out not in self._columns:
            self._normal_difference(out)
        elif isinstance(op, ps.Sub):
            self._ratio(node, out)
        elif isinstance(op, REARRANGING):
            self._carry(node, [0])
            is_broadcast = isinstance(op, Alloc) or unpadded(out) is not out
            if is_broadcast and node.inputs[0] in self._points:
                self._points[out] = self._points[node.inputs[0]]
        elif isinstance(op, Join | MakeVector):
            self._carry(node, range(len(node.inputs)))

    def _carry(self, node: Apply, places: Sequence[int]) -> None:
        """An Op that picks entries from the inputs at `places` picks their opposites alike."""
        if any(node.inputs[i] in self._opposite for i in places):
            inputs = [
                self._sides(variable).opposite if i in places else self.stable(variable)
                for i, variable in enumerate(node.inputs)
            ]
            self._opposite[node.outputs[0]] = node.op(*inputs)

    def _distribution(self, node: Apply, out: Variable) -> bool:
        """Replace a distribution's log CDF, under PyMC's own check of the parameters."""
        for builder, build in families.KNOWN:
            if found := arguments_of(builder, out):
                conditions = [*map(self.stable, node.inputs[1:])]
                sides = build(*map(self.stable, found))
                if builder in families.DENSITIES:
                    self._points[out] = families.DENSITIES[builder], found
                self._set(out, *(node.op(side, *conditions) for side in sides))
                return True
        return False

    def _mixture(self, node: Apply, out: Variable) -> bool:
        """With weights that are checked to sum to 1, a mixture's survival mixes its parts'."""
        ndim = out.ndim + 1
        is_mixture = MIXTURE_WEIGHTS_CHECK in node.op.msg
        found = arguments_of(_mixed, node.inputs[0], (ndim, ndim)) if is_mixture else None
        if not found or found[1] not in self._opposite:
            return False
        mixed = _mixed(self.stable(found[0]), self._opposite[found[1]])
        self._opposite[out] = node.op(like(out, mixed), *map(self.stable, node.inputs[1:]))
        return True

    def _logarithm(self, node: Apply, out: Variable) -> None:
        for builder in _COMPLEMENTS if self._opposite else ():
            if (found := arguments_of(builder, out)) and found[0] in self._opposite:
                self._set(out, *reversed(self._sides(found[0])))
        is_log = isinstance(operation(out), ps.Log)
        if is_log and (sides := categories.log_of(node.inputs[0], self.stable)):
            self._set(out, *sides)

    def _difference(self, out: Variable) -> bool:
        found = arguments_of(logdiffexp, out) if self._opposite else None
        if not found or not all(variable in self._opposite for variable in found):
            return False
        self._interval(out, self._sides(found[1]), self._sides(found[0]))
        if all(variable in self._points for variable in found):
            (density, (end, *own)), (other, (start, *others)) = map(self._points.__getitem__, found)
            if density is other and all(map(same, own, others)):
                self._narrow(out, density, start, end, *own)
        return True

    def _normal_difference(self, out: Variable) -> None:
        if found := arguments_of(log_diff_normal_cdf, out):
            mu, sigma, end, start = map(self.stable, found)
            self._interval(out, at(normal, start, mu, sigma), at(normal, end, mu, sigma))
            self._narrow(out, pm.Normal.logp, found[3], found[2], *found[:2])

    def _narrow(self, out: Variable, density: Builder, *arguments: Variable) -> None:
        ends, stable = self._intervals[out], map(self.stable, arguments)
        self._set(out, families.narrow_mass(self.stable(out), *ends, density, *stable))

    def _interval(self, out: Variable, start: Sides, end: Sides) -> None:
        self._set(out, between(start, end))
        self._intervals[out] = start, end

    def _ratio(self, node: Apply, out: Variable) -> None:
        """A truncated CDF is P(a < X <= x) / P(a < X <= b); its opposite has P(x < X <= b)."""
        for builder, build in _ONE_BOUND if self._has_normal_tails else ():
            if found := arguments_of(builder, out):
                logp, *arguments = map(self.stable, found)
                self._set(out, logp - build(normal, *arguments).own)
        part, whole = map(unpadded, node.inputs)
        if part in self._opposite and whole in self._opposite:
            rest = between(self._sides(part), self._sides(whole))
        elif part not in self._intervals:
            return
        elif whole in self._intervals and self._starts_at(part, self._intervals[whole][0].own):
            rest = between(self._intervals[part][1], self._intervals[whole][1])
        elif whole in self._opposite and self._starts_at(part, self._opposite[whole]):
            rest = self._intervals[part][1].opposite
        else:
            return
        self._opposite[out] = like(out, rest - self.stable(whole))

    def _starts_at(self, interval: Variable, logcdf: Variable) -> bool:
        return equal_computations([self._intervals[interval][0].own], [logcdf])


def _mixed(weights: Variable, parts: Variable) -> Variable:
    return pt.logsumexp(pt.log(weights) + parts, axis=-1)
