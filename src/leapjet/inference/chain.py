"""A chain of NUTS as a state machine whose step is one leapfrog step and its bookkeeping.

When a trajectory ends, the same step records the draw and adapts the step size, and the next one
draws a momentum and goes on. So under `vmap` no chain waits for the deepest tree, and the host can
stop a chain after any number of steps without changing its draws.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference import noise, step_size, trajectory
from leapjet.inference.metric import Metric
from leapjet.inference.noise import Choices
from leapjet.inference.step_size import StepSize
from leapjet.inference.trajectory import Checkpoints, End, Point, Trajectory, select

BEGIN, LEAP, MERGE, FINISH, UPDATE = map(np.int32, range(5))

STATISTICS = {
    "lp": float,
    "energy": float,
    "step_size": float,
    "acceptance_rate": float,
    "n_steps": int,
    "tree_depth": int,
    "diverging": bool,
    "reached_max_treedepth": bool,
}


class Latent(NamedTuple):
    """The discrete unknowns, and what their updates have learnt. Both may be empty."""

    values: Any
    tuning: Any


class Target(NamedTuple):
    density: Callable[[Array, Any], tuple[Array, ...]]
    """From a position and the discrete values to what a `trajectory.Density` gives."""
    update: Callable[[Array, Array, Latent, Array], Latent] | None = None
    """From a key, a position, the discrete state and whether to adapt, to a new discrete state."""


class Settings(NamedTuple):
    """What the host may change between chunks without compiling."""

    metric: Metric
    target_accept: Any
    depth_limit: Any
    adapting: Any
    until: Any
    """The chain rests once it has made this many draws in all."""


class Chain(NamedTuple):
    key: Any
    draws: Any
    phase: Any
    stale: Any
    """Whether the density at the current position is still to be evaluated."""
    tree: Trajectory
    """Between trajectories, only its sample matters: that is the chain's position."""
    step_size: StepSize
    latent: Latent


class Record(NamedTuple):
    """Draws, along the first axis."""

    position: Any
    gradient: Any
    latent: Any
    statistics: Any
    """The columns are `STATISTICS`."""


def new_chain(
    key: Any, position: Any, latent: Latent, step: float, largest_depth: int, xp: Any = np
) -> Chain:
    vector, zero = xp.zeros_like(position), xp.zeros((), position.dtype)
    none, no = xp.zeros((), np.int32), xp.zeros((), bool)
    rows = xp.zeros((largest_depth + 1, len(position)), position.dtype)
    point, end = Point(position, vector, zero, zero, zero), End(position, vector, vector)
    tree = Trajectory(
        *(end, end, vector, Checkpoints(rows, rows, rows), zero, none, none, zero, zero),
        *(point, zero, point, zero, zero, Choices(zero, zero, no), no, no, no),
    )
    return Chain(key, none, none + BEGIN, ~no, tree, StepSize(zero + step, zero, ~no), latent)


def _begin(chain: Chain, settings: Settings) -> Chain:
    point = chain.tree.sample
    momentum = noise.momentum(chain.key, chain.draws, len(point.position), point.position.dtype)
    # A step of length zero evaluates the density without a second copy of it in the program.
    step = jnp.where(chain.stale, 0, chain.step_size.value)
    point = point._replace(gradient=jnp.where(chain.stale, 0, point.gradient))
    tree = trajectory.begin(point, momentum, step, settings.metric, chain.tree.checkpoints)
    # Without continuous unknowns there is no trajectory, and the draw is ready at once.
    phase = LEAP if len(momentum) else jnp.where(chain.stale, LEAP, FINISH)
    return chain._replace(tree=tree, phase=phase)


def _leap(chain: Chain, settings: Settings, target: Target, branch: bool) -> Chain:
    tree = chain.tree
    front, point = trajectory.leapfrog(
        lambda position: target.density(position, chain.latent.values),
        settings.metric,
        tree.front,
        tree.step,
    )
    choices = noise.choices(chain.key, chain.draws, tree.steps + 1, point.logp.dtype)
    tree = trajectory.extend(tree, front, point, choices, branch)
    return chain._replace(tree=tree, phase=jnp.where(trajectory.subtree_is_over(tree), MERGE, LEAP))


def _merge(chain: Chain, settings: Settings) -> Chain:
    tree, done = trajectory.merge(chain.tree, settings.depth_limit)
    tree = tree._replace(sample=select(chain.stale, tree.proposal, tree.sample))
    phase = jnp.where(chain.stale, BEGIN, jnp.where(done, FINISH, LEAP))
    return chain._replace(tree=tree, phase=phase, stale=jnp.zeros((), bool))


def _finish(chain: Chain, settings: Settings, target: Target) -> Chain:
    if target.update and not len(chain.tree.sample.position):
        return chain._replace(draws=chain.draws + 1, phase=UPDATE)
    acceptance = chain.tree.acceptance_sum / chain.tree.steps
    adapted = step_size.adapt(chain.step_size, acceptance, settings.target_accept)
    return chain._replace(
        draws=chain.draws + 1,
        phase=UPDATE if target.update else BEGIN,
        step_size=select(settings.adapting, adapted, chain.step_size),
    )


def _update(chain: Chain, settings: Settings, update: Callable[..., Latent]) -> Chain:
    key = noise.latent_key(chain.key, chain.draws)
    latent = update(key, chain.tree.sample.position, chain.latent, settings.adapting)
    return chain._replace(latent=latent, phase=BEGIN, stale=jnp.ones((), bool))


def _draw(chain: Chain) -> Record:
    tree, sample = chain.tree, chain.tree.sample
    statistics = {
        "lp": sample.logp,
        "energy": sample.kinetic - sample.logp,
        "step_size": chain.step_size.value,
        "acceptance_rate": tree.acceptance_sum / tree.steps,
        "n_steps": tree.steps,
        "tree_depth": tree.depth,
        "diverging": tree.diverged,
        "reached_max_treedepth": ~(tree.rejected | tree.turned),
    }
    if not len(sample.position):
        none = ("n_steps", "tree_depth", "diverging", "reached_max_treedepth")
        statistics |= dict.fromkeys(none, jnp.zeros(())) | {"acceptance_rate": jnp.ones(())}
    row = jnp.stack([statistics[name].astype(sample.logp.dtype) for name in STATISTICS])
    return Record(sample.position, sample.gradient, chain.latent.values, row)


def _blank_record(chain: Chain, rows: int) -> Record:
    forms = jax.eval_shape(_draw, chain)
    return jax.tree.map(lambda form: jnp.zeros((rows, *form.shape), form.dtype), forms)


def _write(record: Record, chain: Chain, row: Array) -> Record:
    return jax.tree.map(
        lambda rows, new: lax.dynamic_update_index_in_dim(
            rows, new, row, 0, allow_negative_indices=False
        ),
        record,
        _draw(chain),
    )


def has_work(chain: Chain, until: Array) -> Array:
    return (chain.phase != BEGIN) | chain.stale | (chain.draws < until)


def advance_branching(
    target: Target, chain: Chain, settings: Settings, steps: Any, capacity: int
) -> tuple[Chain, Record]:
    """Up to `steps` leapfrog steps and `capacity` draws, taking only the branches that are due.

    Each branch is a loop that runs once or not at all, because XLA updates a loop's state in
    place but copies a conditional's.
    """
    first = chain.draws
    until = jnp.minimum(settings.until, first + capacity)

    def during(phase: np.int32, function: Callable[[Chain], Chain], chain: Chain) -> Chain:
        return lax.while_loop(lambda chain: chain.phase == phase, function, chain)

    def subtree(carry: tuple[Chain, Record, Array]) -> tuple[Chain, Record, Array]:
        chain, record, left = carry
        chain = during(BEGIN, lambda chain: _begin(chain, settings), chain)
        chain, left = lax.while_loop(
            lambda inner: (inner[0].phase == LEAP) & (inner[1] > 0),
            lambda inner: (_leap(inner[0], settings, target, branch=True), inner[1] - 1),
            (chain, left),
        )
        chain = during(MERGE, lambda chain: _merge(chain, settings), chain)
        chain, record = lax.while_loop(
            lambda inner: inner[0].phase == FINISH,
            lambda inner: (
                _finish(inner[0], settings, target),
                _write(inner[1], inner[0], inner[0].draws - first),
            ),
            (chain, record),
        )
        if update := target.update:
            chain = during(UPDATE, lambda chain: _update(chain, settings, update), chain)
        return chain, record, left

    chain, record, _ = lax.while_loop(
        lambda carry: (carry[2] > 0) & has_work(carry[0], until),
        subtree,
        (chain, _blank_record(chain, capacity), steps),
    )
    return chain, record


# Under masks a discrete update costs as much when no chain is due, so it is offered this seldom.
STEPS_BETWEEN_UPDATES = 8


def advance_masked(
    target: Target, chain: Chain, settings: Settings, steps: Any, capacity: int
) -> tuple[Chain, Record]:
    """The same steps for `vmap`: a counted loop that computes all branches and keeps one."""
    first = chain.draws
    until = jnp.minimum(settings.until, first + capacity)

    def step(_: Any, carry: tuple[Chain, Record]) -> tuple[Chain, Record]:
        chain, record = carry
        starting = (chain.phase == BEGIN) & has_work(chain, until)
        chain = select(starting, _begin(chain, settings), chain)
        # A resting chain leaps on the spot. That overwrites only what `_begin` sets afresh, and
        # spares a masked copy of the checkpoints.
        active = chain.phase == LEAP
        tree = chain.tree._replace(
            step=jnp.where(active, chain.tree.step, 0), steps=jnp.where(active, chain.tree.steps, 0)
        )
        moved = _leap(chain._replace(tree=tree), settings, target, branch=False)
        chain = moved._replace(phase=jnp.where(active, moved.phase, chain.phase))
        chain = select(chain.phase == MERGE, _merge(chain, settings), chain)
        # The row is written at every step, and is left behind once its draw is final.
        record = _write(record, chain, chain.draws - first)
        return select(chain.phase == FINISH, _finish(chain, settings, target), chain), record

    start = chain, _blank_record(chain, capacity + 1)
    if not (update := target.update):
        return lax.fori_loop(0, steps, step, start)

    # Without a trajectory, one step evaluates the density and the next records the draw.
    between = STEPS_BETWEEN_UPDATES if len(chain.tree.sample.position) else 2

    def round_(_: Any, carry: tuple[Chain, Record]) -> tuple[Chain, Record]:
        chain, record = lax.fori_loop(0, between, step, carry)
        return select(chain.phase == UPDATE, _update(chain, settings, update), chain), record

    return lax.fori_loop(0, 1 + (steps - 1) // between, round_, start)
