"""`CompiledModel`: a model's pure functions, and the sampler as one more."""

from typing import Any

import jax
import numpy as np
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import random_generator_type

from leapjet.errors import brief
from leapjet.inference.chain import STATISTICS
from leapjet.lowering import function as calling
from leapjet.model.data import read_overrides
from leapjet.model.diagnosis import diagnose
from leapjet.model.starts import draw_start, start_graph
from leapjet.runners import op
from leapjet.target.compiled import Arrays, ModelFunctions
from leapjet.target.outputs import chosen_names


class CompiledModel(ModelFunctions):
    """A PyMC model as pure JAX functions. `leapjet.compile` makes one.

    A point is a dict keyed like `model.initial_point()`, so on the unconstrained scale. `data`
    overrides `pm.Data` values by name; the others are read at the time of the call.
    """

    @brief
    def sample(
        self,
        key: Any,
        data: Arrays | None = None,
        *,
        draws: int = 1000,
        tune: int | None = None,
        chains: int = 4,
        var_names: list[str] | None = None,
        target_accept: float = 0.8,
        max_treedepth: int = 10,
        metric: str = "auto",
        chain_method: str | None = None,
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Warm up and sample in one JAX program, which `jit` and `vmap` can take.

        Gives the constrained draws with the Deterministics, and the statistics, each by name and
        as (chain, draw, ...). If a chain finds no start, this raises; or, under `jit` and `vmap`,
        every float of that fit is NaN.

        Parameters
        ----------
        tune
            Warm-up draws for each chain, 500 by default.
        metric
            "diag"; or "auto", which also corrects correlations among up to 64 coordinates.
        chain_method
            "sequential" (the default on a CPU) runs the chains, and the members of a `vmap`, one
            after another. "vectorized" (the default elsewhere) runs all of them at once.
        """
        graphs, names = self._graphs, tuple(chosen_names(self._graphs, var_names))
        settings = (draws, tune, chains, target_accept, max_treedepth, metric, chain_method)
        plan = op.plan(self._precision.platform, *settings)

        def build() -> FunctionGraph:
            whole = op.Sample(graphs, names, plan).graph(random_generator_type())
            return FunctionGraph(whole.inputs, whole.outputs[1:], copy_inputs=False)

        starts = start_graph(graphs, jitter=True)
        graph = graphs.cached(("sample", names, plan, starts), build)
        overrides = read_overrides(graphs.model, data)
        bound, operands = self._bind(graph, [], overrides, key)
        try:
            results = calling.checked_outputs(bound, *calling.call(bound, operands, self._device))
        except op.NoUsableStart:
            if overrides:
                raise
            raise diagnose(graphs, draw_start(graphs, starts, np.random.default_rng(0))) from None
        return (
            dict(zip(names, results[: len(names)], strict=True)),
            dict(zip(STATISTICS, results[len(names) :], strict=True)),
        )
