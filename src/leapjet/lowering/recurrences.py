"""Run a scan on a GPU, where each turn of a loop launches several kernels.

A linear recurrence becomes an associative scan, and any other small body is unrolled in part.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params
from jax.flatten_util import ravel_pytree

from leapjet.numerics.prefixes import prefixes

# So many steps make one turn, if each has at most so many primitives.
UNROLLED_STEPS, LARGEST_UNROLLED_BODY = 8, 150
# An associative scan pays for its compile time from this many steps on. Its work grows as the cube
# of the state's entries, and it holds all the steps' arrays at once.
LEAST_STEPS, LARGEST_STATE, MOST_ENTRIES = 64, 4, 2**20
# Such a loop takes some tens of turns, and at each a GPU waits for the host.
OPEN_TURNS = 200

_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "copy", "optimization_barrier"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "split", "unstack"),
    *("slice", "concatenate", "stack", "pad", "dynamic_slice", "dynamic_update_slice", "select_n"),
}

type Step = Callable[[Any, Array], tuple[Any, Any]]
"""Gives the next state and some outputs, from a state and the number of the step."""


def scan(step: Step, start: Any, length: int) -> tuple[Any, Any]:
    """Give the last state and the stacked outputs, as `lax.scan` does. `step` is traced once."""
    closed, forms = jax.make_jaxpr(step, return_shape=True)(start, np.int32(0))
    structure, numbers = jax.tree.structure(forms), jnp.arange(length, dtype=np.int32)

    def traced(state: Any, number: Array) -> Any:
        return jax.tree.unflatten(structure, jaxpr_as_fun(closed)(*jax.tree.leaves(state), number))

    body, leaves = list(_equations(closed.jaxpr)), jax.tree.leaves(start)
    entries = sum(output.aval.size for each in body for output in each.outvars)
    # Under float32 the product of many coefficients could overflow where the states do not.
    is_suited = (
        length >= LEAST_STEPS
        and length * entries <= MOST_ENTRIES
        and 0 < sum(map(np.size, leaves)) <= LARGEST_STATE
        and all(leaf.dtype == np.float64 for leaf in leaves)
        and not any("callback" in each.primitive.name for each in body)
    )
    if is_suited and _is_affine(closed.jaxpr, len(leaves)):
        return _all_at_once(traced, start, numbers)
    unroll = UNROLLED_STEPS if len(body) <= LARGEST_UNROLLED_BODY else 1
    return lax.scan(traced, start, numbers, unroll=unroll)


def count_turns(jaxpr: Any) -> int:
    """Count the turns of all loops. One whose length is not known counts as `OPEN_TURNS`."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(count_turns, jaxprs_in_params(equation.params)))
        turns = {"scan": equation.params.get("length"), "while": OPEN_TURNS}
        own = turns.get(equation.primitive.name)
        total += inner if own is None else own * (1 + inner)
    return total


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _is_affine(jaxpr: Any, count: int) -> bool:
    """Tell whether the first `count` outputs are affine in the first `count` inputs."""
    degrees = [1] * count + [0] * (len(jaxpr.invars) - count)
    return max(_degrees(jaxpr, degrees)[:count]) <= 1


def _degrees(jaxpr: Any, given: list[int]) -> list[int]:
    """Give each output's degree in the state: 0 if it is constant, 1 if affine, and else more."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def of(atoms: Any) -> list[int]:
        return [0 if isinstance(atom, Literal) else known.get(atom, 0) for atom in atoms]

    for equation in jaxpr.eqns:
        name, own = equation.primitive.name, of(equation.invars)
        if name == "jit":
            found = _degrees(equation.params["jaxpr"].jaxpr, own)
        elif name in ("mul", "dot_general"):
            found = [min(sum(own), 2)]
        elif name == "convert_element_type" and equation.params["new_dtype"] == np.float64:
            found = own
        elif name == "div":
            found = [2 if own[1] else own[0]]
        else:
            # An index or a condition can depend on the state only through another primitive.
            found = [max(own) if name in _LINEAR else 2 * any(own)] * len(equation.outvars)
        known.update(zip(equation.outvars, found, strict=True))
    return of(jaxpr.outvars)


def _all_at_once(step: Step, start: Any, numbers: Array) -> tuple[Any, Any]:
    """Compose the steps' affine maps, and then take every step from the state before it."""
    first, unravel = ravel_pytree(start)

    def following(state: Array, number: Array) -> tuple[Array, Array]:
        return (ravel_pytree(step(unravel(state), number)[0])[0],) * 2

    affine = jax.vmap(jax.jacfwd(following, has_aux=True), (None, 0))
    slopes, offsets = affine(jnp.zeros_like(first), numbers[:-1])
    slopes = jnp.concatenate([jnp.zeros_like(slopes[:1]), slopes])
    states = _solved(slopes, jnp.concatenate([first[None], offsets])[..., None])
    after, outputs = jax.vmap(step)(jax.vmap(unravel)(states[..., 0]), numbers)
    return jax.tree.map(lambda leaf: leaf[-1], after), outputs


def _solved(slopes: Array, offsets: Array) -> Array:
    """Solve the recurrence as a linear system, whose derivative is another such recurrence."""
    backwards = jnp.roll(slopes, -1, axis=0)[::-1].mT
    return lax.custom_linear_solve(
        lambda states: states - slopes @ jnp.roll(states, 1, axis=0),
        offsets,
        lambda _, right: prefixes(_composed, (slopes, right))[1],
        lambda _, right: prefixes(_composed, (backwards, right[::-1]))[1][::-1],
    )


def _composed(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    return _product(later[0], earlier[0]), _product(later[0], earlier[1]) + later[1]


def _product(left: Array, right: Array) -> Array:
    """A state of zero stays so, even where the product of the coefficients has overflowed."""
    left, right = left[..., :, :, None], right[..., None, :, :]
    is_void = (jnp.isinf(left) & (right == 0)) | ((left == 0) & jnp.isinf(right))
    return (jnp.where(is_void, 0, left) * jnp.where(is_void, 0, right)).sum(axis=-2)
