"""Hierarchical centring: a factor's site follows the coarser factors that it is nested in.

The data tell only the sum of a teacher's effect and their department's. So each teacher gets their
department's effect as one more sibling, and the map then holds that sum in place while the
department's scale changes. This is the hierarchical centring of Gelfand, Sahu and Carlin (1995).
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, walk

from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.graphs import ModelGraphs
from leapjet.model.numbers import with_standard_constants
from leapjet.model.patterns import is_data
from leapjet.model.reparameterization.candidates import Candidate, of_values
from leapjet.model.reparameterization.uses import Factor


def with_nesting(
    graphs: ModelGraphs,
    data: ModelData,
    effect: Candidate,
    others: Mapping[Variable, Candidate],
    shapes: Mapping[Variable, tuple[int, ...]],
) -> Candidate:
    """Give an effect the sum of the factors that have one level in each of its own."""
    if effect.form != "independent" or data.is_traced:
        return effect
    size = math.prod(shapes[effect.value])

    def is_coarser(factor: Factor) -> bool:
        unknowns = _unknowns(graphs, factor)
        read = walk(unknowns, lambda value: others[value].parents if value in others else ())
        return (
            all(value in shapes for value in unknowns)
            and any(value in others for value in unknowns)
            and all(math.prod(shapes[value]) < size for value in unknowns)
            and effect.value not in set(read)
            and _is_nested(data, effect.levels, factor.levels, size)
        )

    coarser = tuple(filter(is_coarser, effect.factors))

    def build() -> Candidate:
        blank = pt.zeros(effect.value.shape, "int64")
        inherited = sum(each.effects[blank[effect.levels].set(each.levels)] for each in coarser)
        (sibling,) = with_standard_constants(of_values(graphs, [inherited]))
        unknowns = [value for each in coarser for value in _unknowns(graphs, each)]
        scales = [v for value in unknowns if value in others for v in others[value].scales]
        return replace(
            effect,
            parts=effect.parts | {f"sibling_{len(effect.siblings)}": sibling},
            parents=tuple(dict.fromkeys([*effect.parents, *unknowns])),
            # Its map also takes the resistance of the data off their scales.
            scales=(*effect.scales, *scales),
            siblings=(*effect.siblings, effect.value),
        )

    return graphs.cached(("nesting", effect, coarser), build) if coarser else effect


def _unknowns(graphs: ModelGraphs, factor: Factor) -> list[Variable]:
    """List the value variables that a factor's effects are made of."""
    model = graphs.model
    reached = set(ancestors([factor.effects], blockers=model.basic_RVs))
    return [model.rvs_to_values[rv] for rv in model.basic_RVs if rv in reached]


def _is_nested(data: ModelData, fine: Variable, coarse: Variable, size: int) -> bool:
    if not (is_data(fine) and is_data(coarse)):
        return False
    graph = FunctionGraph(shared_inputs([fine, coarse]), [fine, coarse], copy_inputs=False)
    own, other = data.evaluate(graph)
    if own.shape != other.shape:
        return False
    one_of_each = np.zeros(size, other.dtype)
    one_of_each[own] = other
    return np.array_equal(one_of_each[own], other)
