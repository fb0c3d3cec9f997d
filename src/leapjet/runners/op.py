"""The traced sampler as a PyTensor Op, which the walk lowers like any other."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array, lax
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.op import RNGConsumerOp

from leapjet.backend.calls import public
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.config import SampleConfig
from leapjet.errors import DataError, LeapjetError, ModelError, PrecisionError
from leapjet.inference.draws import STAT_TYPES, Draws
from leapjet.inference.integrators import Evaluation
from leapjet.inference.kernel import TargetFunctions
from leapjet.lowering.boundary import OnDevice, as_threefry, is_rng
from leapjet.lowering.hoisting import split_by_inputs
from leapjet.lowering.random.stream import derived_key
from leapjet.lowering.registry import raw_rule
from leapjet.lowering.rules.draws import key_data
from leapjet.lowering.values import Value, is_traced
from leapjet.lowering.walk import Walk
from leapjet.model import missing_data
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.data_checks import DataChecks, has_fractions
from leapjet.model.density import density_graph, plain_logp
from leapjet.model.graphs import ModelGraphs
from leapjet.model.single_precision import OTHERWISE
from leapjet.model.starts import default_point, given_names, retreats, start_graph
from leapjet.model.step_methods import refuse_unsuitable
from leapjet.runners import traced
from leapjet.target import reparameterization
from leapjet.target.coordinates import Coordinates
from leapjet.target.density import as_evaluation, portable_logp
from leapjet.target.rounding import LARGEST_ERROR

START_ATTEMPTS = 10
LINE_POINTS = 32


class NoUsableStart(ModelError):
    """A chain of the traced sampler has used up its attempts to start."""


class Sample(RNGConsumerOp):
    """Maps an RNG and the model's data to the next RNG, the draws of `names`, and `SampleStats`."""

    def __init__(self, graphs: ModelGraphs, names: Sequence[str], config: SampleConfig) -> None:
        refuse_unsuitable(graphs, continuous_only="A whole run in one program")
        self.names, self.config = tuple(names), config
        self.value_names = tuple(value.name for value in graphs.value_vars)
        self.given_names = given_names(graphs, {})
        self.jittered = start_graph(graphs, jitter=True)
        self.centre = start_graph(graphs, jitter=False)
        logp = portable_logp(graphs, plain_logp(graphs)).logp
        self.density = density_graph(graphs, logp, compensated=config.precision.compensates)
        self.constrained = graphs.constrained(self.names)
        self.members = _members(graphs, config) if config.reparameterize else []
        self.checks = DataChecks.of(graphs)
        read = shared_inputs(self.checks.terms)
        latent = [graph for member in self.members for graph in member.graphs.all()]
        for graph in (self.jittered, self.centre, self.density, self.constrained, *latent):
            read += shared_inputs(graph.inputs)
        self.data = [variable for variable in dict.fromkeys(read) if not is_rng(variable)]
        self._on_device: OnDevice | None = None

    def __str__(self) -> str:
        return "leapjet.posterior"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": None}

    def make_node(self, rng: Variable, *data: Variable) -> Apply:
        """Apply the Op. Every output has the leading axes (chain, draw)."""
        shape = (self.config.chains, self.config.draws)
        draws = [
            pt.tensor(dtype=output.type.dtype, shape=shape + output.type.shape)
            for output in self.constrained.outputs
        ]
        stats = [pt.tensor(dtype=np.dtype(kind).name, shape=shape) for kind in STAT_TYPES]
        return Apply(self, [rng, *data], [rng.type(), *draws, *stats])

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Tell PyTensor which output is the next state of the RNG."""
        return {node.inputs[0]: node.outputs[0]}

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Forbid PyTensor to run the sampler while it compiles a graph."""
        return False

    def graph(self, rng: Variable) -> FunctionGraph:
        """Return the graph of the Op alone, on the model's own data."""
        outputs = self.make_node(rng, *self.data).outputs
        return FunctionGraph([rng, *self.data], outputs, clone=False)

    @public
    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        """Run the sampler on JAX's default device, under any other back end."""
        if self._on_device is None:
            graph = self.graph(node.inputs[0].type())
            device = resolve_device(None)
            precision = resolve_precision("auto", device.platform)
            self._on_device = OnDevice(graph, [*map(is_rng, graph.inputs)], precision, device)
        for cell, result in zip(outputs, self._on_device(inputs), strict=True):
            cell[0] = result

    def refuse_faults(self, *data: np.ndarray) -> None:
        """Check one data set on the host."""
        self.checks.refuse_faults(ModelData(dict(zip(self.data, data, strict=True))))


def _members(graphs: ModelGraphs, config: SampleConfig) -> list[reparameterization.Member]:
    """Find the latent variables on the model's own data. A fault in that shows when the Op runs."""
    data, precision = ModelData(), config.precision
    try:
        coordinates = Coordinates.of(graphs, default_point(graphs, data), precision)
    except LeapjetError:
        return []
    return list(reparameterization.traceable_members(graphs, data, coordinates, precision))


@raw_rule(Sample)
def sample(walk: Walk, node: Apply, rng: Value, *data: Value) -> list[Value]:
    """Lower a whole run."""
    if not any(map(is_traced, (rng, *data))):
        return walk.on_host(node, [rng, *data])
    if not is_traced(rng):
        rng = as_threefry(walk.array(walk.derive(key_data, rng)))
    op, config = node.op, node.op.config
    model = _ModelInWalk(walk, op, data)
    model.check_data()
    keys, start_keys, draw_keys = _words(
        derived_key(rng, 1),
        (config.chains,),
        (START_ATTEMPTS, config.chains, sum(map(is_rng, op.jittered.inputs))),
        (config.draws, config.chains, sum(map(is_rng, op.constrained.inputs))),
    )
    coordinates, starts = model.starts(start_keys, derived_key(rng, 2))
    latents = reparameterization.Latents.of(op.members, coordinates)
    target = model.target(coordinates, latents)
    draws, started = traced.sample(
        target, latents.learner if latents else None, keys, starts, config
    )
    message = (
        "At every start tried, the density or its gradient is not finite, or the density is too "
        "low for a chain to leave. Give the model's variables an initval, or use leapjet.sample, "
        "which searches further and names the cause."
    )
    walk.require(started, NoUsableStart(message))
    model.check_rounding(target, draws)

    def constrain(position: Array, words: Array) -> tuple[list[Array], Array | None]:
        return model.evaluate(op.constrained, coordinates.to_model(position, ()), words)

    # A draw at a time, so that what a Deterministic computes on the way is never held for all.
    by_draw = (draws.position.swapaxes(0, 1), draw_keys)
    values, faults = lax.map(lambda each: jax.vmap(constrain)(*each), by_draw)
    walk.absorb(faults)
    return [derived_key(rng, 0), *(value.swapaxes(0, 1) for value in values), *draws.stats]


def _words(key: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """Make, for each shape, an array of that many keys, of two words each."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = jnp.split(jax.random.bits(key, (int(ends[-1]), 2), np.uint32), ends[:-1])
    return [part.reshape(*shape, 2) for part, shape in zip(parts, shapes, strict=True)]


class _ModelInWalk:
    """The graphs of a `Sample` inside a walk, on data that may be known or traced."""

    def __init__(self, walk: Walk, op: Sample, data: Sequence[Value]) -> None:
        self._walk, self._op = walk, op
        self._data = dict(zip(op.data, data, strict=True))

    def check_data(self) -> None:
        if not any(map(is_traced, self._data.values())):
            self._walk.derive(self._op.refuse_faults, *self._data.values())
            return
        for variable in self._op.checks.compared:
            error = DataError(f"'{variable.name}' holds nan. {missing_data.WAY_OUT}")
            self._walk.require(~jnp.isnan(self._walk.array(self._data[variable])), error)
        checks = self._op.checks
        counts, _ = self.evaluate(checks.count_graph, [], ())
        for owner, values in zip(checks.counts.values(), counts, strict=True):
            error = DataError(f"'{owner}' takes whole numbers, but its data holds fractions.")
            self._walk.require(~has_fractions(jnp, values), error)

    def check_rounding(self, target: TargetFunctions, draws: Draws) -> None:
        """Require that the density is smooth along a short line through the posterior.

        The host sees neither traced data nor these draws, so float64 cannot tell. But rounding that
        spoils a posterior is rough, and shows where the density's changes are not its gradient's.
        """
        if self._walk.precision.is_full:
            return
        last, other = draws.position[0, -1], draws.position[-1, 0]
        line = last + np.arange(LINE_POINTS, dtype=last.dtype)[:, None] * (other - last) / 1000
        logp, gradient, lost = lax.map(lambda x: target.density(x, ())[:3], line)
        rises = jnp.diff(logp) + (0 if lost is None else jnp.diff(lost))
        slopes = (jnp.diff(line, axis=0) * (gradient[1:] + gradient[:-1])).sum(axis=1) / 2
        # A jump in the density itself spoils one difference, and rounding spoils many.
        errors = jnp.abs(rises - slopes)
        message = (
            f"precision='{self._walk.precision.name}' would give a wrong posterior: rounding makes "
            f"the log density rough.\nCentre and rescale the data. {OTHERWISE}"
        )
        self._walk.require((errors > 2 * LARGEST_ERROR).sum() < 3, PrecisionError(message))

    def starts(self, words: Array, key: Array) -> tuple[Coordinates, Array]:
        """Lay out the coordinates, and list candidate starts as (attempt, chain, coordinate).

        A start that fails a check is judged by its density, like any other.
        """
        op = self._op
        drawn, _ = jax.vmap(jax.vmap(lambda own: self.evaluate(op.jittered, [], own)))(words)
        default, _ = jax.vmap(lambda own: self.evaluate(op.centre, [], own))(words[0])
        forms = tuple(jax.ShapeDtypeStruct(value.shape[1:], value.dtype) for value in default)
        coordinates = Coordinates(op.value_names, forms, len(forms))

        def position(*values: Array) -> Array:
            return coordinates.from_model(dict(zip(op.value_names, values, strict=True)), jnp)[0]

        jittered = jax.vmap(jax.vmap(position))(*drawn)
        centre = jax.vmap(position)(*default)
        free = [name not in op.given_names for name in op.value_names]
        is_free = np.repeat(free, [form.size for form in forms])
        noise = jax.random.uniform(key, centre.shape, centre.dtype, -1, 1)
        jittered, centre = (
            jnp.where(is_free & ~jnp.isfinite(values), noise, values)
            for values in (jittered, centre)
        )
        fallbacks = jnp.stack(retreats(jittered[-1], centre, noise, is_free, jnp))
        return coordinates, jnp.concatenate([jittered, fallbacks])

    def target(
        self, coordinates: Coordinates, latents: reparameterization.Latents | None
    ) -> TargetFunctions:
        """The work on data alone is done here and now, since XLA would repeat it in each step."""
        count = len(coordinates.names)
        on_data, at_point = split_by_inputs(self._op.density, count)
        prepared = self._walk.run(on_data, [self._data[v] for v in self._op.density.inputs[count:]])

        def density(position: Array, discrete: Sequence[Array]) -> Evaluation:
            values = [*coordinates.to_model(position, discrete), *prepared]
            return as_evaluation(*self._run(at_point, values), position, count)

        def parts(graph: FunctionGraph, values: Sequence[Array]) -> list[Array]:
            return self.evaluate(graph, values, ())[0]

        maps = latents.reparameterization(parts, self._walk.precision) if latents else None
        return TargetFunctions(density, reparameterization=maps)

    def evaluate(
        self, graph: FunctionGraph, values: Sequence[Array], words: Iterable[Array]
    ) -> tuple[list[Array], Array | None]:
        """Give the outputs and the fault, for the first inputs' values and a key for each RNG."""
        keys = iter(words)
        shared = graph.inputs[len(values) :]
        rest = [as_threefry(next(keys)) if is_rng(v) else self._data[v] for v in shared]
        return self._run(graph, [*values, *rest])

    def _run(self, graph: FunctionGraph, values: Sequence[Value]) -> tuple[list[Array], Any]:
        walk = self._walk
        return walk.nested(lambda: [jnp.asarray(walk.array(r)) for r in walk.run(graph, values)])()
