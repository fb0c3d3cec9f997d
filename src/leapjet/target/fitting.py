"""One model made ready for leapjet's NUTS: its density, starts and outputs on one device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from leapjet.backend.precision import Precision
from leapjet.errors import ArgumentError, LeapjetError
from leapjet.inference.chain import Latent, Target
from leapjet.lowering import tiles
from leapjet.model.diagnosis import diagnose
from leapjet.model.graphs import Graphs
from leapjet.model.missing_data import refuse_nan
from leapjet.model.starts import draw_start, read_initvals, start_graph
from leapjet.runners.drivers import Problem
from leapjet.runners.interface import NoStart, Options, Outcome, Start, Status
from leapjet.target.discrete import discrete_updates
from leapjet.target.flat import Layout, flat_density, sampled_density
from leapjet.target.outputs import Outputs
from leapjet.target.rounding import Comparison, large_data


class Fitting:
    def __init__(
        self,
        graphs: Graphs,
        options: Options,
        *,
        initvals: Any,
        jitter: bool,
        names: Sequence[str],
        device: jax.Device,
        precision: Precision,
        other_devices: Sequence[jax.Device] = (),
    ) -> None:
        self._graphs, self._options = graphs, options
        self._starts = [start_graph(graphs, jitter, given) for given in self._each_chain(initvals)]
        # Starts may be drawn again during the run, when the model may hold other data.
        inputs = {variable for graph in self._starts for variable in graph.inputs}
        self._start_data = {v: v.get_value(borrow=True) for v in inputs}
        example = draw_start(graphs, self._starts[0], np.random.default_rng(0))
        self.layout = layout = Layout.of(graphs, example, precision)
        bound = sampled_density(graphs, layout, example, precision)
        refuse_nan(graphs, {})
        trace = bound.trace
        self._comparison = None if precision.is_full else Comparison(graphs, layout, bound, device)
        # An array that serves twice is passed once, so that a tile of it is read once.
        arrays = {id(array): array for array in bound.on(device)}
        uses = tuple(map([*arrays].index, map(id, bound.on(device))))

        def whole(arguments: Sequence[jax.Array], *point: Any) -> tuple[jax.Array, ...]:
            return flat_density(trace, layout, [arguments[i] for i in uses], *point)

        density: Callable[..., tuple[jax.Array, ...]] = whole
        data: Any = [*arrays.values()]
        if precision.platform == "cpu" and not options.vectorised:
            with precision.scope():
                density = partial(tiles.in_tiles, whole)
                data = jax.device_put(tiles.cut(data), device)
        self.problem = Problem(
            lambda arguments: Target(partial(density, arguments)),
            data,
            trace.programs.setdefault(("uses", uses), {}),
            trace.work,
            device,
            precision,
            tuple(other_devices),
            self._comparison.at_draws if self._comparison else None,
        )
        self._tuning: tuple[np.ndarray, ...] = ()
        if graphs.discrete:
            updates = discrete_updates(graphs, layout, example, precision)
            self.problem, self._tuning = updates.added_to(self.problem), updates.tuning
        self.outputs = Outputs(graphs, layout, names, precision, device)
        batches = self.outputs.batches
        self._large = large_data(graphs, batches.bound) if self._comparison and batches else None

    def verify(self) -> None:
        """Below float64, raise if the precision is seen not to serve."""
        if self._large:
            raise self._large
        if self._comparison:
            generator = np.random.default_rng(0)
            starts = (self.start(0, generator) for _ in range(self._options.start_attempts))
            self._comparison.before_run((s.position, s.latent.values) for s in starts)

    def _each_chain(self, initvals: Any) -> list[Any]:
        chains = self._options.chains
        if not isinstance(initvals, list | tuple):
            return [read_initvals(self._graphs, initvals)] * chains
        if len(initvals) != chains:
            raise ArgumentError(
                f"initvals has {len(initvals)} entries for {chains} chains. Give one for each "
                f"chain, a single dict, or chains={len(initvals)}."
            )
        return [read_initvals(self._graphs, each) for each in initvals]

    def start(self, chain: int, generator: np.random.Generator) -> Start:
        position, discrete = self.layout.flatten(
            draw_start(self._graphs, self._starts[chain], generator, self._start_data)
        )
        return Start(position, Latent(discrete, self._tuning))

    def run(
        self,
        seed: np.random.SeedSequence,
        report: Callable[[Status], None],
        engine: Callable[..., Any],
    ) -> Outcome:
        self.verify()
        # XLA compiles on one core, so the outputs compile beside the sampler for nothing.
        with ThreadPoolExecutor(1, "leapjet-compile") as pool:
            compiling = pool.submit(self.outputs.compile)
            outcome = engine(self.problem, self._options, self.start, seed, report).finish()
            compiling.result()
        return outcome

    def explain(self, failure: NoStart) -> LeapjetError:
        start: Start = failure.args[0]
        values = self.layout.unflatten(np.asarray(start.position, float), start.latent.values)
        point = dict(zip(self.layout.names, map(np.asarray, values), strict=True))
        return diagnose(self._graphs, point)
