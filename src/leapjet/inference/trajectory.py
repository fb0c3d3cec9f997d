"""One trajectory of multinomial NUTS, built a leapfrog step at a time without recursion.

Points are numbered in the order in which they are made, the start being 0, so the subtree that
doubles a tree of `2**d` points holds the numbers `2**d` to `2**(d + 1) - 1`. Point `n` completes
one balanced subtree for each trailing 1 of `n` in binary, and the first point of each is found
in the checkpoint numbered by its own count of 1s. Point 11 = 0b1011 completes (10, 11) and
(8 ... 11); their first points, 0b1010 and 0b1000, are in checkpoints 2 and 1, and 11 itself is
in checkpoint 3. Checkpoint 0 holds the far end of the tree, which makes the check of the whole
tree, at points 1, 3, 7 ..., one more case of the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference import metric as metrics
from leapjet.inference.metric import Metric
from leapjet.inference.noise import Choices

LARGEST_ENERGY_ERROR = 1000.0

type Density = Callable[[Array], tuple[Array, ...]]
"""Gives the log density, its gradient and, if it knows, what the former has lost to rounding."""


class Point(NamedTuple):
    position: Array
    gradient: Array
    logp: Array
    residue: Array
    """What `logp` has lost to rounding, which in float32 can be as much as a step's error."""
    kinetic: Array


class End(NamedTuple):
    """An end of the tree. Momentum and force are in whitened coordinates."""

    position: Array
    momentum: Array
    force: Array


class Checkpoints(NamedTuple):
    """Each is (largest depth + 1, size)."""

    momentum: Array
    previous_momentum: Array
    previous_sum: Array


class Trajectory(NamedTuple):
    front: End
    """The end that is growing."""
    back: End
    momentum_sum: Array
    checkpoints: Checkpoints
    step: Array
    """Negative while the tree grows backwards in time."""
    steps: Array
    depth: Array
    start_logp: Array
    start_rest: Array
    """The rest of the first energy. Kept apart, the large logp cancels before it can round."""
    sample: Point
    log_weight: Array
    proposal: Point
    """The subtree's sample."""
    subtree_log_weight: Array
    acceptance_sum: Array
    choices: Choices
    """Those of the latest point."""
    diverged: Array
    turned: Array
    """Whether the whole tree, or a part of the subtree, has made a U-turn."""
    rejected: Array
    """Whether the subtree has diverged or turned within itself, and so gives no sample."""


def select[T](condition: Array, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def _kinetic(momentum: Array) -> Array:
    return 0.5 * jnp.sum(momentum * momentum)


def begin(
    point: Point, momentum: Array, step: Array, metric: Metric, checkpoints: Checkpoints
) -> Trajectory:
    """The first doubling always goes forwards: the momentum's own sign is random."""
    end = End(point.position, momentum, metrics.force(metric, point.gradient))
    point = point._replace(kinetic=_kinetic(momentum))
    zero, none, no = jnp.zeros_like(point.logp), jnp.zeros((), np.int32), jnp.zeros((), bool)
    return Trajectory(
        front=end,
        back=end,
        momentum_sum=momentum,
        checkpoints=checkpoints,
        step=step,
        steps=none,
        depth=none + 1,
        start_logp=point.logp,
        start_rest=point.kinetic - point.residue,
        sample=point,
        log_weight=zero,
        proposal=point,
        subtree_log_weight=zero - np.inf,
        acceptance_sum=zero,
        choices=Choices(zero, zero, no),
        diverged=no,
        turned=no,
        rejected=no,
    )


def leapfrog(density: Density, metric: Metric, end: End, step: Array) -> tuple[End, Point]:
    halfway = end.momentum + 0.5 * step * end.force
    position = end.position + step * metrics.velocity(metric, halfway)
    logp, gradient, *known = density(position)
    force = metrics.force(metric, gradient)
    momentum, residue = halfway + 0.5 * step * force, known[0] if known else jnp.zeros_like(logp)
    point = Point(position, gradient, logp, residue, _kinetic(momentum))
    return End(position, momentum, force), point


def extend(
    tree: Trajectory, front: End, point: Point, choices: Choices, branch: bool
) -> Trajectory:
    """Add the next point to the subtree."""
    number = tree.steps + 1
    error = (tree.start_logp - point.logp) + (point.kinetic - point.residue - tree.start_rest)
    diverged = ~jnp.isfinite(error) | (error > LARGEST_ENERGY_ERROR)
    log_weight = jnp.where(diverged, -np.inf, -error)
    subtree_log_weight = jnp.logaddexp(tree.subtree_log_weight, log_weight)
    # The subtree's first point is taken even if it has no weight, so that it can be read.
    passed_over = choices.within >= jnp.exp(log_weight - subtree_log_weight)

    slot = lax.population_count(number)
    saved = Checkpoints(front.momentum, tree.front.momentum, tree.momentum_sum)
    checkpoints = jax.tree.map(lambda rows, row: _put(rows, row, slot), tree.checkpoints, saved)
    checkpoints = checkpoints._replace(momentum=_put(checkpoints.momentum, tree.back.momentum, 0))
    momentum_sum = tree.momentum_sum + front.momentum
    completed = lax.population_count(number ^ (number + 1)) - 1
    find = _first_turn_by_loop if branch else _first_turn_at_once
    turning_slot = find(checkpoints, slot, completed, front.momentum, momentum_sum)
    return tree._replace(
        front=front,
        momentum_sum=momentum_sum,
        checkpoints=checkpoints,
        steps=number,
        proposal=select(passed_over, tree.proposal, point),
        subtree_log_weight=subtree_log_weight,
        acceptance_sum=tree.acceptance_sum + jnp.exp(jnp.minimum(log_weight, 0)),
        choices=choices,
        diverged=diverged,
        turned=turning_slot >= 0,
        rejected=diverged | (turning_slot > 0),
    )


def subtree_is_over(tree: Trajectory) -> Array:
    return tree.rejected | (tree.steps & (tree.steps + 1) == 0)


def merge(tree: Trajectory, depth_limit: Array) -> tuple[Trajectory, Array]:
    """Join the subtree to the tree, and prepare the next doubling. Also gives whether to stop."""
    odds = jnp.exp(tree.subtree_log_weight - tree.log_weight)
    done = tree.rejected | tree.turned | (tree.depth >= depth_limit)
    reverse = tree.choices.forwards != (tree.step > 0)
    merged = tree._replace(
        front=select(reverse, tree.back, tree.front),
        back=select(reverse, tree.front, tree.back),
        step=jnp.where(reverse, -tree.step, tree.step),
        depth=tree.depth + ~done,
        sample=select(~tree.rejected & (tree.choices.between < odds), tree.proposal, tree.sample),
        log_weight=jnp.logaddexp(tree.log_weight, tree.subtree_log_weight),
        subtree_log_weight=jnp.full_like(tree.log_weight, -np.inf),
    )
    return merged, done


def _put(rows: Array, row: Array, slot: Array | int) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, slot, 0, allow_negative_indices=False)


def _turns(left: Checkpoints, right: Checkpoints, momentum: Array, momentum_sum: Array) -> Array:
    """Whether the subtree that ends here turns, given the first points of its two halves.

    Besides the whole, each half is checked with the nearest point of the other, as in Stan: on a
    nearly periodic orbit the whole alone can miss the turn.
    """
    whole = momentum_sum - left.previous_sum
    first = right.previous_sum - left.previous_sum + right.momentum
    second = momentum_sum - right.previous_sum + right.previous_momentum
    pairs = (
        (whole, left.momentum),
        (whole, momentum),
        (first, left.momentum),
        (first, right.momentum),
        (second, right.previous_momentum),
        (second, momentum),
    )
    return ~(jnp.stack([jnp.sum(span * end, axis=-1) for span, end in pairs]) > 0).all(axis=0)


def _first_turn_by_loop(
    checkpoints: Checkpoints, slot: Array, completed: Array, momentum: Array, momentum_sum: Array
) -> Array:
    """The checkpoint at which the smallest turning subtree starts, or -1."""

    def row(number: Array) -> Checkpoints:
        return jax.tree.map(
            lambda rows: lax.dynamic_index_in_dim(
                rows, number, 0, False, allow_negative_indices=False
            ),
            checkpoints,
        )

    def check(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        right, _ = carry
        return right - 1, _turns(row(right - 1), row(right), momentum, momentum_sum)

    left, turned = lax.while_loop(
        lambda carry: ~carry[1] & (carry[0] > slot - completed), check, (slot, jnp.zeros((), bool))
    )
    return jnp.where(turned, left, -1)


def _first_turn_at_once(
    checkpoints: Checkpoints, slot: Array, completed: Array, momentum: Array, momentum_sum: Array
) -> Array:
    lefts = jax.tree.map(lambda rows: rows[:-1], checkpoints)
    rights = jax.tree.map(lambda rows: rows[1:], checkpoints)
    starts = jnp.arange(len(lefts.momentum), dtype=slot.dtype)
    due = (slot - completed <= starts) & (starts < slot)
    return jnp.max(jnp.where(due & _turns(lefts, rights, momentum, momentum_sum), starts, -1))
