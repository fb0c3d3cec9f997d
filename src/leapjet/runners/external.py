"""Another library's NUTS and warm-up, as a kernel for leapjet's drivers."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.errors import also
from leapjet.inference.arrays import AnyArray, Namespace
from leapjet.inference.draws import Draws, SampleStats, blank_draws, write_draw
from leapjet.inference.integrators import Proposal
from leapjet.inference.kernel import DiscreteState, KernelSettings, TargetFunctions
from leapjet.inference.warmup.parameters import AdaptedParameters
from leapjet.inference.warmup.schedule import Schedule
from leapjet.lowering.boundary import as_threefry
from leapjet.runners.run import Plan, Run
from leapjet.target.target import Target

# Both libraries adapt in Stan's windows, which are laid out for this length.
TUNE = 1000


class Library(Protocol):
    """One chain of a library's NUTS, with its own warm-up. It is made and used inside a trace."""

    def __init__(
        self, logp: Callable[[Array], Array], tune: int, target_accept: float, max_treedepth: int
    ) -> None: ...

    def begin(self, key: Array, point: Proposal) -> Any:
        """Make the first state, without evaluating the density."""

    def step(self, state: Any) -> tuple[Any, Array, SampleStats]:
        """Make one draw, and return the next state, its position and its statistics."""


class ExternalState(NamedTuple):
    """A library's state, with what the drivers need to know of it."""

    key: AnyArray
    draws: AnyArray
    stale: AnyArray
    """Whether the density at the start is still to be evaluated."""
    point: Proposal
    """The start."""
    leaves: list[AnyArray]
    """The arrays of the library's own state, with each random key as its two words."""
    discrete: DiscreteState = DiscreteState()

    def has_work(self, until: AnyArray, xp: Namespace) -> AnyArray:
        """Tell whether anything is left to do before the chain can rest after `until` draws."""
        return xp.asarray(self.stale) | (xp.asarray(self.draws) < until)


@dataclass(frozen=True)
class ExternalKernel:
    """Runs a library's transition a whole draw at a time. Its settings are compiled in."""

    library: type[Library]
    precision: Precision
    settings: tuple[int, float, int]
    """The length of the warm-up, the target acceptance rate and the largest tree depth."""

    def new_chain(
        self, key: AnyArray, position: AnyArray, discrete: DiscreteState
    ) -> ExternalState:
        """Make the state of a chain, which evaluates the density when it is first advanced."""
        zero: AnyArray = np.zeros((), position.dtype)
        point = Proposal(position, np.zeros_like(position), zero, zero, zero)
        leaves = _blank_leaves(self, len(position))
        return ExternalState(key, np.int32(0), np.True_, point, leaves)

    def advance(
        self,
        target: TargetFunctions,
        chain: ExternalState,
        settings: KernelSettings,
        steps: AnyArray,
        capacity: int,
        masked: bool,
    ) -> tuple[ExternalState, Draws]:
        """Make up to `capacity` draws, until `steps` leapfrog steps are spent."""
        # Both libraries call `jax.grad`, which must find PyTensor's gradient.
        logp: Any = jax.custom_vjp(lambda position: target.density(position, ()).logp)
        logp.defvjp(
            lambda position: target.density(position, ())[:2],
            lambda gradient, scale: (scale * gradient,),
        )
        nuts = self.library(logp, *self.settings)
        example = jax.eval_shape(lambda: nuts.begin(as_threefry(chain.key), chain.point))
        first = chain.draws
        until = jnp.minimum(settings.until, first + capacity)

        def begin(chain: ExternalState) -> ExternalState:
            found = target.density(chain.point.position, ())
            point = chain.point._replace(logp=found.logp, gradient=found.gradient)
            leaves = _leaves(nuts.begin(as_threefry(chain.key), point))
            return chain._replace(stale=jnp.zeros((), bool), point=point, leaves=leaves)

        def draw(carry: tuple[ExternalState, Draws, Array]) -> tuple[ExternalState, Draws, Array]:
            chain, draws, left = carry
            state, position, stats = nuts.step(_from_leaves(chain.leaves, example))
            new = Draws(position, position * np.nan, (), stats.packed())
            draws = write_draw(draws, new, chain.draws - first)
            chain = chain._replace(draws=chain.draws + 1, leaves=_leaves(state))
            return chain, draws, left - stats.n_steps.astype(np.int32)

        chain = lax.while_loop(lambda chain: chain.stale, begin, chain)
        position = chain.point.position
        row = Draws(position, position, (), jnp.zeros(len(SampleStats._fields), position.dtype))
        chain, draws, _ = lax.while_loop(
            lambda carry: (carry[0].draws < until) & (carry[2] > 0),
            draw,
            (chain, blank_draws(row, capacity), steps),
        )
        return chain, draws


class External:
    """This transition is a library's, whose chains adapt on their own."""

    largest_rank = 0

    def __init__(self, target: Target, config: SampleConfig) -> None:
        self._tune = TUNE if config.tune is None else config.tune
        settings = (self._tune, config.target_accept, config.max_treedepth)
        self.kernel = ExternalKernel(_library(config.engine), target.precision, settings)

    def begin(self, run: Run) -> Plan[None]:
        """Find a start for each chain."""
        run.status = run.status._replace(total=self._tune + run.config.draws)
        run.chains = [run.new_chain(number) for number in range(run.config.chains)]
        yield from run.find_starts()

    def warm_up(self, run: Run) -> Plan[AdaptedParameters]:
        """Run the library's warm-up, whose result stays within each chain's state."""
        chains, size = run.config.chains, run.target.coordinates.size
        unused = AdaptedParameters.unit(chains, size)
        # The windows only bound the memory that the draws take.
        for window in Schedule(self._tune, run.config.max_treedepth, chains * size).windows():
            draws = yield from run.window(unused, window.length, window.depth_limit)
            yield run.end_window(draws, run.status.tuning_steps == self._tune)
        return unused

    def draw(self, run: Run, parameters: AdaptedParameters, first: int, most: int) -> Plan[None]:
        """Make all the draws that there is room for."""
        return run.advance(parameters, most)


@lru_cache(maxsize=16)
def _blank_leaves(kernel: ExternalKernel, size: int) -> list[np.ndarray]:
    """Make zeros in the form of a library's state, which takes a trace of its initialisation."""
    nuts = kernel.library(jnp.sum, *kernel.settings)
    vector: AnyArray = np.zeros(size, kernel.precision.real)
    point = Proposal(vector, vector, *[vector.sum()] * 3)
    with kernel.precision.scope():
        forms = jax.eval_shape(
            lambda: _leaves(nuts.begin(as_threefry(np.zeros(2, np.uint32)), point))
        )
    return [np.zeros(form.shape, form.dtype) for form in forms]


def _library(engine: str) -> type[Library]:
    try:
        importlib.import_module(engine)
    except ImportError as error:
        raise also(ImportError)(
            f"engine={engine!r} needs a package that cannot be imported: {error}.\n"
            f'Install it with: pip install "leapjet[{engine}]"'
        ) from None
    adapter = importlib.import_module(f"leapjet.runners.{engine}")
    return getattr(adapter, f"{engine.capitalize()}Nuts")


def _is_key(leaf: AnyArray) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _leaves(state: Any) -> list[Array]:
    leaves = jax.tree.leaves(state)
    return [jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf) for leaf in leaves]


def _from_leaves(leaves: list[Array], example: Any) -> Any:
    forms, structure = jax.tree.flatten(example)
    pairs = zip(leaves, forms, strict=True)
    return jax.tree.unflatten(
        structure, [as_threefry(leaf) if _is_key(form) else leaf for leaf, form in pairs]
    )
