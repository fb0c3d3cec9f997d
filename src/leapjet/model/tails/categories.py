"""The log probabilities of ordered categories, and the tails of any categorical variable."""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from leapjet.model.discrete.conditions import operation
from leapjet.model.tails.families import Sides, at, between
from leapjet.model.tails.matching import arguments_of
from leapjet.numerics.special import distribution_tails, standard_tails

REARRANGING = (AdvancedSubtensor, Alloc, DimShuffle, SpecifyShape, Subtensor)
"""Ops whose every entry is an entry of their first input."""

type Stable = Callable[[Variable], Variable]


def log_of(probability: Variable, stable: Stable) -> Sides | None:
    """Give the log of entries that are read from ordered probabilities, or from a running sum.

    `stable` gives the rewritten form of a variable. Only the entries that are read are computed.
    """
    source, steps = probability, []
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
    if ordered := _cutpoints(p, stable):
        family, cuts = ordered
        far = pt.full_like(cuts[..., :1], np.inf)
        start = at(family, read(pt.concatenate([-far, cuts], axis=-1)))
        end = at(family, read(pt.concatenate([cuts, far], axis=-1)))
        mass = between(start, end)
        return end if is_cumulative else Sides(mass, pt.log1mexp(mass))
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


def _cutpoints(p: Variable, stable: Stable) -> tuple[distribution_tails.Family, Variable] | None:
    """Return the standard distribution and the points at which it is cut into `p`, if it is."""
    if isinstance(op := operation(p), DimShuffle) and op.is_left_expand_dims:
        inner = _cutpoints(p.owner.inputs[0], stable)
        return inner and (inner[0], op(inner[1]))
    if p.ndim == 0 or not isinstance(operation(p), ps.Sub | ps.Exp):
        return None
    ndims = (p.ndim - 1, p.ndim, p.ndim - 1)
    if found := arguments_of(pm.OrderedLogistic.compute_p, p, ndims[:2]):
        eta, cutpoints = map(stable, found)
        return standard_tails.logistic, pt.atleast_Nd(cutpoints - eta[..., None], n=p.ndim)
    if found := arguments_of(pm.OrderedProbit.compute_p, p, ndims):
        eta, cutpoints, sigma = map(stable, found)
        cuts = (cutpoints - eta[..., None]) / sigma[..., None]
        return standard_tails.normal, pt.atleast_Nd(cuts, n=p.ndim)
    return None
