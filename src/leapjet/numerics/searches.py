"""These iterations find a root or a minimum, to the precision of their dtype.

Each returns its last iterate, and whether that is a solution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.special.numerics import eps

MOST_EVALUATIONS = 500


def _negligible(step: Array, x: Array, power: float = 0.6) -> Array:
    """Tell whether a step is so small that, under quadratic convergence, the next is rounding."""
    return jnp.all(jnp.abs(step) <= eps(x) ** power * jnp.abs(x) + eps(x) ** (power + 0.3))


class _Descent(NamedTuple):
    x: Array
    merit: Array
    step: Array
    share: Array
    """This is how much of the step to try next."""
    count: Any
    done: Any


def descend(
    assess: Callable[[Array], tuple[Array, Array]], start: Array, low: Any = None, high: Any = None
) -> tuple[Array, Array]:
    """Follow the steps that `assess` proposes, halving each until the merit does not rise."""

    def attempt(state: _Descent) -> _Descent:
        x = jnp.clip(state.x + state.share * state.step, low, high)
        merit, step = assess(x)
        first = state.count == 0
        # Next to a minimum the merit is flat to within rounding.
        better = first | (merit <= state.merit + 16 * eps(start) * jnp.abs(state.merit))
        better &= jnp.all(jnp.isfinite(step))
        done = jnp.where(first, ~better, _negligible(state.share * state.step, state.x))
        taken = _Descent(x, merit, step, jnp.minimum(4 * state.share, 1), state.count + 1, done)
        refused = state._replace(share=state.share / 2, count=state.count + 1, done=done)
        return jax.tree.map(lambda new, old: jnp.where(better, new, old), taken, refused)

    one = jnp.ones((), start.dtype)
    state = _Descent(start, one * np.inf, jnp.zeros_like(start), one, np.int32(0), np.False_)
    state = lax.while_loop(lambda s: ~s.done & (s.count < MOST_EVALUATIONS), attempt, state)
    return state.x, jnp.isfinite(state.merit) & _negligible(state.step, state.x, power=0.3)


def root_step(residuals: Array, jacobian: Array) -> tuple[Array, Array]:
    """Give the squared residuals and Newton's step, or the steepest step if there is no such."""
    step = (
        -residuals / jacobian[0] if len(residuals) == 1 else -jnp.linalg.solve(jacobian, residuals)
    )
    steepest = -(residuals[:, None] * jacobian).sum(0)
    flat = jnp.all(steepest == 0) & jnp.any(residuals != 0)
    fallback = jnp.where(flat, 1, steepest)
    return jnp.sum(residuals**2), jnp.where(jnp.all(jnp.isfinite(step)), step, fallback)


def downhill_step(x: Array, gradient: Array, hessian: Array, free: Array) -> Array:
    """Compute Newton's step in the `free` entries, with each curvature taken as positive."""
    gradient = jnp.where(free, gradient, 0)
    hessian = jnp.where(free[:, None] & free, hessian, jnp.eye(len(x), dtype=x.dtype))
    curvatures, axes = (
        (hessian[0], jnp.ones_like(hessian)) if len(x) == 1 else jnp.linalg.eigh(hessian)
    )
    axis_gradient = (gradient[:, None] * axes).sum(0)
    # Where the objective is nearly straight, go no further than the point's own scale.
    floor = jnp.abs(axis_gradient) / (1 + jnp.abs(x).max())
    moves = jnp.where(
        axis_gradient == 0, 0, axis_gradient / jnp.maximum(jnp.abs(curvatures), floor)
    )
    return -(axes * moves).sum(1)


def secant(f: Callable[[Array], Array], older: Array, x: Array) -> tuple[Array, Array]:
    """Find a root of `f` by the secant method, from the two starting points `older` and `x`."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        older, f_older, x, count, _ = state
        f_x = f(x)
        step = jnp.where(f_x == 0, 0, f_x * (older - x) / (f_x - f_older))
        stuck = ~jnp.isfinite(step)
        done = stuck | _negligible(step, x, power=0.75)
        return jnp.where(stuck, older, x), f_x, jnp.where(stuck, x, x + step), count + 1, done

    older, _, x, _, _ = lax.while_loop(
        lambda state: ~state[4] & (state[3] < MOST_EVALUATIONS),
        advance,
        (older, f(older), x, np.int32(0), np.False_),
    )
    return x, _negligible(x - older, x, power=0.3)


def bracketed(f: Callable[[Array], Array], a: Array, b: Array) -> tuple[Array, Array]:
    """Find a root by false position in its Illinois form, with a bisection at every fourth step.

    The root is NaN unless `f` changes sign between `a` and `b`.
    """

    def is_open(state: tuple[Any, ...]) -> Array:
        a, f_a, b, f_b, count = state
        wide = jnp.abs(a - b) > 4 * eps(b) * jnp.abs(b) + eps(b) ** 2
        return wide & (jnp.sign(f_a) * jnp.sign(f_b) < 0) & (count < MOST_EVALUATIONS)

    def narrow(state: tuple[Any, ...]) -> tuple[Any, ...]:
        a, f_a, b, f_b, count = state
        share = f_b / (f_b - f_a)
        # A step of at least the tolerance closes the bracket once `b` has converged.
        least = (2 * eps(b) * jnp.abs(b) + eps(b) ** 2 / 2) / jnp.abs(a - b)
        share = jnp.where((count % 4 == 3) | ~(share < 1), 0.5, jnp.maximum(share, least))
        x = b + share * (a - b)
        f_x = f(x)
        crossed = jnp.sign(f_x) != jnp.sign(f_b)
        return jnp.where(crossed, b, a), jnp.where(crossed, f_b, f_a / 2), x, f_x, count + 1

    a, f_a, b, f_b, count = lax.while_loop(is_open, narrow, (a, f(a), b, f(b), np.int32(0)))
    valid = jnp.sign(f_a) * jnp.sign(f_b) <= 0
    return jnp.where(valid, jnp.where(f_a == 0, a, b), np.nan), valid & (count < MOST_EVALUATIONS)
