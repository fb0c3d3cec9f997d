"""A model's latent variables, bound to one data set, for the kernel and for the warm-up."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from pytensor.gradient import NullTypeGradError
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.cache import ExecutableCache
from leapjet.backend.precision import Precision
from leapjet.errors import LeapjetError
from leapjet.inference.reparameterization.composition import LatentFunctions, Reparameterization
from leapjet.inference.reparameterization.latent import Latent
from leapjet.inference.warmup.sites import Learner
from leapjet.lowering.program import BoundFunction, TracedFunction
from leapjet.model import guard
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.reparameterization.candidates import CandidateGraphs, candidates, graphs_of
from leapjet.model.reparameterization.choice import chosen
from leapjet.options.reparameterization import REPARAMETERIZATION
from leapjet.target.coordinates import Coordinates

type Evaluate = Callable[[FunctionGraph, Sequence[Array]], Sequence[Array]]
"""Gives a graph's outputs, inside a program, from the values of its inputs other than data."""


class Member(NamedTuple):
    """A latent variable with its graphs, which hold no data."""

    latent: Latent
    names: tuple[str, ...]
    """The names of its parts."""
    parents: tuple[int, ...]
    """The places of its parents among the value variables."""
    scales: tuple[int, ...]
    """The places of those that its scale depends on."""
    graphs: CandidateGraphs

    def functions(self, evaluate: Evaluate) -> LatentFunctions:
        """Make its graphs into functions."""
        graphs = self.graphs
        return LatentFunctions(
            self.latent,
            self.parents,
            graphs.varying,
            lambda values: dict(zip(self.names, evaluate(graphs.parts, values), strict=True)),
            lambda values, seeds: evaluate(graphs.pullback, [*values, *seeds]),
            lambda values: evaluate(graphs.prior_gradient, values)[0],
        )


@dataclass(frozen=True)
class Latents:
    """The variables of a model whose coordinates may be learnt, parents first."""

    members: tuple[Member, ...]
    coordinates: Coordinates

    @classmethod
    def of(cls, found: Sequence[Member], coordinates: Coordinates) -> "Latents | None":
        """Give the members the shapes that they have for one data set, and keep those that fit."""
        sized = [_sized(member, coordinates) for member in found]
        kept = tuple(member for member in sized if _fits(member.latent))
        return cls(kept, coordinates) if kept else None

    def reparameterization(self, evaluate: Evaluate, precision: Precision) -> Reparameterization:
        """Make the change of coordinates, inside a program."""
        return Reparameterization(
            [member.functions(evaluate) for member in self.members],
            partial(self.coordinates.to_model, discrete=()),
            parallel=not precision.on_cpu,
        )

    @cached_property
    def learner(self) -> Learner:
        """What learns their sites."""
        depths = dict[int, int]()
        for member in self.members:
            earlier = member.parents + member.latent.companions
            depths[member.latent.number] = 1 + max((depths.get(i, 0) for i in earlier), default=0)
        latents = tuple(member.latent for member in self.members)
        scales = np.zeros((len(latents), self.coordinates.size), bool)
        for row, member in zip(scales, self.members, strict=True):
            for place in member.scales + (member.latent.number,) * bool(member.latent.effects):
                row[self.coordinates.entries(place)] = True
        return Learner(latents, scales, max(depths.values()))


def traceable_members(
    graphs: ModelGraphs, data: ModelData, coordinates: Coordinates, precision: Precision
) -> dict[Member, list[BoundFunction]]:
    """List the model's latent variables, each with its graphs traced for one data set.

    The model can be sampled without any of them, so one that cannot be traced is left out.
    """
    places = {value: number for number, value in enumerate(graphs.continuous)}
    forms = coordinates.forms[: coordinates.n_continuous]

    def bound(graph: FunctionGraph, *seeds: jax.ShapeDtypeStruct) -> BoundFunction:
        return data.bind(graphs.program(graph, precision), [*forms, *seeds])

    found, own_maps = {}, {each.value for each in candidates(graphs)}
    shapes = {value: forms[place].shape for value, place in places.items()}
    for each in chosen(graphs, data, shapes):
        name, number = graphs.model.values_to_rvs[each.value].name, places[each.value]
        latent = Latent(name, number, forms[number].shape, each.form, each.axis, each.initial_steps)
        latent = latent._replace(
            companions=tuple(places[v] for v in each.beside if v not in own_maps),
            effects=each.effects,
            siblings=tuple(places[v] for v in each.siblings),
        )
        if not _fits(latent):
            continue
        try:
            own = graphs_of(graphs, each)
            parts = bound(own.parts)
            outputs = dict(zip(each.parts, parts.trace.outputs, strict=True))
            pullback = bound(own.pullback, *(outputs[name] for name in own.varying))
            parents, scales = (tuple(places[v] for v in vs) for vs in (each.parents, each.scales))
            member = Member(latent, tuple(each.parts), parents, scales, own)
            found[member] = [parts, pullback, bound(own.prior_gradient)]
        except (LeapjetError, NotImplementedError, NullTypeGradError) as error:
            guard.give_up([f"learnt coordinates for {name}"], error)
    return found


def _fits(latent: Latent) -> bool:
    is_too_wide = (
        latent.form == "rows" and latent.arranged_shape[-1] > REPARAMETERIZATION.largest_block
    )
    return math.prod(latent.shape) > 0 and not is_too_wide


def _sized(member: Member, coordinates: Coordinates) -> Member:
    latent = member.latent._replace(shape=coordinates.forms[member.latent.number].shape)
    if (
        latent.form == "dense"
        and not 1 < math.prod(latent.shape) <= REPARAMETERIZATION.largest_block
    ):
        latent = latent._replace(form="independent")
    if any(coordinates.forms[place].shape != latent.shape for place in latent.siblings):
        latent = latent._replace(siblings=())
    companions, entries = list[int](), list[int]()
    for place in (
        latent.companions if math.prod(latent.shape) <= REPARAMETERIZATION.most_accompanied else ()
    ):
        own = range(coordinates.size)[coordinates.entries(place)]
        if 0 < len(own) <= REPARAMETERIZATION.most_companion_entries - len(entries):
            companions.append(place)
            entries += own
    latent = latent._replace(companions=tuple(companions), companion_entries=tuple(entries))
    return member._replace(latent=latent)


@dataclass(frozen=True)
class LatentCode:
    """The traces of the latent variables' graphs, which serve all data of the same shapes."""

    latents: Latents
    traces: tuple[tuple[FunctionGraph, TracedFunction], ...]
    precision: Precision

    def reparameterization(self, arguments: Sequence[Sequence[Array]]) -> Reparameterization:
        """Supply the data of each trace, inside a program."""
        calls = {
            graph: partial(trace.call, own)
            for (graph, trace), own in zip(self.traces, arguments, strict=True)
        }
        return self.latents.reparameterization(
            lambda graph, given: calls[graph](*given)[0], self.precision
        )

    @property
    def key(self) -> Hashable:
        """What tells this code from any other. It holds no graph and no data."""
        members = tuple((*member[:-1], member.graphs.varying) for member in self.latents.members)
        contents = tuple(trace.content for _, trace in self.traces)
        return members, contents, self.latents.coordinates, self.precision

    @property
    def executables(self) -> ExecutableCache:
        """Where programs without the density are kept, so that they can compile beside it."""
        return self.traces[0][1].executables


def bind_latents(
    graphs: ModelGraphs,
    data: ModelData,
    coordinates: Coordinates,
    precision: Precision,
    device: jax.Device,
) -> tuple[LatentCode | None, Sequence[Sequence[Array]]]:
    """Trace the latent variables' graphs, and put their arguments on the device."""
    found = traceable_members(graphs, data, coordinates, precision)
    if (latents := Latents.of(list(found), coordinates)) is None:
        return None, ()
    pairs = [pair for m, own in found.items() for pair in zip(m.graphs.all(), own, strict=True)]
    traces = tuple((graph, bound.trace) for graph, bound in pairs)
    return LatentCode(latents, traces, precision), [bound.on(device) for _, bound in pairs]
