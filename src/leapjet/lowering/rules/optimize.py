"""These rules solve `root` and `minimize` on the device, from the start that SciPy would get."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
from jax import Array
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.optimize import (
    MinimizeOp,
    MinimizeScalarOp,
    RootOp,
    RootScalarOp,
    rewrite_optimize_inner_graph,
)
from scipy.optimize import Bounds

from leapjet.errors import LeapjetError
from leapjet.lowering import callbacks
from leapjet.lowering.registry import traced_rule
from leapjet.lowering.rewriting import Backend, rewritten
from leapjet.lowering.values import Value
from leapjet.lowering.walk import Walk
from leapjet.numerics import searches

# Where golden-section search takes its first look into an interval.
GOLDEN = (3 - 5**0.5) / 2


@rewrite_optimize_inner_graph.register(Backend)
def _leave_unrewritten(*_: Any, **__: Any) -> None:
    """A rewritten graph may have no gradient, so `_InnerFunction` differentiates first."""


class _InnerFunction:
    """This is an Op's inner function of a flat vector, with the other inputs fixed."""

    def __init__(self, walk: Walk, node: Apply, values: Sequence[Value]) -> None:
        self.walk, self.op = walk, node.op
        (start, *self.arguments), limits = node.op.split_inputs(values)
        self.start = jnp.asarray(walk.array(start))
        self.limits = {
            name: jnp.asarray(walk.array(limit), self.start.dtype)
            for name, limit in zip(node.op.bound_kwargs, limits, strict=True)
        }

    def _run(self, graph: FunctionGraph, x: Array, *extra: Array) -> list[Array]:
        def outputs() -> list[Array]:
            inputs = [x.reshape(self.start.shape), *self.arguments, *extra]
            return [jnp.asarray(self.walk.array(v), x.dtype) for v in self.walk.run(graph, inputs)]

        # A trial point that fails a check is one to step back from.
        results, fault = self.walk.nested(outputs)()
        return results if fault is None else [jnp.where(fault == 0, r, np.nan) for r in results]

    @cached_property
    def _function(self) -> FunctionGraph:
        body = self.op.fgraph.unfreeze()
        return rewritten(body.inputs, body.outputs[:1])

    def value(self, x: Array) -> Array:
        return self._run(self._function, x)[0]

    def derivatives(self, minimising: bool) -> Callable[[Array], tuple[Array, Array, Array]]:
        """Make a function that gives the value, what vanishes at a solution, and its Jacobian."""
        body = self.op.fgraph.unfreeze()
        x, value = body.inputs[0], body.outputs[0]
        residuals = pytensor.grad(value, x) if minimising else value
        weights = pt.tensor(dtype=residuals.dtype, shape=residuals.type.shape)
        row = pytensor.grad(None, x, known_grads={residuals: weights}, disconnected_inputs="ignore")
        graph = rewritten([*body.inputs, weights], [value, residuals, row])
        size = self.start.size

        def evaluate(x: Array) -> tuple[Array, Array, Array]:
            units = jnp.eye(size, dtype=x.dtype).reshape(size, *self.start.shape)
            each = jax.vmap(lambda unit: self._run(graph, x, unit), out_axes=[None, None, 0])
            value, residuals, rows = each(units)
            return value, residuals.ravel(), rows.reshape(size, size)

        return evaluate


def _root(problem: _InnerFunction) -> tuple[Array, Array]:
    op, start = problem.op, problem.start
    if "bracket" in problem.limits and op.method not in ("newton", "secant", "halley"):
        return searches.bracketed(problem.value, *problem.limits["bracket"][:2])
    if isinstance(op, RootScalarOp) and op.method == "secant":
        nearby = start * (1 + 1e-4) + jnp.where(start < 0, -1e-4, 1e-4).astype(start.dtype)
        second = jnp.asarray(op.optimizer_kwargs.get("x1", nearby), start.dtype)
        return searches.secant(problem.value, start, second)
    evaluate = problem.derivatives(minimising=False)
    return searches.descend(lambda x: searches.root_step(*evaluate(x)[1:]), start.ravel())


def _minimum(problem: _InnerFunction) -> tuple[Array, Array]:
    start, bounds = problem.start.ravel(), problem.op.optimizer_kwargs.get("bounds")
    low, high = (jnp.asarray(limit, start.dtype) for limit in _box(bounds))
    if "bounds" in problem.limits:
        low, high = problem.limits["bounds"]
        start = (low + GOLDEN * (high - low))[None]
    elif isinstance(problem.op, MinimizeScalarOp):
        points = problem.limits.get("bracket", jnp.array([0, 1], start.dtype))
        heights = jnp.stack([problem.value(point) for point in points])
        start = points[jnp.argmin(jnp.where(jnp.isnan(heights), np.inf, heights))][None]
    evaluate = problem.derivatives(minimising=True)

    def assess(x: Array) -> tuple[Array, Array]:
        value, gradient, hessian = evaluate(x)
        held = ((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0))
        return value, searches.downhill_step(x, gradient, hessian, ~held)

    return searches.descend(assess, start, low, high)


def _box(bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return -np.inf, np.inf
    if isinstance(bounds, Bounds):
        return bounds.lb, bounds.ub
    lows, highs = np.array(bounds, float).T
    return np.where(np.isnan(lows), -np.inf, lows), np.where(np.isnan(highs), np.inf, highs)


@traced_rule(RootOp, RootScalarOp, MinimizeOp, MinimizeScalarOp)
def solve(walk: Walk, node: Apply, *values: Value) -> Any:
    """Find a root or a minimum, and say whether it was found.

    SciPy is called back for a custom method, for constraints, and for a function with no gradient.
    """
    op = node.op
    if callable(op.method) or op.optimizer_kwargs.get("constraints"):
        return callbacks.call_back(walk, node, *values)
    problem = _InnerFunction(walk, node, values)
    try:
        x, found = (_root if isinstance(op, RootOp | RootScalarOp) else _minimum)(problem)
    except (NullTypeGradError, NotImplementedError) as error:
        if isinstance(error, LeapjetError):
            raise
        return callbacks.call_back(walk, node, *values)
    return x.reshape(problem.start.shape), found
