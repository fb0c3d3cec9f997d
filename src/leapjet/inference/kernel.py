"""What the drivers ask of a transition kernel, be it leapjet's NUTS or another library's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from leapjet.inference.arrays import AnyArray, Namespace
from leapjet.inference.draws import Draws
from leapjet.inference.integrators import Evaluation, Proposal
from leapjet.inference.metrics import InverseMassMatrix
from leapjet.inference.reparameterization.composition import Reparameterization
from leapjet.inference.reparameterization.latent import GaussianSite


class DiscreteState(NamedTuple):
    """The discrete variables' values, and what their updates have learnt. Both may be empty."""

    values: tuple[AnyArray, ...] = ()
    tuning: tuple[AnyArray, ...] = ()


type DiscreteUpdate = Callable[[Array, Array, DiscreteState, Array], DiscreteState]
"""Gives a new discrete state from a key, a position, the old state and whether to adapt."""


class TargetFunctions(NamedTuple):
    """The target as a kernel sees it inside a program, with the data already supplied."""

    density: Callable[[Array, tuple[Array, ...]], Evaluation]
    """Evaluates the model at a position in its own coordinates, and the discrete values."""
    update: DiscreteUpdate | None = None
    reparameterization: Reparameterization | None = None

    def evaluate(
        self, sites: Sequence[GaussianSite], discrete: tuple[Array, ...], position: Array
    ) -> Evaluation:
        """Evaluate the target at a position in the coordinates that the sites give."""
        if self.reparameterization is None:
            return self.density(position, discrete)
        return self.reparameterization.evaluate(
            lambda x: self.density(x, discrete), sites, position
        )


class KernelSettings(NamedTuple):
    """What the host may change between two calls of a kernel without compiling."""

    inverse_mass_matrix: InverseMassMatrix
    target_accept: AnyArray
    depth_limit: AnyArray
    odd_depth_limit: AnyArray
    """This takes the place of `depth_limit` in every other draw."""
    adapting: AnyArray
    until: AnyArray
    """The chain rests once it has made this many draws in all."""
    halvings: AnyArray
    """How often a step may be halved where it is too long."""
    alternates: AnyArray
    """Whether some of the draws are made with half the step size."""
    sites: Any
    """The `GaussianSite` of each latent variable."""


SETTINGS_AXES = KernelSettings(InverseMassMatrix(0, None, 0, None), *[None] * 8)
"""Under a `vmap` over chains, the axis of each setting, or None for those that chains share."""


class KernelState(Protocol):
    """One chain's state, as a tree of arrays."""

    @property
    def draws(self) -> AnyArray:
        """The number of draws so far, warm-up included."""

    @property
    def point(self) -> Proposal:
        """Where the chain is, while it rests."""

    @property
    def discrete(self) -> DiscreteState:
        """The discrete variables."""

    def has_work(self, until: AnyArray, xp: Namespace) -> AnyArray:
        """Tell whether anything is left to do before the chain can rest after `until` draws."""


class Kernel[State](Protocol):
    """A Markov transition that can be stopped and resumed. Equal kernels share their programs."""

    def __hash__(self) -> int: ...

    def new_chain(self, key: AnyArray, position: AnyArray, discrete: DiscreteState) -> State:
        """Make the state of a chain, which evaluates the density when it is first advanced."""

    def advance(
        self,
        target: TargetFunctions,
        chain: State,
        settings: KernelSettings,
        steps: AnyArray,
        capacity: int,
        masked: bool,
    ) -> tuple[State, Draws]:
        """Spend about `steps` gradients on up to `capacity` draws, which fill the first rows.

        The draws must not depend on `steps` or `capacity`. `masked` is true under `vmap`.
        """
