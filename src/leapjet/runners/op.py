"""The pure sampler as a PyTensor Op, which the walk lowers like any other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array, lax
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.op import RNGConsumerOp

from leapjet import arguments
from leapjet.backend.devices import resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.errors import ModelError, quoted
from leapjet.inference import pure
from leapjet.inference.chain import STATISTICS, Latent, Target
from leapjet.inference.pooling import LP
from leapjet.lowering.boundary import OnDevice, as_threefry, is_rng
from leapjet.lowering.random.stream import derived_key
from leapjet.lowering.registry import raw_rule
from leapjet.lowering.rules.draws import key_data
from leapjet.lowering.values import Value, is_traced
from leapjet.lowering.walk import Walk
from leapjet.model.graphs import Graphs
from leapjet.model.starts import start_graph
from leapjet.target.flat import Layout, rejecting

# The length of a traced warm-up cannot follow from its draws.
TUNE = 500


def plan(
    platform: str,
    draws: Any,
    tune: Any,
    chains: Any,
    target_accept: Any = 0.8,
    max_treedepth: Any = 10,
    metric: Any = "auto",
    chain_method: Any = None,
) -> pure.Plan:
    """A user's arguments, checked."""
    method = chain_method or ("sequential" if platform == "cpu" else "vectorized")
    arguments.choice("chain_method", method, ["sequential", "vectorized"])
    return pure.Plan(
        draws=arguments.count("draws", draws, 1, 2**30),
        tune=arguments.count("tune", TUNE if tune is None else tune, 0, 2**30 - 1),
        chains=arguments.count("chains", chains, 1),
        target_accept=arguments.probability("target_accept", target_accept),
        max_treedepth=arguments.count("max_treedepth", max_treedepth, 1, 30),
        vectorised=method == "vectorized",
        dense=arguments.choice("metric", metric, ["auto", "diag"]) == "auto",
    )


class Sample(RNGConsumerOp):
    """From an RNG and the model's data to the next RNG, the draws of `names`, and `STATISTICS`."""

    def __init__(self, graphs: Graphs, names: Sequence[str], plan: pure.Plan) -> None:
        if not graphs.unknowns:
            raise ModelError(
                "The model has no free variable, so there is nothing to sample. Add a prior."
            )
        if graphs.discrete:
            raise ModelError(
                f"A whole run in one program takes only continuous unknowns, but the model has the "
                f"discrete {quoted(v.name for v in graphs.discrete)}. Use leapjet.sample, or sum "
                "them out of the model."
            )
        self.names, self.plan = tuple(names), plan
        self.unknowns = tuple(unknown.name for unknown in graphs.unknowns)
        self.n_continuous = len(graphs.continuous)
        self.start = start_graph(graphs, jitter=True)
        self.density = graphs.density(gradient=True)
        self.constrained = graphs.constrained(self.names)
        count = len(self.unknowns)
        read = self.start.inputs + self.density.inputs[count:] + self.constrained.inputs[count:]
        self.data = [variable for variable in dict.fromkeys(read) if not is_rng(variable)]
        self._on_device: OnDevice | None = None

    def __str__(self) -> str:
        return "leapjet.posterior"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": None}

    def make_node(self, rng: Variable, *data: Variable) -> Apply:
        shape = (self.plan.chains, self.plan.draws)
        draws = [
            pt.tensor(dtype=output.type.dtype, shape=shape + output.type.shape)
            for output in self.constrained.outputs
        ]
        statistics = [pt.tensor(dtype=np.dtype(k).name, shape=shape) for k in STATISTICS.values()]
        return Apply(self, [rng, *data], [rng.type(), *draws, *statistics])

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def graph(self, rng: Variable) -> FunctionGraph:
        """The Op alone, on the model's own data."""
        outputs = self.make_node(rng, *self.data).outputs
        return FunctionGraph([rng, *self.data], outputs, clone=False)

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        if self._on_device is None:
            graph = self.graph(node.inputs[0].type())
            traced = [*map(is_rng, graph.inputs)]
            device = resolve_device(None)
            precision = resolve_precision("auto", device.platform)
            self._on_device = OnDevice(graph, traced, precision, device)
        for cell, result in zip(outputs, self._on_device(inputs), strict=True):
            cell[0] = result


@raw_rule(Sample)
def sample(walk: Walk, node: Apply, rng: Value, *data: Value) -> list[Value]:
    if not any(map(is_traced, (rng, *data))):
        return walk.on_host(node, [rng, *data])
    if not is_traced(rng):
        rng = as_threefry(walk.array(walk.derive(key_data, rng)))
    op, plan = node.op, node.op.plan
    model = _Model(walk, dict(zip(op.data, data, strict=True)))
    keys, start_keys, draw_keys = _words(
        derived_key(rng, 1),
        (plan.chains,),
        (pure.START_ATTEMPTS, plan.chains, sum(map(is_rng, op.start.inputs))),
        (plan.draws, plan.chains, sum(map(is_rng, op.constrained.inputs))),
    )

    # A start that fails a check is judged by its density, like any other.
    starts, _ = jax.vmap(jax.vmap(lambda words: model.evaluate(op.start, [], words)))(start_keys)
    forms = tuple(jax.ShapeDtypeStruct(start.shape[2:], start.dtype) for start in starts)
    layout = Layout(op.unknowns, forms, op.n_continuous)
    point = dict(zip(layout.names, starts, strict=True))
    positions, discrete = jax.vmap(jax.vmap(lambda point: layout.flatten(point, jnp)))(point)
    target = Target(model.density(op.density, layout))
    record = pure.sample(target, keys, positions, Latent(discrete, ()), plan)
    walk.require(jnp.isfinite(record.statistics[..., LP]), NoUsableStart(_NO_START))

    def constrain(position: Array, discrete: Sequence[Array], words: Array) -> Any:
        return model.evaluate(op.constrained, layout.unflatten(position, discrete), words)

    # A draw at a time, so that what a Deterministic computes on the way is never held for all.
    by_draw = jax.tree.map(lambda a: a.swapaxes(0, 1), (record.position, record.latent))
    draws, faults = lax.map(lambda each: jax.vmap(constrain)(*each), (*by_draw, draw_keys))
    walk.absorb(faults)
    statistics = jnp.moveaxis(record.statistics, -1, 0)
    return [derived_key(rng, 0), *(draw.swapaxes(0, 1) for draw in draws), *statistics]


class NoUsableStart(ModelError):
    """A chain has used up its attempts to start."""


_NO_START = (
    "The density or its gradient is not finite at any start tried. On the same model and data, "
    "leapjet.sample names the cause."
)


def _words(key: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """For each shape, an array of that many keys, of two words each."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = jnp.split(jax.random.bits(key, (int(ends[-1]), 2), np.uint32), ends[:-1])
    return [part.reshape(*shape, 2) for part, shape in zip(parts, shapes, strict=True)]


class _Model:
    """A model's graphs inside a walk, on data that may be known or traced."""

    def __init__(self, walk: Walk, data: dict[Variable, Value]) -> None:
        self._walk, self._data = walk, data

    def _run(self, graph: FunctionGraph, values: Sequence[Value]) -> tuple[list[Array], Any]:
        walk = self._walk
        return walk.nested(lambda: [jnp.asarray(walk.array(r)) for r in walk.run(graph, values)])()

    def evaluate(
        self, graph: FunctionGraph, values: Sequence[Array], words: Any = ()
    ) -> tuple[list[Array], Array | None]:
        """The outputs and the fault, for the unknowns' values and a key for each RNG."""
        keys, shared = iter(words), graph.inputs[len(values) :]
        rest = [as_threefry(next(keys)) if is_rng(v) else self._data[v] for v in shared]
        return self._run(graph, [*values, *rest])

    def density(self, graph: FunctionGraph, layout: Layout) -> Callable[..., tuple[Array, Array]]:
        """The work on data alone is done here and now, since XLA would repeat it in each step."""
        count = len(layout.names)
        before, after = _split(graph, count)
        prepared = self._walk.run(before, [self._data[v] for v in graph.inputs[count:]])

        def density(position: Array, discrete: Sequence[Array]) -> tuple[Array, Array]:
            values = [*layout.unflatten(position, discrete), *prepared]
            (logp, *gradients), fault = self._run(after, values)
            flat = jnp.concatenate([part.ravel() for part in gradients]) if gradients else position
            return rejecting(logp, fault), flat

        return density


def _split(graph: FunctionGraph, count: int) -> tuple[FunctionGraph, FunctionGraph]:
    """The part that depends on none of the first `count` inputs, and the part that follows it."""
    varying, needed = set(graph.inputs[:count]), graph.inputs[count:]
    for node in graph.toposort():
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            needed += [v for v in node.inputs if v.owner and v not in varying]
    needed = list(dict.fromkeys(needed))
    return (
        FunctionGraph(graph.inputs[count:], needed, clone=True),
        FunctionGraph([*graph.inputs[:count], *needed], graph.outputs, clone=True),
    )
