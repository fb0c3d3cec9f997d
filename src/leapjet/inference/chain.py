"""A chain of NUTS as a state machine whose step is one step of the integrator.

When a trajectory ends, the same step records the draw and adapts the step size, and the next one
draws a momentum and goes on. So under `vmap` no chain waits for the deepest tree, and the host can
stop a chain after any number of steps without changing its draws.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference import noise, nuts
from leapjet.inference.arrays import AnyArray, Namespace, kept_apart, select
from leapjet.inference.draws import (
    Draws,
    Record,
    SampleStats,
    as_record,
    blank_draws,
    from_record,
    write_draw,
)
from leapjet.inference.integrators import (
    Integrator,
    IntegratorState,
    ModelPoint,
    Proposal,
    leapfrog,
)
from leapjet.inference.kernel import DiscreteState, KernelSettings, TargetFunctions
from leapjet.inference.noise import Choices
from leapjet.inference.nuts import Trajectory, UTurnState
from leapjet.inference.packing import NoPacking, Packing
from leapjet.inference.refinement import Refinement, Trial, step_of_draw
from leapjet.inference.warmup import step_size
from leapjet.inference.warmup.step_size import StepSize

# What a chain does next: draw a momentum, integrate, join a subtree to the tree, record the draw,
# update the discrete variables, or go on with a step that is being refined.
BEGIN, LEAP, MERGE, FINISH, UPDATE, REFINE = map(np.int32, range(6))

# Under masks a discrete update costs as much when no chain is due, so it is offered this seldom.
STEPS_BETWEEN_UPDATES = 8
# A GPU waits for the host at each turn of a loop whose length is not known when it is compiled. So
# masked steps come in rounds of a fixed length, and only the number of rounds is left open.
STEPS_PER_ROUND = STEPS_BETWEEN_UPDATES


class ChainState(NamedTuple):
    """All that one chain of NUTS carries from one step to the next."""

    key: AnyArray
    draws: AnyArray
    phase: AnyArray
    stale: AnyArray
    """Whether the density at the current position is still to be evaluated, under this metric."""
    tree: Trajectory
    step_size: StepSize
    discrete: DiscreteState
    refinement: Refinement

    @property
    def point(self) -> Proposal:
        """Where the chain is. Between trajectories, nothing else of the tree matters."""
        return self.tree.sample

    def moved_to(self, position: AnyArray, xp: Namespace = np) -> "ChainState":
        """Put a chain that rests at another position, where it will evaluate the density."""
        point = self.point._replace(position=xp.asarray(position, self.point.position.dtype))
        return self._replace(tree=self.tree._replace(sample=point), stale=xp.ones_like(self.stale))

    def has_work(self, until: AnyArray, xp: Namespace = jnp) -> AnyArray:
        """Tell whether anything is left to do before the chain can rest after `until` draws."""
        is_under_way = (xp.asarray(self.phase) != BEGIN) | xp.asarray(self.stale)
        return is_under_way | (xp.asarray(self.draws) < until)


@dataclass(frozen=True)
class NutsKernel:
    """The No-U-Turn sampler, with an update of the discrete variables after each draw."""

    largest_depth: int
    """The deepest tree that the state has room for."""
    integrator: Integrator = leapfrog
    is_reparameterized: bool = False
    """Whether the target has one, so that its coordinates may be learnt."""
    packs: bool = True
    """Whether masked steps hold the state in few arrays, which spares a GPU many kernels."""

    def new_chain(
        self, key: AnyArray, position: AnyArray, discrete: DiscreteState, xp: Namespace = np
    ) -> ChainState:
        """Make the state of a chain, which evaluates the density when it is first advanced."""
        vector = xp.zeros_like(position)
        rows = xp.zeros((self.largest_depth + 1, len(position)), position.dtype)
        zero = xp.zeros((), position.dtype)
        none = xp.zeros((), np.int32)
        no = xp.zeros((), bool)
        model = ModelPoint(position, vector) if self.is_reparameterized else None
        point = Proposal(position, vector, zero, zero, zero, model, vector)
        end = IntegratorState(position, vector, vector, zero, zero)
        tree = Trajectory(*[zero] * len(Trajectory._fields))._replace(
            front=end,
            back=end,
            momentum_sum=vector,
            u_turn=UTurnState(rows, rows, rows),
            steps=none,
            gradients=none,
            depth=none,
            sample=point,
            proposal=point,
            choices=Choices(zero, zero, no),
            diverged=no,
            turned=no,
            rejected=no,
        )
        step = StepSize(zero + step_size.initial(len(position)), zero, ~no)
        refinement = Refinement(end, end, Trial.whole(xp))
        return ChainState(key, none, none + BEGIN, ~no, tree, step, discrete, refinement)

    def advance(
        self,
        target: TargetFunctions,
        chain: ChainState,
        settings: KernelSettings,
        steps: AnyArray,
        capacity: int,
        masked: bool,
    ) -> tuple[ChainState, Draws]:
        """Take up to `steps` steps of the integrator, and make up to `capacity` draws.

        Under masks the steps are rounded up to whole rounds.
        """
        settings = settings._replace(until=jnp.minimum(settings.until, chain.draws + capacity))
        phases = _Phases(target, settings, self.integrator, masked)
        loop = partial(_masked_loop, self.packs) if masked else _branching_loop
        # Under masks the row of an unfinished draw is written too.
        draws = blank_draws(jax.eval_shape(_latest_draw, chain, settings), capacity + masked)
        return loop(phases, chain, draws, steps)


class _Phases(NamedTuple):
    """What a chain does in each of its phases."""

    target: TargetFunctions
    settings: KernelSettings
    integrator: Integrator
    masked: bool

    def begin(self, chain: ChainState) -> ChainState:
        point = chain.point
        momentum = noise.momentum(chain.key, chain.draws, len(point.position), point.position.dtype)
        step = step_of_draw(chain.step_size.value, chain.draws, self.settings.alternates)
        # A step of length zero evaluates the density without a second copy of it in the program.
        step = jnp.where(chain.stale, 0, step)
        assert point.whitened_gradient is not None
        point = point._replace(whitened_gradient=jnp.where(chain.stale, 0, point.whitened_gradient))
        tree = nuts.begin(point, momentum, step, chain.tree.u_turn)
        # Without continuous variables there is no trajectory, and the draw is ready at once.
        phase = LEAP if len(momentum) else jnp.where(chain.stale, LEAP, FINISH)
        return chain._replace(tree=tree, phase=phase)

    def leap(self, chain: ChainState) -> ChainState:
        tree, trial = chain.tree, chain.refinement.trial
        origin = select(trial.is_whole, tree.front, chain.refinement.origin)
        refinement = chain.refinement._replace(origin=origin)
        front, point = self.integrator(
            partial(self.target.evaluate, self.settings.sites, chain.discrete.values),
            self.settings.inverse_mass_matrix,
            tree.front,
            trial.length(tree.step),
        )
        is_complete = chain.stale | refinement.is_complete(front, self.settings.halvings)
        choices = noise.choices(chain.key, chain.draws, tree.steps + 1, point.logp.dtype)
        tree = tree._replace(front=origin, gradients=tree.gradients + 1)
        longer = nuts.extend(tree, front, point, choices, branching=not self.masked)
        # A step that needs refining counts as refused, so that the step size suits most places.
        longer = longer._replace(
            acceptance_sum=select(trial.is_whole, longer.acceptance_sum, tree.acceptance_sum),
            rejected=longer.rejected | trial.irreversible,
        )
        # What a part of a step leaves in the U-turn state is overwritten when the step ends.
        tree = select(is_complete, longer, tree._replace(front=front, u_turn=longer.u_turn))
        return chain._replace(
            tree=tree,
            refinement=refinement._replace(trial=select(is_complete, Trial.whole(jnp), trial)),
            phase=jnp.where(
                is_complete, jnp.where(nuts.subtree_is_over(tree), MERGE, LEAP), REFINE
            ),
        )

    def refine(self, chain: ChainState) -> ChainState:
        refinement, front = chain.refinement.advanced(chain.tree.front, self.settings.halvings)
        tree = chain.tree._replace(front=front)
        return chain._replace(tree=tree, refinement=refinement, phase=LEAP)

    def merge(self, chain: ChainState) -> ChainState:
        settings = self.settings
        limit = jnp.where(chain.draws & 1, settings.odd_depth_limit, settings.depth_limit)
        tree, done = nuts.merge(chain.tree, limit)
        tree = tree._replace(sample=select(chain.stale, tree.proposal, tree.sample))
        phase = jnp.where(chain.stale, BEGIN, jnp.where(done, FINISH, LEAP))
        return chain._replace(tree=tree, phase=phase, stale=jnp.zeros((), bool))

    def finish(self, chain: ChainState) -> ChainState:
        if self.target.update and not len(chain.point.position):
            return chain._replace(draws=chain.draws + 1, phase=UPDATE)
        acceptance = chain.tree.acceptance_sum / chain.tree.steps
        adapted = step_size.adapt(chain.step_size, acceptance, self.settings.target_accept)
        return chain._replace(
            draws=chain.draws + 1,
            phase=UPDATE if self.target.update else BEGIN,
            step_size=select(self.settings.adapting, adapted, chain.step_size),
        )

    def update(self, chain: ChainState) -> ChainState:
        assert self.target.update is not None
        key = noise.discrete_key(chain.key, chain.draws)
        adapting = self.settings.adapting
        discrete = self.target.update(key, chain.point.in_model.position, chain.discrete, adapting)
        return chain._replace(discrete=discrete, phase=BEGIN, stale=jnp.ones((), bool))


def _latest_draw(chain: ChainState, settings: KernelSettings) -> Draws:
    tree, point = chain.tree, chain.point
    stats = SampleStats(
        lp=point.logp,
        energy=point.rest - point.logp,
        step_size=step_of_draw(chain.step_size.value, chain.draws, settings.alternates),
        acceptance_rate=tree.acceptance_sum / tree.steps,
        n_steps=tree.gradients,
        tree_depth=tree.depth,
        diverging=tree.diverged,
        reached_max_treedepth=~(tree.rejected | tree.turned) & (tree.depth >= settings.depth_limit),
        energy_error=tree.energy_error(point),
    )
    if not len(point.position):
        stats = stats._replace(
            acceptance_rate=1, n_steps=0, tree_depth=0, diverging=0, reached_max_treedepth=0
        )
    learnt = point.position if point.model else None
    return Draws(*point.in_model, chain.discrete.values, stats.packed(), learnt)


def _branching_loop(
    phases: _Phases, chain: ChainState, draws: Draws, steps: AnyArray
) -> tuple[ChainState, Draws]:
    """Take only the branches that are due.

    Each branch is a loop that runs once or not at all, because XLA updates a loop's state in
    place but copies a conditional's.
    """
    first = chain.draws

    def during(
        phase: np.int32, function: Callable[[ChainState], ChainState], chain: ChainState
    ) -> ChainState:
        return lax.while_loop(lambda chain: chain.phase == phase, function, chain)

    def record(carry: tuple[ChainState, Draws]) -> tuple[ChainState, Draws]:
        chain, draws = carry
        draw = _latest_draw(chain, phases.settings)
        return phases.finish(chain), write_draw(draws, draw, chain.draws - first)

    def subtree(carry: tuple[ChainState, Draws, Array]) -> tuple[ChainState, Draws, Array]:
        chain, draws, left = carry
        chain = during(BEGIN, phases.begin, chain)
        chain, left = lax.while_loop(
            lambda inner: (inner[0].phase == LEAP) & (inner[1] > 0),
            lambda inner: (phases.leap(inner[0]), inner[1] - 1),
            (chain, left),
        )
        chain = during(REFINE, phases.refine, chain)
        chain = during(MERGE, phases.merge, chain)
        chain, draws = lax.while_loop(
            lambda inner: inner[0].phase == FINISH, record, (chain, draws)
        )
        if phases.target.update:
            chain = during(UPDATE, phases.update, chain)
        return chain, draws, kept_apart(left)

    chain, draws, _ = lax.while_loop(
        lambda carry: (carry[2] > 0) & carry[0].has_work(phases.settings.until),
        subtree,
        (chain, draws, steps),
    )
    return chain, draws


def _masked_step(phases: _Phases, chain: ChainState, starting: Array) -> tuple[ChainState, Draws]:
    """Compute every phase, and keep those that are due. Also give the draw as it stands."""
    chain = select(starting, phases.begin(chain), chain)
    # A resting chain leaps on the spot. That overwrites only what `begin` sets afresh, and spares a
    # masked copy of the U-turn state.
    active = chain.phase == LEAP
    tree = chain.tree._replace(
        step=jnp.where(active, chain.tree.step, 0), steps=jnp.where(active, chain.tree.steps, 0)
    )
    moved = phases.leap(chain._replace(tree=tree))
    chain = moved._replace(phase=jnp.where(active, moved.phase, chain.phase))
    chain = select(chain.phase == REFINE, phases.refine(chain), chain)
    chain = select(chain.phase == MERGE, phases.merge(chain), chain)
    draw = _latest_draw(chain, phases.settings)
    return select(chain.phase == FINISH, phases.finish(chain), chain), draw


class _Packed(NamedTuple):
    """This is a chain, with all that every step rewrites in a few vectors."""

    vectors: list[Array]
    u_turn: UTurnState
    discrete: DiscreteState


def _masked_loop(
    packs: bool, phases: _Phases, start: ChainState, draws: Draws, steps: AnyArray
) -> tuple[ChainState, Draws]:
    """Take the same steps in a form for `vmap`: counted loops that compute every branch."""

    def packed_part(chain: ChainState) -> Any:
        # Many kernels ask whether a trajectory starts, so this spares the step one.
        starting = (chain.phase == BEGIN) & chain.has_work(phases.settings.until)
        tree: Any = chain.tree
        rest = chain._replace(key=None, discrete=DiscreteState(), tree=tree._replace(u_turn=None))
        return rest, starting

    packing = Packing(packed_part(start)) if packs else NoPacking[Any]()

    def pack(chain: ChainState) -> _Packed:
        return _Packed(packing.pack(packed_part(chain)), chain.tree.u_turn, chain.discrete)

    def unpack(packed: _Packed) -> tuple[ChainState, Array]:
        chain, starting = packing.unpack(packed.vectors)
        tree = chain.tree._replace(u_turn=packed.u_turn)
        return chain._replace(key=start.key, discrete=packed.discrete, tree=tree), starting

    def step(_: Array, carry: tuple[_Packed, Record]) -> tuple[_Packed, Record]:
        before, starting = unpack(carry[0])
        chain, draw = _masked_step(phases, before, starting)
        # The row is written at every step, and is left behind once its draw is final.
        return pack(chain), write_draw(carry[1], as_record(draw), before.draws - start.draws)

    # Without a trajectory, one step evaluates the density and the next records the draw.
    length = STEPS_PER_ROUND if len(start.point.position) else 2

    def round_(_: Array, carry: tuple[_Packed, Record]) -> tuple[_Packed, Record]:
        packed, record = lax.fori_loop(0, length, step, carry)
        if phases.target.update:
            chain, _ = unpack(packed)
            packed = pack(select(chain.phase == UPDATE, phases.update(chain), chain))
        return packed, record

    carry = pack(start), jax.vmap(as_record)(draws)
    packed, record = lax.fori_loop(0, 1 + (steps - 1) // length, round_, carry)
    return unpack(packed)[0], from_record(record, draws)
