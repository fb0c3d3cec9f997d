"""`Target`: all that a sampler needs of a model and its data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.stages import Lowered
from pytensor.graph.basic import Variable

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableCache, ExecutableKey
from leapjet.backend.precision import Precision
from leapjet.inference.chain import STEPS_BETWEEN_UPDATES
from leapjet.inference.integrators import Evaluation
from leapjet.inference.kernel import DiscreteState, TargetFunctions
from leapjet.lowering.fused.plan import Plan
from leapjet.lowering.program import BoundFunction, TracedFunction
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point, Starts
from leapjet.target.coordinates import Coordinates
from leapjet.target.density import as_evaluation
from leapjet.target.discrete import DiscreteUpdates, Sweep
from leapjet.target.reparameterization import LatentCode

# Positions are evaluated together until they compute this many array entries, which bounds memory.
BATCH_ENTRIES = 2**26


class DensityData(NamedTuple):
    """The data that the density reads."""

    arrays: Sequence[Array]
    packed: Sequence[Array] = ()
    """The copies that its fused loops read."""


class TargetArguments(NamedTuple):
    """The arrays on the device that a target's functions read. New data changes only these."""

    density: DensityData
    discrete: Any = ()
    latents: Any = ()


@dataclass(frozen=True)
class TargetCode:
    """The part of a target that is compiled. Targets with equal code share their executables."""

    trace: TracedFunction
    coordinates: Coordinates
    uses: tuple[int, ...]
    """For each argument of the trace, its place among the distinct arrays."""
    loops: Plan | None = None
    """`evaluate` with its work on rows in fused loops, where those pay."""
    sweep: Sweep | None = None
    latents: LatentCode | None = None

    def functions(self, arguments: TargetArguments) -> TargetFunctions:
        """Supply the data, inside a program."""
        arrays, packed = arguments.density
        evaluate = partial(self.loops, packed) if self.loops else self.evaluate
        density = partial(evaluate, arrays)
        update = partial(self.sweep, arguments.discrete) if self.sweep else None
        reparameterization = (
            self.latents.reparameterization(arguments.latents) if self.latents else None
        )
        return TargetFunctions(density, update, reparameterization)

    def log_densities(self, arguments: TargetArguments, positions: Array) -> Array:
        """Give the log density at each row of `positions`, inside a program, without gradients.

        The model must have no discrete variables. A position with a fault has -inf.
        """
        count = len(positions)
        room = max(1, BATCH_ENTRIES // max(1, self.trace.cost))
        # A remainder would be compiled a second time.
        batch = max(size for size in range(1, min(count, room) + 1) if count % size == 0)
        arrays, packed = arguments.density

        def logp(position: Array) -> Array:
            if self.loops:
                return self.loops.first_result(packed, arrays, position, ())
            return self.evaluate(arrays, position, ()).logp

        return lax.map(logp, positions, batch_size=batch)

    @property
    def key(self) -> Hashable:
        """What tells this code from any other. It holds no graph and no data."""
        others = (part and part.key for part in (self.sweep, self.latents))
        return self.trace.content, self.coordinates.n_continuous, self.uses, self.loops, *others

    def evaluate(
        self, arrays: Sequence[Array], position: Array, discrete: Sequence[Array]
    ) -> Evaluation:
        """Compute the density and its gradient with XLA alone."""
        values = self.coordinates.to_model(position, discrete)
        outputs, fault = self.trace.call([arrays[i] for i in self.uses], *values)
        return as_evaluation(outputs, fault, position, self.coordinates.n_continuous)


@dataclass(frozen=True, eq=False)
class Target:
    """A model's log density on flat vectors, with its data on one device."""

    graphs: ModelGraphs
    data: ModelData
    code: TargetCode
    arguments: TargetArguments
    bound: BoundFunction
    device: jax.Device
    starts: Sequence[Starts]
    """For each chain, where it may start."""
    plain: Variable
    """The log density before any optimisation."""
    optimizations: tuple[str, ...] = ()
    updates: DiscreteUpdates | None = None
    graph_time: float = 0

    @property
    def coordinates(self) -> Coordinates:
        """The map between positions and the model's value variables."""
        return self.code.coordinates

    @property
    def precision(self) -> Precision:
        """The dtypes on the device."""
        return self.bound.precision

    @property
    def executables(self) -> ExecutableCache:
        """Where what is compiled from this target is kept. Keys must include `code.key`."""
        return self.bound.trace.executables

    @property
    def cost(self) -> int:
        """The array entries that one step computes, which measures work without a clock."""
        discrete = self.updates.cost // STEPS_BETWEEN_UPDATES if self.updates else 0
        return self.bound.trace.cost + discrete

    def chain_start(self, point: Point) -> tuple[np.ndarray, DiscreteState]:
        """Turn a point of the model into the position and discrete state of a new chain."""
        position, values = self.coordinates.from_model(point)
        tuning = self.updates.tuning if self.updates else ()
        return position.astype(self.precision.real), DiscreteState(values, tuning)

    def logdensity_and_grad(
        self, position: np.ndarray, discrete: Sequence[np.ndarray] = ()
    ) -> tuple[float, np.ndarray]:
        """Evaluate the target from the host, with the code that a sampler runs on the device."""
        pairs = zip(discrete, self.coordinates.discrete_forms, strict=True)
        values = tuple(np.asarray(value, form.dtype) for value, form in pairs)
        key = ExecutableKey("density", (self.device,), (self.code.uses, self.code.loops))
        with self.precision.scope():
            program = self.executables.get(key, self.lowered)
            found = program(
                self._density_arguments, np.asarray(position, self.precision.real), values
            )
        logp = float(found.logp)
        if found.compensation is not None and np.isfinite(logp):
            logp += float(found.compensation)
        return logp, np.asarray(found.gradient, float)

    @property
    def _density_arguments(self) -> TargetArguments:
        return TargetArguments(self.arguments.density)

    def lowered(self, platform: str | None = None) -> Lowered:
        """Lower the density and its gradient alone, for the device or for another platform."""
        code = replace(self.code, sweep=None, latents=None)

        def density(arguments: TargetArguments, position: Array, discrete: Any) -> Evaluation:
            return code.functions(arguments).density(position, discrete)

        position = jax.ShapeDtypeStruct((self.coordinates.size,), self.precision.real)
        operands = (self._density_arguments, position, self.coordinates.discrete_forms)
        with self.precision.scope():
            return executables.lower(density, operands, self.device, platform)
