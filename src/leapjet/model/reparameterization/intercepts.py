"""Find the intercepts and population means, whose width follows the scale of the effects.

The mean of `n` effects with the scale `s` is known no better than `s / sqrt(n)`, however much data
there is. With few effects `s` is uncertain, and so the mean has a funnel of its own.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import explicit_graph_inputs

from leapjet.model.graphs import ModelGraphs
from leapjet.model.reparameterization.candidates import Candidate, candidates, of_values
from leapjet.model.reparameterization.priors import padded, prior_of


def intercepts(graphs: ModelGraphs, effects: Sequence[Candidate]) -> list[Candidate]:
    """List the variables with a fixed prior that locate some of the effects, or are added to them.

    Their maps depend only on variables whose own maps depend on nothing, so they can come first.
    """

    def find() -> list[Candidate]:
        every = candidates(graphs)
        dependent = {each.value for each in every if each.parents}
        taken = {v for each in every for v in (each.value, *each.scales)}
        usable = [each for each in effects if dependent.isdisjoint(each.scales)]
        found = (_intercept(graphs, v, usable) for v in graphs.continuous if v not in taken)
        return list(filter(None, found))

    return graphs.cached(("intercepts", *effects), find)


def _intercept(
    graphs: ModelGraphs, value: Variable, effects: Sequence[Candidate]
) -> Candidate | None:
    model = graphs.model
    rv = model.values_to_rvs[value]
    effects = [each for each in effects if value in (*each.parents, *each.beside)]
    if not effects or model.rvs_to_transforms[rv] is not None:
        return None
    if (prior := prior_of(rv)) is None or prior.form != "independent":
        return None
    own = (*prior[:2], padded(pt.zeros(()), value.ndim))
    location, scale, offset = of_values(graphs, own)
    if not set(graphs.value_vars).isdisjoint(explicit_graph_inputs([location, scale])):
        return None
    parts = {"offset": offset, "location": location, "scale": scale}
    parts |= {"own_location": location, "own_scale": scale}
    parts["variances"] = pt.stack([(each.parts["scale"] ** 2).mean() for each in effects])
    scales = tuple(dict.fromkeys(v for each in effects for v in each.scales))
    return Candidate(value, "intercept", -1, 0, parts, scales, scales, (), len(effects))
