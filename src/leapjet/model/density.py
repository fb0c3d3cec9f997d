"""The graphs of a model's log density and of its gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.sharedvar import TensorSharedVariable

from leapjet.errors import ModelError, quoted
from leapjet.lowering.boundary import is_rng
from leapjet.model import pipeline, rows
from leapjet.model.compensation import with_compensation
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.folding import folded
from leapjet.model.graphs import ModelGraphs
from leapjet.model.numbers import arrays_as_data
from leapjet.model.starts import default_point

type Part = Literal["joint", "prior", "likelihood"]
"""Which terms a density adds up. Potentials count as likelihood, as they do in PyMC."""


class Optimised(NamedTuple):
    """A log density, and the names of the passes for speed that have changed it."""

    logp: Variable
    names: tuple[str, ...] = ()


def plain_logp(
    graphs: ModelGraphs, part: Part = "joint", jacobian: bool = True, padded: bool = False
) -> Variable:
    """Return the log density without any optimising pass. It serves every data set."""

    def build() -> Variable:
        model = graphs.model
        free = set(model.free_RVs)
        terms = [
            term
            for owner, term in graphs.terms(jacobian).items()
            if part == "joint" or (owner in free) == (part == "prior")
        ]
        terms = rows.padded(terms, graphs.value_vars) if padded else terms
        if graphs.is_general:
            terms = folded(arrays_as_data(terms, {rv.name for rv in model.observed_RVs}))
        totals = [term.sum() for term in terms]
        total = pt.add(pt.constant(0.0, dtype="float64"), *totals)
        return pipeline.plain_density(graphs.value_vars, total)

    return graphs.cached(("plain", part, jacobian, padded), build)


def is_worth_padding(graphs: ModelGraphs, data: ModelData) -> bool:
    """Tell whether the data is so small that compiling is most of a fit."""
    leaves = graphs.cached("leaves", lambda: list(graph_inputs(graphs.terms().values())))
    arrays = (data[v] for v in leaves if isinstance(v, pt.TensorConstant | TensorSharedVariable))
    return graphs.is_general and sum(array.size for array in arrays) <= rows.MOST_ENTRIES


def optimised_logp(graphs: ModelGraphs, plain: Variable, data: ModelData | None) -> Optimised:
    """Return a cheaper form of a density. Without `data`, it is one that takes traced data too."""
    shapes = None if data is None else partial(_shapes, graphs, data)

    def build() -> Optimised:
        (logp,), names = pipeline.passed(graphs.value_vars, [plain], pipeline.SPEED, shapes)
        return Optimised(folded([logp])[0] if names else logp, names)

    return graphs.cached(("optimised", plain, data is None), build)


def _shapes(
    graphs: ModelGraphs, data: ModelData, variables: Sequence[Variable]
) -> list[tuple[int, ...]]:
    lengths = [variable.shape for variable in variables]
    graph = FunctionGraph([*graphs.value_vars, *shared_inputs(lengths)], lengths, copy_inputs=False)
    point = default_point(graphs, data)
    return [tuple(shape.tolist()) for shape in data.evaluate(graph, point.values())]


def density_graph(
    graphs: ModelGraphs, logp: Variable, gradient: bool = True, compensated: bool = False
) -> FunctionGraph:
    """Return the rewritten graph from the value variables to a log density.

    Its outputs are `logp`; if asked, the gradient in each continuous variable; and if
    `compensated`, what the sum has lost to rounding.
    """
    inputs = graphs.value_vars
    purpose = graphs.purpose(
        kinds=(), name=("density", gradient, compensated, len(graphs.continuous))
    )

    def derive(outputs: list[Variable]) -> list[Variable]:
        total, *lost = with_compensation(outputs[0], inputs) if compensated else outputs
        return [total, *(gradients(graphs, outputs[0]) if gradient else []), *lost]

    def build() -> FunctionGraph:
        graph = pipeline.prepare(inputs, [logp], purpose, derive)
        if any(map(is_rng, graph.inputs)):
            _refuse_random_terms(graphs)
        return graph

    return graphs.cached((purpose, logp), build)


def gradients(graphs: ModelGraphs, logp: Variable) -> list[Variable]:
    """Differentiate a log density in each continuous value variable."""
    if not graphs.continuous:
        return []
    try:
        return pytensor.grad(logp, graphs.continuous, disconnected_inputs="ignore")
    except (NullTypeGradError, NotImplementedError) as error:
        # A random density has no gradient either, for a plainer reason.
        density_graph(graphs, logp, gradient=False)
        raise ModelError(
            f"The density has no gradient, which NUTS needs: {str(error).strip()}\n"
            "Give the Op a `pullback`, or sample this model with pm.sample(step=pm.Slice())."
        ) from error


def _refuse_random_terms(graphs: ModelGraphs) -> None:
    names = [
        owner.name
        for owner, term in graphs.terms().items()
        if any(map(is_rng, graphs.prepare(graphs.value_vars, [term]).inputs))
    ]
    raise ModelError(
        f"The density of {quoted(names)} is itself random, as with pm.Simulator, so NUTS does "
        "not apply. Use pm.sample_smc or pm.fit."
    )
