"""Solve an ordinary differential equation, with the derivatives of its solution.

An explicit method runs until the system proves stiff, and an implicit one does the rest. Both are
from Hairer and Wanner, "Solving Ordinary Differential Equations". They use arithmetic and loops
alone, since a call to LAPACK would keep XLA from compiling a CPU's loop as one function.

What is integrated is a matrix with a row for each state. Its first column holds the states, and the
others their derivatives in the initial states and then in the parameters.

No step crosses a time at which the rates switch. A step ends just before it, and the next begins
just after it. If that time depends on the parameters, the derivatives jump there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.integrate import DOP853

type System = Callable[[Array, Array], tuple[Array, Array]]
"""From a time and the states to their rates, and the rates' Jacobian in states and parameters."""

# Relative and absolute, by the number of bits. The first is the default of SciPy's `odeint`.
TOLERANCES = {64: 1.49012e-8, 32: 1e-5}
# These two count the attempted steps since the last output.
MOST_STEPS = 5000
MOST_EXPLICIT_STEPS = 500
# The explicit method is stable while the step times the fastest rate of decay is below about 6.
# Accuracy alone keeps it far lower, so many steps above STIFF show a stiff system.
STIFF = 4.0
MOST_STIFF_STEPS = 15
MOST_NEWTON_STEPS = 8
# Of the marks that change at one time, this many are looked at.
MOST_TOGETHER = 8

# Dormand and Prince's method of order 8. The last stage is the rate at the end of the step.
_STAGES = np.pad(np.vstack([DOP853.A, DOP853.B]), [(0, 0), (0, 1)])
_STAGE_TIMES = np.append(DOP853.C, 1)
_STAGE_ERRORS = np.stack([DOP853.E5, DOP853.E3])

# Radau IIA of order 5, whose weights integrate a parabola through the nodes up to each of them.
_NODES = np.array([4 - 6**0.5, 4 + 6**0.5, 10]) / 10
_POWERS = np.vander(_NODES, increasing=True)
_RADAU = (_POWERS * _NODES[:, None] / [1, 2, 3]) @ np.linalg.inv(_POWERS)
_RADAU_ERROR = np.array([[-13 - 7 * 6**0.5, -13 + 7 * 6**0.5, -1]]) / 3
_RADAU_EIGENVALUE = 1 / (3 + 3 ** (2 / 3) - 3 ** (1 / 3))


class Solution(NamedTuple):
    """Both arrays have an entry for each time, and are NaN throughout if the solver failed."""

    states: Array
    sensitivities: Array


class Switches(NamedTuple):
    """This tells where in time the rates may switch."""

    marks: Callable[[Array], Array]
    """From a time to a vector, of which an entry changes at each switch."""
    delay: Callable[[Array, Array], Array]
    """From a time, and weights that pick a mark, to the derivatives of its switch's time."""
    origin: float
    """The user's times are this far from 0, and so are rounded more coarsely."""


class _Point(NamedTuple):
    values: Array
    rates: Array
    jacobian: Array
    """This is the Jacobian of the states' rates in the states."""


class _Attempt(NamedTuple):
    end: _Point
    error: Array
    """The step is good if this is at most 1."""
    stiff: Any


class _Progress(NamedTuple):
    time: Array
    point: _Point
    step: Array
    outputs: Array
    written: Any
    since_output: Any
    stiff_steps: Any


def solve(system: System, start: Array, times: Array, switches: Switches | None = None) -> Solution:
    """Integrate from the states `start` at time 0. `times` must not be negative, nor decrease."""
    size, zero = len(start), np.int32(0)
    system = jax.jit(system)
    time = jnp.zeros((), start.dtype)
    width = jax.eval_shape(system, time, start)[1].shape[1]
    values = jnp.column_stack([start, jnp.eye(size, width, dtype=start.dtype)])
    point = _evaluate(system, time, values)
    # In the first step, nothing changes by more than a hundredth of its size, or of 1.
    step = jnp.minimum(0.01 / jnp.max(jnp.abs(point.rates) / (1 + jnp.abs(values))), times[-1])
    outputs = jnp.zeros((len(times), *values.shape), start.dtype)
    state = _Progress(time, point, jnp.where(times[-1] > 0, step, 1), outputs, *[zero] * 3)

    def goes_on(state: _Progress) -> Array:
        moves = state.time + state.step > state.time
        return moves & (state.written < len(times)) & (state.since_output < MOST_STEPS)

    def is_easy(state: _Progress) -> Array:
        quick = state.since_output < MOST_EXPLICIT_STEPS
        return goes_on(state) & quick & (state.stiff_steps < MOST_STIFF_STEPS)

    for goes, method, power in ((is_easy, _explicit, 8), (goes_on, _implicit, 4)):
        advance = partial(_advance, partial(method, system), power, times)
        if switches:
            advance = partial(_advance_to_switch, advance, system, switches, times)
        state = lax.while_loop(goes, advance, state)
    outputs = jnp.where(state.written == len(times), state.outputs, np.nan)
    return Solution(outputs[..., 0], outputs[..., 1:])


def _advance_to_switch(
    advance: Callable[..., _Progress],
    system: System,
    switches: Switches,
    times: Array,
    state: _Progress,
) -> _Progress:
    """Try one step, up to the next switch at most, and cross the switch if the step reaches it."""
    # Within this of a switch, rounding may put a time on either side.
    margin = 2 * jnp.finfo(times.dtype).eps * (switches.origin + times[-1])
    goal = lax.dynamic_index_in_dim(times, state.written, keepdims=False)
    marks = switches.marks(state.time)

    def changes(time: Array) -> Array:
        return jnp.abs(switches.marks(time) - marks) > 0

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_past = changes(middle).any()
        return jnp.where(is_past, ends[0], middle), jnp.where(is_past, middle, ends[1])

    end = jnp.maximum(jnp.minimum(state.time + state.step, goal), state.time)
    is_ahead = changes(end).any()
    first = jnp.where(is_ahead, state.time, end), end
    before, after = lax.while_loop(lambda ends: ends[1] - ends[0] > margin, halve, first)
    stop = jnp.where(is_ahead, jnp.maximum(before - margin, state.time), np.inf)
    state = advance(state, stop)

    def cross(state: _Progress) -> _Progress:
        time, old = after + margin, state.point
        new = _evaluate(system, time, old.values)
        values = old.values + (time - state.time) * (old.rates + new.rates) / 2
        # Of marks that change together, one whose time depends on the parameters is taken.
        changed = changes(time)
        places = jnp.cumsum(changed) == np.arange(1, MOST_TOGETHER + 1)[:, None]
        weights = (changed & places).astype(time.dtype)
        delays = jnp.nan_to_num(jax.vmap(partial(switches.delay, time))(weights))
        delay = delays[jnp.abs(delays).sum(axis=1).argmax()]
        jump = (old.rates - new.rates)[:, :1] * delay
        values += jnp.pad(jump, [(0, 0), (1 + len(values), 0)])
        return state._replace(time=time, point=_evaluate(system, time, values))

    return lax.cond(state.time >= stop, cross, lambda state: state, state)


def _advance(
    method: Callable[[Array, _Point, Array], _Attempt],
    power: int,
    times: Array,
    state: _Progress,
    stop: Array | float = np.inf,
) -> _Progress:
    """Try one step, up to the next output at most. Its error goes as this `power` of its length."""
    goal = lax.dynamic_index_in_dim(times, state.written, keepdims=False)
    # The crossing of a switch may have passed the goal by a rounding.
    time = jnp.maximum(jnp.minimum(jnp.minimum(state.time + state.step, goal), stop), state.time)
    arrives = time >= goal
    step = time - state.time
    end, error, stiff = method(state.time, state.point, step)
    error = jnp.where(jnp.isfinite(error + jnp.sum(end.values + end.rates)), error, np.inf)
    good = error <= 1
    done = good & arrives
    proposal = jnp.minimum(step, state.step) * jnp.clip(0.85 * error ** (-1 / power), 0.2, 6)
    return _Progress(
        time=jnp.where(good, time, state.time),
        point=jax.tree.map(partial(jnp.where, good), end, state.point),
        # A step that an output or a switch has cut short says little about the next.
        step=jnp.where(done | (good & (time >= stop)), jnp.maximum(proposal, state.step), proposal),
        outputs=lax.dynamic_update_index_in_dim(state.outputs, end.values, state.written, 0),
        written=state.written + done,
        since_output=jnp.where(done, 0, state.since_output + 1),
        stiff_steps=state.stiff_steps + (good & stiff),
    )


def _evaluate(system: System, time: Array, values: Array) -> _Point:
    """Compute the rates of the states, and those of their derivatives by the chain rule."""
    size = len(values)
    rates, jacobian = system(time, values[:, 0])
    direct = jnp.pad(jacobian[:, size:], [(0, 0), (size, 0)])
    chained = _product(jacobian[:, :size], values[:, 1:]) + direct
    return _Point(values, jnp.column_stack([rates, chained]), jacobian[:, :size])


def _explicit(system: System, time: Array, start: _Point, step: Array) -> _Attempt:
    weights, offsets = (jnp.asarray(table, step.dtype) for table in (_STAGES, _STAGE_TIMES))

    def stage(i: Array, carried: tuple[Array, _Point]) -> tuple[Array, _Point]:
        rates = carried[0]
        values = start.values + step * _product(weights[i][None], rates)[0]
        point = _evaluate(system, time + offsets[i] * step, values)
        return lax.dynamic_update_index_in_dim(rates, point.rates, i, 0), point

    rates = jnp.broadcast_to(start.rates, (len(weights), *start.rates.shape))
    rates, end = lax.fori_loop(1, len(weights), stage, (rates, start))
    fifth, third = _norms(step * _product(_STAGE_ERRORS, rates), start.values, end.values)
    error = jnp.where(fifth == 0, 0, fifth * (fifth / jnp.hypot(fifth, 0.1 * third)))
    # The last two stages are at one time, so their difference shows the fastest rate of decay.
    apart = _product(_STAGES[-1:] - _STAGES[-2:-1], rates)
    stiff = jnp.abs(rates[-1] - rates[-2]).sum() > STIFF * jnp.abs(apart).sum()
    return _Attempt(end, error, stiff)


def _implicit(system: System, time: Array, start: _Point, step: Array) -> _Attempt:
    size, width = start.values.shape
    # The states' own Jacobian serves Newton's method in every column.
    solver = _resolvent(step * jnp.kron(_RADAU.astype(step.dtype), start.jacobian))
    at_nodes = jax.vmap(partial(_evaluate, system))

    def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        moves, _, count = state
        rates = at_nodes(time + step * _NODES.astype(step.dtype), start.values + moves).rates
        residuals = step * _product(_RADAU, rates) - moves
        change = _product(solver, residuals.reshape(-1, width)).reshape(moves.shape)
        return moves + change, _norms(change, start.values, start.values + moves).max(), count + 1

    moves, change, _ = lax.while_loop(
        lambda state: (state[1] > 0.1) & (state[2] < MOST_NEWTON_STEPS),
        improve,
        (jnp.zeros((3, size, width), step.dtype), jnp.full_like(step, np.inf), np.int32(0)),
    )
    end = _evaluate(system, time + step, start.values + moves[-1])
    # The resolvent damps the estimate in fast directions, as the method damps the error itself.
    estimate = _RADAU_EIGENVALUE * (step * start.rates + _product(_RADAU_ERROR, moves)[0])
    damped = _product(_resolvent(_RADAU_EIGENVALUE * step * start.jacobian), estimate)
    error = _norms(damped, start.values, end.values)
    return _Attempt(end, jnp.where(change <= 0.1, error, np.inf), False)


def _norms(errors: Array, before: Array, after: Array) -> Array:
    """Find the largest entry of each matrix of errors, in units of what is tolerated there."""
    tolerance = TOLERANCES[jnp.finfo(errors.dtype).bits]
    scale = tolerance * (1 + jnp.maximum(jnp.abs(before), jnp.abs(after)))
    return jnp.max(jnp.abs(errors) / scale, axis=(-2, -1))


def _product(matrix: Any, array: Array) -> Array:
    """Multiply a matrix into the first axis of an array, in a form that XLA fuses."""
    matrix = jnp.asarray(matrix, array.dtype)
    return jnp.sum(matrix.reshape(matrix.shape + (1,) * (array.ndim - 1)) * array, axis=1)


def _resolvent(matrix: Array) -> Array:
    """Invert the identity minus a matrix, by Gauss-Jordan elimination with partial pivoting."""
    size = len(matrix)
    identity, rows = jnp.eye(size, dtype=matrix.dtype), jnp.arange(size)

    def eliminate(i: Array, table: Array) -> Array:
        best = jnp.argmax(jnp.where(rows >= i, jnp.abs(table[:, i]), -1))
        pivot = table[best] / table[best, i]
        table = jnp.where((rows == best)[:, None], table[i], table)
        return jnp.where((rows == i)[:, None], pivot, table - table[:, i, None] * pivot)

    return lax.fori_loop(0, size, eliminate, jnp.hstack([identity - matrix, identity]))[:, size:]
