"""Find groups of sites that may be unable to move singly, as in a vector with a fixed sum."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.scalar.basic as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, variable_depends_on
from pytensor.tensor.math import Sum

from leapjet.errors import ModelError, quoted
from leapjet.model.conditions import necessary, viewed
from leapjet.model.discrete.dependence import Dependence
from leapjet.model.discrete.facts import Facts, Unproven
from leapjet.model.patterns import operation


class Ties(NamedTuple):
    """Ties give each site its group, and its side of the group's equation."""

    group: np.ndarray
    """Groups are numbered from 0. A site in no group has -1."""
    side: np.ndarray
    """A side is 1 or -1. Sites on the same side of an equation move in opposite directions."""


def equations(term: Variable) -> Iterator[list[Variable]]:
    """Yield the two sides of each equation without which the term is not finite."""
    for test, truth in necessary(term):
        if isinstance(operation(test), ps.EQ if truth else ps.NEQ):
            yield test.owner.inputs


def has_fixed_sum(value: Variable, term: Variable) -> bool:
    """Tell whether the unknown's own term refuses every change to a single entry."""
    return any(
        isinstance(operation(own), Sum)
        and viewed(own.owner.inputs[0]) is value
        and not variable_depends_on(other, value)
        for sides in equations(term)
        for own, other in (map(viewed, sides), map(viewed, reversed(sides)))
    )


def find_ties(
    values: Sequence[Variable], sums: Sequence[Variable], facts: Facts, opaque: Sequence[Variable]
) -> Ties:
    """Group the sites by equations, then by sums of integers, then by `opaque` unknown.

    A move within a group is valid whether or not it is needed, so the last two are guesses.
    """
    dependence = Dependence.on(values, facts)
    source = np.repeat(np.arange(len(values)), [facts[value].value.size for value in values])
    ties = Ties(np.full(len(source), -1), np.ones(len(source), np.int32))
    numbers = itertools.count()

    def groups(sides: Sequence[Variable]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sites behind each entry, and those of them that are behind the first side."""
        tags = np.broadcast_arrays(*dependence.of(sides))
        first, both = map(dependence.sets.members, (tags[0], dependence.sets.union(*tags)))
        for row in np.flatnonzero(np.diff(both.indptr) > 1):
            yield tuple(m.indices[m.indptr[row] : m.indptr[row + 1]] for m in (both, first))

    def tie(sites: np.ndarray) -> None:
        if len(sites := sites[ties.group[sites] < 0]) > 1:
            ties.group[sites] = next(numbers)

    for sides in (sides for total in sums for sides in equations(total)):
        involved = [i for i, value in enumerate(values) if value in ancestors(sides)]
        candidates = np.flatnonzero(np.isin(source, involved))
        try:
            found = list(groups(sides)) if len(candidates) > 1 else []
        except Unproven:
            tie(candidates)
            continue
        for sites, first in found:
            earlier = ties.group[sites]
            if (earlier != earlier[0]).any():
                raise _overlap([values[i] for i in np.unique(source[sites[earlier >= 0]])])
            tie(sites)
            ties.side[sites] = np.where(np.isin(sites, first), 1, -1)
    for variable in ancestors(sums):
        counts = isinstance(operation(variable), Sum) and "int" in variable.type.dtype
        if counts and variable_depends_on(variable, values):
            with contextlib.suppress(Unproven):
                for sites, _ in groups([variable]):
                    tie(sites)
    for value in opaque:
        tie(np.flatnonzero(source == values.index(value)))
    return ties


def _overlap(values: Sequence[Variable]) -> ModelError:
    return ModelError(
        f"An entry of {quoted(value.name for value in values)} is bound by several equations at "
        "once, such as fixed sums of both rows and columns, so no change to one or two entries is "
        "possible and the chains would not move.\nMake only the free entries unknowns and compute "
        "the others from them, or sum the variable out of the model."
    )
