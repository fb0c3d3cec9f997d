"""The cost model: times are estimated from counts, so a model always takes the same route.

Times are nanoseconds for one entry, rounded from measurements on a processor with AVX2.
"""

import math
from collections.abc import Iterable, Sequence

from leapjet.lowering.fused import functions
from leapjet.lowering.fused.nodes import needed
from leapjet.lowering.fused.translation import Total

_IN_LIBRARY = 10.0
_IN_XLA = {
    **dict.fromkeys(functions.IN_LIBRARY, _IN_LIBRARY),
    **dict.fromkeys(["exp", "logistic", "tanh"], 2.0),
    **dict.fromkeys(["log", "log1p", "expm1"], 5.0),
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min", "div", "sqrt"], 0.5),
    "pow": 15.0,
    "gather": 0.7,
    "scatter-add": 1.5,
    "dot_general": 0.25,
}
_OTHER_IN_XLA = 0.12
_IN_A_LOOP = {"library": _IN_LIBRARY, "entry": 0.4, "div": 0.35, "sqrt": 0.6}
_OTHER_IN_A_LOOP = 0.05
_SCATTER, _COPY = 0.6, 0.5
# With a call in it, XLA no longer compiles a sampler's step as one function, which costs this much.
_CALL = 60_000.0
# A loop must earn its compilation, and its check, within this many calls: a short fit's.
_CALLS = 20_000
_COMPILING, _COMPILING_A_NODE, _NODES_THAT_DOUBLE_IT = 3e8, 3e5, 5000


def in_xla(work: Iterable[tuple[str, int]]) -> float:
    """Estimate XLA's time for these primitives, each with its count of entries."""
    return sum(_IN_XLA.get(name, _OTHER_IN_XLA) * entries for name, entries in work)


def of_rows(totals: Sequence[Total]) -> float:
    """Estimate the time of a loop's pass over the data."""
    nodes = needed(root for total in totals for root in total.roots)
    terms = [term for total in totals for term in total.terms]
    row = sum(_IN_A_LOOP.get(x.op, _OTHER_IN_A_LOOP) for x in nodes if x.columns)
    row += sum(_SCATTER if term.shift else _OTHER_IN_A_LOOP for term in terms)
    return row * math.prod(totals[0].space)


def of_loop(totals: Sequence[Total]) -> float:
    """Estimate a loop's time for a call, with that call's share of the time to compile it."""
    nodes = needed(root for total in totals for root in total.roots)
    terms = [term for total in totals for term in total.terms]
    tables = frozenset().union(*(total.tables for total in totals))
    copied = sum(table.aval.size for table in tables) + sum(total.size for total in totals)
    gathers = sum(x.op == "entry" and bool(x.columns) for x in nodes)
    size = len(nodes) + len(terms) + 8 * (gathers + sum(bool(term.shift) for term in terms))
    compiling = _COMPILING_A_NODE * size * (1 + size / _NODES_THAT_DOUBLE_IT)
    return of_rows(totals) + _COPY * copied + compiling / _CALLS + least_of_loop()


def least_of_loop() -> float:
    """Estimate what even the smallest loop costs."""
    return _CALL + _COMPILING / _CALLS
