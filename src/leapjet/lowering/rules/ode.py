"""These rules solve `pm.ode.DifferentialEquation`, for its states and their sensitivities."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
from jax import Array
from pymc.ode import DifferentialEquation
from pymc.ode.utils import augment_system
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.precision import FLOAT64
from leapjet.backend.upstream.pymc import has_default_solver, ode_system, ode_times
from leapjet.lowering import callbacks, host
from leapjet.lowering.rates import Rates
from leapjet.lowering.registry import host_rule, traced_rule
from leapjet.lowering.rewriting import rewritten
from leapjet.lowering.rules import ode_switches
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.lowering.user_ops import runs_user_code
from leapjet.lowering.values import Value
from leapjet.lowering.walk import Walk
from leapjet.numerics import ode

# The walk's cost cannot know how often the solver will evaluate the system.
EVALUATIONS_PER_OUTPUT = 20
KEPT_SYSTEMS = 16


class _Graphs(NamedTuple):
    """These are the graphs of one system. Each takes its own inputs, and then shared variables."""

    rates: FunctionGraph
    """From the states, the time, the parameters and weights to the rates and the gradients."""
    marks: FunctionGraph | None
    """From the time and the parameters to numbers that change only where the rates may switch."""
    slopes: FunctionGraph | None
    """From those and weights to the gradients, in both, of the marks' levels."""

    @property
    def shared(self) -> list[Variable]:
        """The shared variables of all three graphs."""
        inputs = (variable for graph in self if graph for variable in graph.inputs)
        return [*dict.fromkeys(v for v in inputs if isinstance(v, SharedVariable))]


@traced_rule(DifferentialEquation)
def differential_equation(walk: Walk, node: Apply, *values: Value) -> Sequence[Array]:
    """Solve on the device, and give NaN if that fails."""
    graph = _system_graph(node.op, ode_system(node.op))
    if graph is None:
        return callbacks.call_back(walk, node, *values)
    return _solve(walk, node.op, graph, *values)


@host_rule(DifferentialEquation)
def differential_equation_on_host(node: Apply, *values: np.ndarray) -> Sequence[Any]:
    """Run the same solver on the CPU. Where PyMC's fails, it returns arbitrary numbers."""
    graph = _system_graph(node.op, ode_system(node.op))
    if graph is None:
        return host.perform(node, *values)
    # A program holds the present values of shared variables, so it cannot be kept if there are any.
    build = _compiled.__wrapped__ if graph.shared else _compiled
    with jax.core.eval_context(), FLOAT64.scope(), jax.default_device(jax.devices("cpu")[0]):
        return [*map(np.array, build(node.op, graph)(*values))]


@lru_cache(KEPT_SYSTEMS)
def _compiled(op: DifferentialEquation, graph: _Graphs) -> Callable[..., Sequence[Array]]:
    return jax.jit(lambda *values: _solve(Walk(), op, graph, *values))


def _solve(walk: Walk, op: DifferentialEquation, graph: _Graphs, *values: Value) -> Sequence[Array]:
    start, theta = (jnp.asarray(walk.array(value)) for value in values)
    if (len(start), len(theta)) != (op.n_states, op.n_theta):
        raise ValueError(
            f"y0 and theta have {len(start)} and {len(theta)} entries, "
            f"but n_states={op.n_states} and n_theta={op.n_theta}"
        )
    # The system's shared variables are no inputs of the node, so each binding reads them anew.
    shared = {v: walk.derive(partial(_value_of, v), volatile=True) for v in graph.shared}
    origin, *times = ode_times(op).tolist()
    direction = -1 if times[-1] < origin else 1

    def run(own: FunctionGraph, *given: Array) -> list[Array]:
        results = walk.run(own, [*given, *map(shared.__getitem__, own.inputs[len(given) :])])
        return [jnp.asarray(walk.array(result), start.dtype) for result in results]

    def marks(elapsed: Array) -> Array:
        return walk.nested(run)(graph.marks, origin + direction * elapsed, theta)[0][0]

    def delay(elapsed: Array, weights: Array) -> Array:
        time = origin + direction * elapsed
        (in_time, in_theta), _ = walk.nested(run)(graph.slopes, time, theta, weights)
        return jnp.where(in_time == 0, 0, -direction * in_theta / in_time)

    def row(elapsed: Array, states: Array, unit: Array) -> tuple[Array, Array]:
        rates, *gradients = run(graph.rates, states, origin + direction * elapsed, theta, unit)
        return rates, jnp.concatenate(gradients)

    def system(elapsed: Array, states: Array) -> tuple[Array, Array]:
        checked = walk.nested(partial(row, elapsed, states), EVALUATIONS_PER_OUTPUT * len(times))
        (rates, jacobian), fault = jax.vmap(checked)(jnp.eye(len(start), dtype=start.dtype))
        # A trial point that fails a check is one to step back from.
        rates = rates[0] if fault is None else jnp.where(fault == 0, rates[0], np.nan)
        return direction * rates, direction * jacobian

    spans = walk.derive(lambda: np.abs(np.subtract(times, origin)))
    switches = ode.Switches(marks, delay, abs(origin)) if graph.marks else None
    return ode.solve(system, start, jnp.asarray(walk.array(spans)), switches)


def _value_of(shared: Any) -> Any:
    return host.as_host(shared, shared.get_value())


@lru_cache(KEPT_SYSTEMS)
def _system_graph(op: DifferentialEquation, compiled: Any) -> _Graphs | None:
    """Build the graph of the rates, and of the gradients of a weighted sum of them.

    The answer is None if the Op must be left to PyMC: it has a solver of its own, its times are
    out of order, or its `func` holds Python Ops or has changed since PyMC `compiled` it.
    """
    gaps = np.diff(ode_times(op))
    if not has_default_solver(op) or not (np.all(gaps >= 0) or np.all(gaps <= 0)):
        return None
    with GRAPH_WORK:
        equation = Rates.of(op)
        if equation is None or not _is_unchanged(op, equation.written, compiled):
            return None
        inputs, rates = equation.inputs, equation.output
        states, time, theta = inputs
        weights = rates.type()
        gradients = pytensor.grad(
            None, [states, theta], known_grads={rates: weights}, disconnected_inputs="ignore"
        )
        graph = rewritten([*inputs, weights], [rates, *gradients])
        if any(runs_user_code(node.op) for node in graph.apply_nodes):
            return None
        if (levels := ode_switches.levels(rates, time, states)) is None:
            return _Graphs(graph, None, None)
        marks = pt.concatenate([(levels[0] > 0).astype("float64"), pt.floor(levels[1])])
        weights = pt.dvector()
        total = (weights * pt.concatenate(levels)).sum()
        slopes = pytensor.grad(total, [time, theta], disconnected_inputs="ignore")
        return _Graphs(
            graph, rewritten([time, theta], [marks]), rewritten([time, theta, weights], slopes)
        )


def _is_unchanged(op: DifferentialEquation, func: Callable[..., Any], compiled: Any) -> bool:
    """Tell whether `func` still gives the same graph, although it may read a loop's variable.

    PyMC keeps that graph only as rewritten for its own back end, where it has no gradient.
    """
    try:
        with pytensor.config.change_flags(mode=compiled.maker.mode):
            now = augment_system(func, op.n_states, op.n_theta).maker.fgraph
    except Exception:
        return False
    then = compiled.maker.fgraph
    cells = [[id(v.container.storage) for v in graph.inputs[4:]] for graph in (then, now)]
    return cells[0] == cells[1] and equal_computations(
        then.outputs[:1], now.outputs[:1], then.inputs, now.inputs
    )
