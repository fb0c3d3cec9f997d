"""One trajectory of multinomial NUTS, built a leapfrog step at a time without recursion.

The method is that of Hoffman and Gelman (2014), with the multinomial choice of Betancourt (2017).

Points are numbered in the order in which they are made, the start being 0, so the subtree that
doubles a tree of `2**d` points holds the numbers `2**d` to `2**(d + 1) - 1`. Point `n` completes
one balanced subtree for each trailing 1 of `n` in binary, and the first point of each is found
in the slot numbered by its own count of 1s. Point 11 = 0b1011 completes (10, 11) and
(8 ... 11); their first points, 0b1010 and 0b1000, are in slots 2 and 1, and 11 itself is
in slot 3. Slot 0 holds the far end of the tree, which makes the check of the whole
tree, at points 1, 3, 7 ..., one more case of the same.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference.arrays import once, select
from leapjet.inference.integrators import IntegratorState, Proposal, kinetic_energy
from leapjet.inference.noise import Choices

LARGEST_ENERGY_ERROR = 1000.0


class UTurnState(NamedTuple):
    """For the first point of each open subtree, what the U-turn criterion needs of it.

    Each field has one row for each slot, so it is (largest depth + 1, size).
    """

    momentum: Array
    previous_momentum: Array
    previous_sum: Array


class Trajectory(NamedTuple):
    """A tree of points, and the subtree that is being added to it."""

    front: IntegratorState
    """The end that is growing."""
    back: IntegratorState
    momentum_sum: Array
    u_turn: UTurnState
    step: Array
    """Negative while the tree grows backwards in time."""
    steps: Array
    gradients: Array
    """It exceeds `steps` if some of those were refined."""
    depth: Array
    start_logp: Array
    start_rest: Array
    sample: Proposal
    log_weight: Array
    proposal: Proposal
    """The subtree's sample."""
    subtree_log_weight: Array
    acceptance_sum: Array
    choices: Choices
    """Those of the latest point."""
    diverged: Array
    turned: Array
    """Whether the whole tree, or a part of the subtree, has made a U-turn."""
    rejected: Array
    """Whether the subtree gives no sample: it has diverged, turned, or cannot be retraced."""

    def energy_error(self, point: Proposal) -> Array:
        """Compute how much the energy has risen from the start of the trajectory to a point."""
        return (self.start_logp - point.logp) + (point.rest - self.start_rest)


def begin(point: Proposal, momentum: Array, step: Array, u_turn: UTurnState) -> Trajectory:
    """Start a trajectory at `point`. It first grows forwards: the momentum's sign is random."""
    point = point._replace(kinetic_energy=kinetic_energy(momentum))
    assert point.whitened_gradient is not None
    end = IntegratorState(point.position, momentum, point.whitened_gradient, point.logp, point.rest)
    zero = jnp.zeros_like(point.logp)
    none = jnp.zeros((), np.int32)
    no = jnp.zeros((), bool)
    return Trajectory(
        front=end,
        back=end,
        momentum_sum=momentum,
        u_turn=u_turn,
        step=step,
        steps=none,
        gradients=none,
        depth=none + 1,
        start_logp=point.logp,
        start_rest=point.rest,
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


def extend(
    tree: Trajectory, front: IntegratorState, point: Proposal, choices: Choices, branching: bool
) -> Trajectory:
    """Add the next point to the subtree."""
    number = tree.steps + 1
    error = once(tree.energy_error(point))
    diverged = ~jnp.isfinite(error) | (error > LARGEST_ENERGY_ERROR)
    log_weight = once(jnp.where(diverged, -np.inf, -error))
    subtree_log_weight = once(jnp.logaddexp(tree.subtree_log_weight, log_weight))
    # The subtree's first point is taken even if it has no weight, so that it can be read.
    passed_over = choices.within >= jnp.exp(log_weight - subtree_log_weight)

    slot = lax.population_count(number)
    saved = UTurnState(front.momentum, tree.front.momentum, tree.momentum_sum)
    put = _put if branching else _put_under_a_mask
    u_turn = jax.tree.map(lambda rows, row: put(rows, row, slot), tree.u_turn, saved)
    u_turn = u_turn._replace(momentum=put(u_turn.momentum, tree.back.momentum, 0))
    momentum_sum = tree.momentum_sum + front.momentum
    completed = lax.population_count(number ^ (number + 1)) - 1
    find = _first_turn_by_loop if branching else _first_turn_at_once
    turning_slot = find(u_turn, slot, completed, front.momentum, momentum_sum)
    return tree._replace(
        front=front,
        momentum_sum=momentum_sum,
        u_turn=u_turn,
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
    """Tell whether the subtree is rejected, or has as many points as the tree."""
    return tree.rejected | (tree.steps & (tree.steps + 1) == 0)


def merge(tree: Trajectory, depth_limit: Array) -> tuple[Trajectory, Array]:
    """Join the subtree to the tree, and prepare the next doubling. Also tell whether to stop."""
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


def _put_under_a_mask(rows: Array, row: Array, slot: Array | int) -> Array:
    """Under `vmap`, `_put` is a scatter, which is a kernel of its own. This fuses with others."""
    return jnp.where(jnp.arange(len(rows))[:, None] == slot, row, rows)


def _turns(left: UTurnState, right: UTurnState, momentum: Array, momentum_sum: Array) -> Array:
    """Tell whether the subtree that ends here turns, given the first points of its two halves.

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
    products = [span * end for span, end in pairs]
    if whole.ndim == 1:
        sums = [*map(jnp.sum, products)]
    else:
        # On a GPU, one reduction of all six is one kernel.
        zeros = [np.zeros((), whole.dtype)] * len(products)
        sums = lax.reduce(products, zeros, lambda a, b: [*map(jnp.add, a, b)], [1])
    return ~(jnp.stack(sums) > 0).all(axis=0)


def _first_turn_by_loop(
    u_turn: UTurnState, slot: Array, completed: Array, momentum: Array, momentum_sum: Array
) -> Array:
    """Find the slot at which the smallest turning subtree starts, or -1."""

    def row(number: Array) -> UTurnState:
        return jax.tree.map(
            lambda rows: lax.dynamic_index_in_dim(
                rows, number, 0, False, allow_negative_indices=False
            ),
            u_turn,
        )

    def check(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        right, _ = carry
        return right - 1, _turns(row(right - 1), row(right), momentum, momentum_sum)

    left, turned = lax.while_loop(
        lambda carry: ~carry[1] & (carry[0] > slot - completed), check, (slot, jnp.zeros((), bool))
    )
    return jnp.where(turned, left, -1)


def _first_turn_at_once(
    u_turn: UTurnState, slot: Array, completed: Array, momentum: Array, momentum_sum: Array
) -> Array:
    lefts = jax.tree.map(lambda rows: rows[:-1], u_turn)
    rights = jax.tree.map(lambda rows: rows[1:], u_turn)
    starts = jnp.arange(len(lefts.momentum), dtype=slot.dtype)
    due = (slot - completed <= starts) & (starts < slot)
    return jnp.max(jnp.where(due & _turns(lefts, rights, momentum, momentum_sum), starts, -1))
