"""The latent variables of a model in order, parents first, with the graphs of their priors."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import pytensor
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.transforms import CholeskyCovPacked
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import NormalRV

from leapjet.lowering.boundary import is_rng
from leapjet.model import pipeline
from leapjet.model.graphs import ModelGraphs
from leapjet.model.numbers import arrays_as_data, with_standard_constants
from leapjet.model.reparameterization.priors import Form, padded, prior_of
from leapjet.model.reparameterization.uses import (
    Clients,
    Factor,
    Use,
    added_to,
    clients_in,
    enters_a_product,
)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A value variable whose coordinates may be learnt."""

    value: Variable
    form: Form | Literal["dense", "cholesky", "intercept"]
    """Independent entries are "dense" if the model couples them, by a product of matrices."""
    axis: int
    initial_steps: int
    parts: dict[str, Variable]
    """Graphs of the value variables: the `offset` and the fields of the `Normal` of its `Use`, and
    the `own_location` and `own_scale` of a value whose entries are independent under the prior."""
    parents: tuple[Variable, ...]
    """The value variables that the parts depend on."""
    scales: tuple[Variable, ...]
    """The value variables that the scale depends on."""
    beside: tuple[Variable, ...]
    """The untransformed value variables in the terms that are added to it further on."""
    effects: int = 0
    """For an intercept, the length of its part `variances`, which has one for each effect."""
    siblings: tuple[Variable, ...] = ()
    """The other effects of the same groups, which the parts `sibling_0` and so on hold. The value
    itself stands for those of the coarser groups that its own are nested in."""
    levels: Variable | None = None
    factors: tuple[Factor, ...] = ()
    """Both are those of its `Use`, in terms of the model's random variables."""


class CandidateGraphs(NamedTuple):
    """The rewritten graphs of a candidate. The first inputs of each are the continuous values."""

    parts: FunctionGraph
    varying: tuple[str, ...]
    """The parts that depend on the parents."""
    pullback: FunctionGraph
    """Also takes a gradient in each varying part, and gives one in each parent."""
    prior_gradient: FunctionGraph

    def all(self) -> tuple[FunctionGraph, ...]:
        """List the three graphs."""
        return self.parts, self.pullback, self.prior_gradient


def candidates(graphs: ModelGraphs) -> list[Candidate]:
    """List the candidates so that each follows those which it depends on."""
    return graphs.cached("candidates", lambda: _Search(graphs).in_order())


def graphs_of(graphs: ModelGraphs, candidate: Candidate) -> CandidateGraphs:
    """Differentiate and rewrite a candidate's parts."""

    def build() -> CandidateGraphs:
        values, parts = graphs.continuous, candidate.parts
        forward = graphs.prepare(values, list(parts.values()), kinds=())
        pairs = zip(parts.items(), forward.outputs, strict=True)
        varying = {name: part for (name, part), output in pairs if _among(values, [output])}
        seeds = [part.type() for part in varying.values()]
        products = [(part * seed).sum() for part, seed in zip(varying.values(), seeds, strict=True)]
        total = pt.add(pt.zeros(()), *products)
        pulled = pytensor.grad(total, candidate.parents, disconnected_inputs="ignore")
        return CandidateGraphs(
            forward,
            tuple(varying),
            graphs.prepare([*values, *seeds], pulled, kinds=()),
            # Only the warm-up evaluates this, and leaves out what is not finite.
            graphs.prepare(values, [_prior_gradient(graphs, candidate)], kinds=(), thorough=False),
        )

    return graphs.cached(("candidate", candidate), build)


def of_values(graphs: ModelGraphs, parts: Iterable[Variable]) -> list[Variable]:
    """Write parts of the model as functions of the value variables, ready for their gradient."""
    outputs = graphs.model.replace_rvs_by_values([part.astype("float64") for part in parts])
    outputs = arrays_as_data(outputs) if graphs.is_general else outputs
    return pipeline.passed(graphs.value_vars, outputs, pipeline.GRADIENT).outputs


def _prior_gradient(graphs: ModelGraphs, candidate: Candidate) -> Variable:
    value, parts = candidate.value, candidate.parts
    rv = graphs.model.values_to_rvs[value]
    if not parts:
        return value
    if isinstance(rv.owner.op, NormalRV):
        return (parts["own_location"] - value) / parts["own_scale"] ** 2
    return pytensor.grad(graphs.terms()[rv].sum(), value)


def _among(variables: Sequence[Variable], outputs: Iterable[Variable]) -> list[Variable]:
    reached = set(ancestors(outputs))
    return [variable for variable in variables if variable in reached]


class _Search:
    """Reads each free variable's prior and use, and lets no two maps depend on each other."""

    def __init__(self, graphs: ModelGraphs) -> None:
        self._graphs, self._model = graphs, graphs.model
        self._clients: Clients = clients_in([*self._model.basic_RVs, *self._model.potentials])
        self._discrete = {self._model.values_to_rvs[value] for value in graphs.discrete}
        self._operands: dict[Variable, list[Variable]] = {}

    def in_order(self) -> list[Candidate]:
        found = filter(None, map(self._candidate, self._graphs.continuous))
        by_value = {candidate.value: candidate for candidate in found}
        order = graphlib.TopologicalSorter({v: c.parents for v, c in by_value.items()})
        return [by_value[value] for value in order.static_order() if value in by_value]

    def _candidate(self, value: Variable) -> Candidate | None:
        model = self._model
        rv = model.values_to_rvs[value]
        transform = model.rvs_to_transforms[rv]
        if isinstance(transform, CholeskyCovPacked) and value.ndim == 1:
            return Candidate(value, "cholesky", -1, 0, {}, (), (value,), ())
        if (own := prior_of(rv, transform)) is None:
            return None
        is_plain = transform is None
        use = Use(
            own,
            padded(pt.zeros(()), value.ndim),
            list(range(rv.ndim)) if is_plain else [None] * rv.ndim,
            may_shift=is_plain,
            may_scale=own.form == "independent",
            admits=partial(self._admits, rv),
        )
        # A zero sum's transform is linear, so a factor passes through it.
        if value.ndim and (is_plain or isinstance(rv.owner.op, ZeroSumNormalRV)):
            use.follow(rv, self._clients)
        prior = use.prior
        if not _among(model.free_RVs, [prior.scale]):
            return None
        parts = {"offset": use.offset, "location": prior.location, "scale": prior.scale}
        if own.form == "independent":
            parts |= {"own_location": own.location, "own_scale": own.scale}
        if prior.coefficient is not None:
            parts["coefficient"] = prior.coefficient
        if prior.initial:
            parts |= {"initial_location": prior.initial[0], "initial_scale": prior.initial[1]}
        outputs = with_standard_constants(of_values(self._graphs, parts.values()))
        parents = _among(self._graphs.value_vars, outputs)
        # An update of a discrete variable would change the map under the position.
        if not parents or any(v in self._graphs.discrete for v in parents):
            return None
        if value in parents or any(map(is_rng, ancestors(outputs))):
            return None
        self._operands[rv] = list(parts.values())
        reached = set(ancestors(added_to(rv, self._clients), blockers=model.free_RVs))
        beside = [
            v
            for v in self._graphs.continuous
            if model.values_to_rvs[v] in reached and v not in parents
        ]
        is_dense = prior.form == "independent" and enters_a_product(rv, self._clients)
        return Candidate(
            value,
            "dense" if is_dense else prior.form,
            prior.axis,
            prior.initial_steps,
            dict(zip(parts, outputs, strict=True)),
            tuple(parents),
            tuple(_among(parents, [outputs[list(parts).index("scale")]])),
            tuple(v for v in beside if model.rvs_to_transforms[model.values_to_rvs[v]] is None),
            levels=use.levels,
            factors=tuple(use.factors),
        )

    def _admits(self, rv: Variable, operand: Variable) -> bool:
        """Tell whether an operand is free of `rv`, also by way of the maps found so far."""
        reached: set[Variable] = set()
        new = {operand}
        while new:
            reached.update(ancestors(new))
            new = {part for v in reached for part in self._operands.get(v, ())} - reached
        return rv not in reached and reached.isdisjoint(self._discrete)
