"""PyMC takes the lower bound of a truncated count to be a whole number, which it need not be."""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from leapjet.model.conditions import is_impossible, viewed
from leapjet.model.patterns import in_order, is_real, operation, same


def cuts_below_counts(terms: Sequence[Variable]) -> set[Variable]:
    """Find each `lower - 1` at which PyMC takes a truncated count's CDF. It must be rounded up.

    It is known by its place: it fills the shape of a value that `value < lower` makes impossible.
    """
    found = set()
    for term in ancestors(terms):
        if not isinstance(operation(term), ps.Switch):
            continue
        test, outside, inside = term.owner.inputs
        if not ((sides := in_order(test)) and sides[0] == "<" and is_impossible(outside)):
            continue
        value, lower = map(viewed, sides[1:])
        if not is_real(lower):
            continue
        for filled in ancestors([inside], blockers=[value, lower]):
            if isinstance(operation(filled), ps.Second):
                template, entry = map(viewed, filled.owner.inputs)
                if same(template, value) and _is_one_less(entry, lower):
                    found.add(filled)
    return found


def _is_one_less(entry: Variable, lower: Variable) -> bool:
    if not isinstance(operation(entry), ps.Sub):
        return False
    whole, taken = map(viewed, entry.owner.inputs)
    return same(whole, lower) and isinstance(taken, pt.TensorConstant) and taken.data.tolist() == 1
