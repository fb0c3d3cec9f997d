"""Choose the candidates that are worth their time of compiling, at one data set's shapes."""

import graphlib
import math
from collections.abc import Mapping, Sequence

from pytensor.graph.basic import Variable

from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.reparameterization.candidates import Candidate, candidates
from leapjet.model.reparameterization.intercepts import intercepts
from leapjet.model.reparameterization.nesting import with_nesting
from leapjet.model.reparameterization.siblings import with_siblings
from leapjet.options.reparameterization import REPARAMETERIZATION

type Shapes = Mapping[Variable, tuple[int, ...]]


def chosen(graphs: ModelGraphs, data: ModelData, shapes: Shapes) -> list[Candidate]:
    """List the largest candidates and their intercepts, each after those that its map reads."""

    def size(each: Candidate) -> int:
        return math.prod(shapes[each.value])

    largest = sorted(candidates(graphs), key=size, reverse=True)[: REPARAMETERIZATION.most_latents]
    effects = [each for each in candidates(graphs) if each in largest]
    few = [each for each in effects if _has_few_groups(each, shapes[each.value])]
    small = [
        each
        for each in intercepts(graphs, few)
        if size(each) <= REPARAMETERIZATION.largest_intercept
    ]
    found = {each.value: each for each in [*small[: REPARAMETERIZATION.most_intercepts], *effects]}
    own_maps = {each.value for each in candidates(graphs)}
    # No map of these depends on another, so any order of them will do.
    top = [e for e in effects if e.form == "independent" and own_maps.isdisjoint(e.parents)]
    for place, each in enumerate(top):
        found[each.value] = with_siblings(graphs, each, _siblings(each, top[place + 1 :], shapes))
    for each in effects:
        found[each.value] = with_nesting(graphs, data, found[each.value], found, shapes)
    read = {v: [*each.parents, *_without(each.beside, own_maps)] for v, each in found.items()}
    return [found[v] for v in graphlib.TopologicalSorter(read).static_order() if v in found]


def _without(values: Sequence[Variable], excluded: set[Variable]) -> list[Variable]:
    return [value for value in values if value not in excluded]


def _has_few_groups(effect: Candidate, shape: tuple[int, ...]) -> bool:
    """However many entries a block has, its first few may carry all of its mean."""
    if effect.form == "rows":
        length = shape[effect.axis]
        return (
            length <= REPARAMETERIZATION.largest_block
            and math.prod(shape) <= REPARAMETERIZATION.most_groups * length
        )
    limits = {
        "independent": REPARAMETERIZATION.most_groups,
        "dense": REPARAMETERIZATION.largest_block,
    }
    return math.prod(shape) <= limits.get(effect.form, -1)


def _siblings(effect: Candidate, later: Sequence[Candidate], shapes: Shapes) -> list[Candidate]:
    """Effects that are added together and have one shape are taken to be of the same groups.

    Intercepts are usually declared first and have the surest scale, so they follow the slopes.
    """
    alike = [each for each in later if shapes[each.value] == shapes[effect.value]]
    return [each for each in alike if each.value in effect.beside][
        : REPARAMETERIZATION.most_siblings
    ]
