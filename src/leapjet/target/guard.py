"""The guard at a fit's own draws: the log density that was sampled, beside the plain one.

An error `e` in the gradient moves the posterior by `sqrt(e' Σ e)` standard deviations. That is also
the spread of the error in the log density over the posterior's draws, so comparing densities there
measures the harm without knowing `Σ`. The sampler has recorded its own, so this covers every pass
for speed and the fused loop, in the very program that made the draws.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError, OptimizationError, quoted
from leapjet.inference.draws import Draws
from leapjet.lowering import function as calling
from leapjet.lowering.hoisting import split_by_inputs
from leapjet.lowering.user_ops import WRAPPERS, ops_within
from leapjet.model.density import density_graph
from leapjet.model.guard import give_up
from leapjet.target.target import Target

POINTS = 8
# In the log density, and so in posterior standard deviations. The Monte Carlo error of a mean is as
# large with an effective sample size of 400.
LARGEST_ERROR = 0.05
# After a short warm-up a chain may be so far out that rounding alone is larger.
RELATIVE_ERROR = 1e-13
# The host keeps all the arrays that it computes, so beyond this cost it is no oracle.
LARGEST_COST_ON_HOST = 2**23

type Values = Sequence[np.ndarray]


def guarded[T](fit: Callable[[SampleConfig], T], config: SampleConfig) -> T:
    """Make a fit, and make it again on the plain graph if its optimisations fail the guard."""
    try:
        return fit(config)
    except OptimizationError as error:
        plain = without_optimizations(config, error)
    return fit(plain)


def without_optimizations(config: SampleConfig, error: OptimizationError) -> SampleConfig:
    """Log why a fit is made again, and give the settings for that."""
    give_up([], error, logging.WARNING)
    return replace(config, given_up=True)


def check_at_draws(target: Target, draws: Draws, logp: np.ndarray) -> None:
    """Raise an `OptimizationError` if `logp`, at these draws, is not the plain graph's.

    Under less than float64, `rounding.check_at_draws` makes that comparison.
    """
    if not (target.optimizations and target.precision.is_full):
        return
    count = len(draws.position) * draws.length
    numbers = np.linspace(0, count - 1, min(POINTS, count)).astype(int)
    picks = [divmod(number, draws.length) for number in numbers.tolist()]
    points = [
        target.coordinates.to_model(draws.position[at], [values[at] for values in draws.discrete])
        for at in picks
    ]
    sampled, size = np.array([logp[at] for at in picks]), target.coordinates.size
    # The host compiles nothing, so it is asked first. Its special functions and solvers are
    # others, so where it differs the plain program decides.
    with contextlib.suppress(LeapjetError):
        if _suits_host(target) and is_close(sampled, _on_host(target, points), size):
            return
    plain = _on_device(target, points)
    if not is_close(sampled, plain, size):
        raise OptimizationError(
            f"With {quoted(target.optimizations)}, the log density at the draws is up to "
            f"{np.abs(sampled - plain).max():.2g} from the plain one, which could move the "
            "posterior by as many standard deviations."
        )


def is_close(found: np.ndarray, expected: np.ndarray, size: int) -> bool:
    """Tell whether log densities at draws of `size` coordinates give the expected posterior.

    An error in the gradient counts in proportion to a draw's distance from the posterior. Densities
    that lie further apart than a posterior's do are of chains that have not arrived, of which the
    diagnostics will tell, and which the plain graph would only make slower.
    """
    excess = max(np.ptp(found) / (10 + 5 * np.sqrt(size)), 1)
    return bool(np.allclose(found, expected, RELATIVE_ERROR, LARGEST_ERROR * excess))


def _suits_host(target: Target) -> bool:
    """Tell whether the plain density is small enough for the host, and has no loop to slow it."""
    ops = (op for node in toposort([target.plain]) for op in ops_within(node.op))
    has_loops = any(isinstance(op, (Scan, *WRAPPERS)) for op in ops)
    return target.cost <= LARGEST_COST_ON_HOST and not has_loops


def _on_host(target: Target, points: Sequence[Values]) -> np.ndarray:
    graphs, data = target.graphs, target.data
    inputs = graphs.value_vars
    on_data, at_point = graphs.cached(
        ("plain on the host", target.plain),
        lambda: split_by_inputs(
            graphs.prepare(inputs, [target.plain], kinds=(), thorough=False), len(inputs)
        ),
    )
    prepared = data.evaluate(on_data)
    return np.array([data.evaluate(at_point, [*point, *prepared])[0] for point in points])


def _on_device(target: Target, points: Sequence[Values]) -> np.ndarray:
    graphs, forms = target.graphs, target.coordinates.forms
    graph = density_graph(graphs, target.plain, gradient=False)
    bound = target.data.bind(graphs.program(graph, target.precision), forms)

    def at(point: Values) -> float:
        values = [np.asarray(value, form.dtype) for value, form in zip(point, forms, strict=True)]
        (logp,), fault = calling.call(bound, values, target.device)
        return -np.inf if fault else float(logp)

    return np.array([*map(at, points)])
