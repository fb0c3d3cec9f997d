"""Specialise a loop for the likely value of each branch, with the general body as the fallback.

PyMC chooses between formulas by conditions on parameters: a negative binomial is a Poisson if its
shape is huge, and any density is -inf unless its checks hold. Vectors compute both formulas. So a
loop has a second body for a guess at the switches, which serves the positions where it is right.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from leapjet.lowering.fused.nodes import ON_HOST, Node, needed
from leapjet.lowering.fused.translation import Term, Total


class UsualCase(NamedTuple):
    """A guess at each switch, and the terms of each total if all are right."""

    guesses: dict[Node, bool]
    terms: dict[Total, list[Term]]


def usual_case(totals: Sequence[Total]) -> UsualCase:
    """Guess that checks hold, and that other conditions, being special cases, do not."""
    nodes = needed(root for total in totals for root in total.roots)
    checks = {x.operands[0] for x in nodes if x.op == "select" and x.operands[2].equals(-math.inf)}
    guesses = {node: node in checks for node in nodes if node.is_switch}
    simpler: dict[Node, Node] = {}
    for node in nodes:
        if node in guesses:
            simpler[node] = node.graph.constant(guesses[node])
        elif node.op in ON_HOST and not node.is_known:
            simpler[node] = node.graph.apply(node.op, *(simpler[x] for x in node.operands))
        else:
            simpler[node] = node
    terms = {
        total: [term._replace(value=simpler[term.value]) for term in total.terms]
        for total in totals
    }
    return UsualCase(guesses, terms)
