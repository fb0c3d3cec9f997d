"""Give a target's work on rows to fused loops, where that pays and the guard agrees."""

import contextlib
import logging
import threading
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from cachetools import LRUCache, cached
from pytensor.graph.fg import FunctionGraph

from leapjet.errors import LeapjetError
from leapjet.lowering.fused import plan
from leapjet.lowering.fused.translation import Facts
from leapjet.model import guard
from leapjet.model.starts import Point
from leapjet.options.fused_loop import FUSED_LOOP
from leapjet.target.guard import LARGEST_COST_ON_HOST
from leapjet.target.target import DensityData, Target, TargetArguments

KEPT_PLANS = 16
NAME = "fused_loop"


def loops_for(plain: Target) -> plan.Plan | None:
    """Plan the loops of a target, unless they would not pay."""
    arrays = plain.arguments.density.arrays
    is_large = sum(array.nbytes for array in arrays) >= FUSED_LOOP.least_bytes_in_single
    if plain.code.trace.cost < FUSED_LOOP.least_cost or not (plain.precision.is_full or is_large):
        return None
    with plain.precision.scope():
        return _planned(plain, [*map(np.asarray, arrays)])


def with_loops(plain: Target, graph: FunctionGraph) -> Target:
    """Return a target of the same density `graph` with fused loops, or else `plain` itself."""
    if (loops := loops_for(plain)) is None:
        return plain
    arrays = plain.arguments.density.arrays
    with plain.precision.scope():
        packed = jax.device_put(loops.pack([*map(np.asarray, arrays)]), plain.device)
    arguments = TargetArguments(DensityData(arrays, packed))
    code, names = replace(plain.code, loops=loops), (*plain.optimizations, NAME)
    fused = replace(plain, code=code, arguments=arguments, optimizations=names)
    verdicts = plain.bound.verdicts
    if "loops" not in verdicts:
        candidates = plain.starts[0].candidates(np.random.default_rng(0))
        found = map(partial(_agrees, fused, plain, graph), candidates)
        try:
            verdicts["loops"] = next((verdict for verdict in found if verdict is not None), None)
        except RuntimeError as error:
            # These are LLVM's errors and XLA's. One that is not the loop's will come up again.
            guard.give_up([NAME], f"It cannot be loaded: {error}", logging.WARNING)
            return plain
    return fused if guard.is_kept([NAME], verdicts["loops"]) else plain


@cached(
    LRUCache(KEPT_PLANS),
    key=lambda plain, data: (plain.code.trace.content, plain.code.uses, Facts.of(data)),
    lock=threading.Lock(),
)
def _planned(plain: Target, data: list[np.ndarray]) -> plan.Plan | None:
    """Plan the loops. Fits of equal traces share the first plan, and so its executables."""
    coordinates = plain.coordinates
    position = jax.ShapeDtypeStruct((coordinates.size,), plain.precision.real)
    return plan.planned(plain.code.evaluate, data, position, coordinates.discrete_forms)


def _agrees(fused: Target, plain: Target, graph: FunctionGraph, point: Point) -> bool | None:
    """Compare densities and gradients at a point, or give None if the plain one is not finite.

    The host compiles nothing, so it is asked first. Its special functions and solvers are others,
    so where it differs the plain program decides.
    """
    start = plain.coordinates.from_model(point)
    found = fused.logdensity_and_grad(*start)
    tolerance = plain.precision.tolerances.programs
    if plain.precision.is_full and plain.cost <= LARGEST_COST_ON_HOST:
        with contextlib.suppress(LeapjetError):
            on_host = plain.data.evaluate(graph, plain.coordinates.to_model(*start))
            if np.isfinite(on_host[0]) and guard.is_close(found, on_host, tolerance):
                return True
    expected = plain.logdensity_and_grad(*start)
    return guard.is_close(found, expected, tolerance) if np.isfinite(expected[0]) else None
