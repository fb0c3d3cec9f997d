"""Build the graphs that lead from one stored draw to new variables or log densities."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort

from leapjet.lowering.copying import rebuild
from leapjet.model import pipeline
from leapjet.model.forward.streams import separated
from leapjet.model.graphs import ModelGraphs
from leapjet.model.terms import pointwise_terms


class Recipe(NamedTuple):
    """A recipe computes the variables `names` from one draw of the variables `given`."""

    graph: FunctionGraph
    """Its inputs are the stored variables, then RNGs, then data."""
    given: list[Variable]
    names: list[str]
    dtypes: list[np.dtype]
    drawn: list[str]
    """These are the model's random variables that it draws, be they outputs or not."""


def drawing(graphs: ModelGraphs, outputs: Sequence[Variable], kept: Collection[Variable]) -> Recipe:
    """Build the recipe for `outputs` that reads the `kept` variables, and draws all others."""
    model = graphs.model
    reached = list(ancestors(outputs, kept))
    cut = [variable for variable in reached if variable in kept]

    def build() -> Recipe:
        given = {variable: variable.type(name=variable.name) for variable in cut}
        names = {variable: name for name, variable in model.named_vars.items()}
        # RNGs are handed out in the order of the outputs, which must not be the caller's.
        ranked = [*model.basic_RVs, *model.deterministics, *names]
        ordered = sorted(outputs, key=ranked.index)
        separate, rngs = _separated(ordered, given, names)
        copies = [separate[ordered.index(output)] for output in outputs]
        drawn = sorted(rv.name for rv in set(model.basic_RVs).intersection(reached) - {*cut})
        return _recipe(graphs, [*given.values()], rngs, outputs, copies, drawn)

    return graphs.cached(("drawing", tuple(outputs), tuple(cut)), build)


def unconstrained_prior(graphs: ModelGraphs) -> Recipe:
    """Build the recipe that draws each value variable from the prior, through its transform.

    A prior that depends on an observed variable reads the data, as its density does.
    """
    model = graphs.model

    def build() -> Recipe:
        names = {variable: name for name, variable in model.named_vars.items()}
        outputs = []
        for rv in (model.values_to_rvs[value] for value in graphs.value_vars):
            transform = model.rvs_to_transforms.get(rv)
            outputs.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
            names[outputs[-1]] = rv.name
        seen = {rv: model.rvs_to_values[rv].astype(rv.type.dtype) for rv in model.observed_RVs}
        copies, rngs = _separated(outputs, seen, names)
        drawn = sorted(rv.name for rv in model.free_RVs)
        return _recipe(graphs, [], rngs, graphs.value_vars, copies, drawn)

    return graphs.cached("unconstrained prior", build)


def densities(graphs: ModelGraphs, rvs: Sequence[Variable]) -> Recipe:
    """Build the recipe for the pointwise log densities of `rvs`, on the user's scale.

    They have no Jacobian, and are not summed.
    """
    model = graphs.model

    def build() -> Recipe:
        free = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
        values = list(free.values())
        terms = pointwise_terms(model, rvs, free)
        return _recipe(graphs, values, [], rvs, terms, [], (*pipeline.VALUE, "form", "speed"))

    return graphs.cached(("densities", tuple(rvs)), build)


def _separated(
    outputs: Sequence[Variable], given: Mapping[Variable, Variable], names: Mapping[Variable, str]
) -> tuple[list[Variable], list[Variable]]:
    """Apply the first passes, and then `separated`, which changes the checks that they look for."""
    cut = dict(given)
    for node in toposort(outputs, given):
        rebuild(node, cut)
        cut |= {output: given[output] for output in node.outputs if output in given}
    named = [v for v in ancestors(outputs, given) if v in names and v not in given]
    every = pipeline.as_written([cut.get(v, v) for v in (*outputs, *named)])
    own = {new: names[old] for old, new in zip(named, every[len(outputs) :], strict=True)}
    return separated(every[: len(outputs)], {v: v for v in given.values()}, own)


def _recipe(
    graphs: ModelGraphs,
    values: list[Variable],
    rngs: list[Variable],
    variables: Sequence[Variable],
    outputs: list[Variable],
    drawn: list[str],
    kinds: Sequence[pipeline.Kind] = pipeline.VALUE,
) -> Recipe:
    # The default rewrites keep Deterministics such as log(1 + exp(x)) as stable as they are in
    # PyMC, and spare the draws of which only the shape is used.
    full = graphs.prepare([*values, *rngs], outputs, kinds=kinds)
    used = [variable for variable in full.inputs if full.clients[variable]]
    return Recipe(
        FunctionGraph(used, full.outputs, clone=False),
        [variable for variable in values if full.clients[variable]],
        [variable.name for variable in variables],
        [np.dtype(output.type.dtype) for output in outputs],
        drawn,
    )
