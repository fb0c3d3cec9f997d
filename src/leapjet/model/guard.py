"""The guard of the optimising passes: their density and gradient beside the plain ones.

Both are evaluated on the host, which compiles nothing, at a few of the points where a chain might
start. Only the terms that a pass has changed are compared. That finds a faulty pass before any call
uses it. What is too small to see so far from the posterior is left to `target/guard.py`.
"""

import logging
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from leapjet.backend.precision import DOUBLE_TOLERANCES
from leapjet.errors import LeapjetError, quoted
from leapjet.lowering.hoisting import split_by_inputs
from leapjet.model import pipeline
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.patterns import addends, is_real, operation
from leapjet.model.starts import Starts

_log = logging.getLogger("leapjet")

POINTS = 2
# Relative to the density, or to the largest entry of the gradient. Rounding is far below it.
TOLERANCE = DOUBLE_TOLERANCES.programs
# A factor that changes nothing of a point but how the work on it is rounded.
NUDGE = 1 + 1e-14


class _Comparison(NamedTuple):
    loops: FunctionGraph
    """Gives what the model's loops compute, which is slow on the host, and so is done once."""
    on_data: FunctionGraph
    at_point: FunctionGraph
    """Gives the plain density and gradients, and then the optimised ones."""


def agrees(
    graphs: ModelGraphs, data: ModelData, plain: Variable, optimised: Variable
) -> bool | None:
    """Tell whether an optimised log density, and its gradient, equal the plain ones.

    The answer is None if the plain density is finite at no start, or if its own rounding is as
    large as the tolerance, as under a covariance that is nearly singular.
    """
    if optimised is plain:
        return True
    comparison = graphs.cached(("guard", optimised), lambda: _comparison(graphs, plain, optimised))
    prepared = data.evaluate(comparison.on_data)
    looped, agreeing = None, 0
    for point in Starts(graphs, data).candidates(np.random.default_rng(0)):
        try:
            looped = looped or data.evaluate(comparison.loops, point.values())
            results = data.evaluate(comparison.at_point, [*point.values(), *looped, *prepared])
        except LeapjetError:
            continue
        half = len(results) // 2
        if not np.isfinite(results[0]):
            looped = None
        elif not is_close(results[half:], results[:half], TOLERANCE):
            nudged = [v * NUDGE if v.dtype.kind == "f" else v for v in point.values()]
            again = data.evaluate(comparison.at_point, [*nudged, *looped, *prepared])
            return False if is_close(again[:half], results[:half], TOLERANCE / 10) else None
        elif (agreeing := agreeing + 1) == POINTS:
            break
    return True if agreeing else None


def is_close(found: Sequence[ArrayLike], expected: Sequence[ArrayLike], tolerance: float) -> bool:
    """Compare a log density and its gradients with others, wherever those are finite."""
    for pair in ((found[:1], expected[:1]), (found[1:], expected[1:])):
        ours, plain = (np.concatenate([[], *map(np.ravel, part)]) for part in pair)
        finite = np.isfinite(plain)
        slack = tolerance * np.abs(plain[finite]).max(initial=1)
        if not np.allclose(ours[finite], plain[finite], rtol=0, atol=slack):
            return False
    return True


def is_kept(names: Sequence[str], verdict: bool | None) -> bool:
    """Act on what `agrees` has said of some optimisations, and say why if they are given up."""
    if verdict is None:
        give_up(names, "At no start is the plain density precise enough to check them.")
    elif not verdict:
        give_up(names, "At a start, the density or its gradient differs from the plain one.")
        warnings.warn(
            "An optimisation of leapjet's changed this model's density or its gradient, so the "
            "plain density is used instead. The result is right, but may take longer. Please "
            "report the model.",
            stacklevel=2,
        )
    return bool(verdict)


def give_up(names: Sequence[str], reason: object, level: int = logging.INFO) -> None:
    """Log why some optimisations are not used."""
    _log.log(level, "leapjet does without %s. %s", quoted(names) if names else "optimising", reason)


def _comparison(graphs: ModelGraphs, plain: Variable, optimised: Variable) -> _Comparison:
    summands = [addends(total) for total in pipeline.merged([], [plain, optimised])]
    for summand in list(summands[0]):
        if summand in summands[1]:
            summands[0].remove(summand)
            summands[1].remove(summand)
    totals = [pt.add(pt.constant(0.0, dtype="float64"), *own) for own in summands]
    # No pass for speed looks inside a loop, so what one computes can stand as an input.
    loops = [v for v in ancestors(totals) if isinstance(operation(v), Scan)]
    stand_ins = {variable: variable.type() for variable in loops}
    totals = graph_replace(totals, stand_ins, strict=False) if loops else totals
    inputs = [*graphs.value_vars, *stand_ins.values()]
    reals = [*graphs.continuous, *filter(is_real, stand_ins.values())]

    def with_gradients(totals: list[Variable]) -> list[Variable]:
        outputs = []
        for total in totals:
            gradients = pytensor.grad(total, reals, disconnected_inputs="ignore") if reals else []
            outputs += [total, *gradients]
        return outputs

    purpose = graphs.purpose(kinds=(), thorough=False, name=("guard", *map(inputs.index, reals)))
    whole = pipeline.prepare(inputs, totals, purpose, with_gradients)
    return _Comparison(
        graphs.prepare(graphs.value_vars, loops, kinds=(), thorough=False),
        *split_by_inputs(whole, len(inputs)),
    )
