"""The graphs of one model, each built and rewritten when first needed, and kept with the model.

Nothing here reads data, so the same graphs serve every data set.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from cachetools import LRUCache
from pymc.model.core import BaseModel, Model
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from leapjet import arguments
from leapjet.backend.overheads import fewer_overheads
from leapjet.backend.precision import Precision
from leapjet.errors import ArgumentError, CallError, ModelError, quoted
from leapjet.lowering.program import Program
from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.fingerprint import (
    Fingerprint,
    constant_values,
    fingerprint,
    forget_constant_facts,
)
from leapjet.model.integer_counts import with_integer_counts
from leapjet.model.minibatches import on_whole_data
from leapjet.model.numbers import arrays_as_data, parameters_as_data
from leapjet.model.pipeline import Purpose, prepare
from leapjet.model.terms import model_terms
from leapjet.model.twins import filled

# The user's choices of variables and starts make graphs of their own; this bounds their number.
KEPT_ENTRIES = 192


def resolve_model(model: BaseModel | None, whole: bool = True) -> BaseModel:
    """Return the given model, or else that of the enclosing `with` block.

    If it has a `pm.Minibatch`, `whole` puts the whole data in that one's place.
    """
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
        if model is None:
            raise CallError("There is no model. Call this inside `with model:`, or pass model=.")
    if not isinstance(model, BaseModel):
        raise CallError(f"model= takes a pm.Model, not a {type(model).__name__}.")
    return with_integer_counts(on_whole_data(model) if whole else model)


def chosen_variables(
    model: BaseModel, argument: str, names: Any, among: Sequence[Variable] | None = None
) -> list[Variable]:
    """Look up the variables that an argument names, which must be `among` the given ones."""
    choices = list(model.named_vars.values()) if among is None else among
    found = []
    for name in arguments.names(argument, names):
        if not (isinstance(name, str) and name in model and model[name] in choices):
            raise ArgumentError(
                f"{argument} holds '{name}', but can hold only {quoted(v.name for v in choices)}."
            )
        found.append(model[name])
    return list(dict.fromkeys(found))


@dataclass
class _Cache:
    """What has been built for a model. It holds no reference to it, so that both can be freed."""

    fingerprint: Fingerprint
    warned: set[str]
    entries: LRUCache[Hashable, Any] = field(default_factory=lambda: LRUCache(KEPT_ENTRIES))


_CACHES: "weakref.WeakKeyDictionary[BaseModel, _Cache]" = weakref.WeakKeyDictionary()


class ModelGraphs:
    """A model's value variables and the graphs derived from it.

    Each call makes its own instance, which has the earlier ones' graphs if the model is unchanged.
    """

    def __init__(self, model: BaseModel) -> None:
        self.model = model
        with GRAPH_WORK, fewer_overheads():
            forget_constant_facts(model)
            now, cache = fingerprint(model), _CACHES.get(model)
            if cache is None or cache.fingerprint != now:
                cache = _CACHES[model] = _Cache(now, cache.warned if cache else set())
        self._cache = cache
        self._kept: dict[Variable, Variable] = {}
        self.is_general = False
        self.continuous: list[Variable] = model.continuous_value_vars
        self.discrete: list[Variable] = model.discrete_value_vars
        self.value_vars = self.continuous + self.discrete

    def refreshed(self) -> "ModelGraphs":
        """Return these graphs, or new ones if an array of the model has been changed in place."""
        is_current = constant_values(self.model) == self._cache.fingerprint.constants
        return self if is_current else ModelGraphs(self.model)

    def keeping(self, rv: Variable, kept: Variable) -> "ModelGraphs":
        """Give graphs in which an observed variable counts only where the data `kept` is true."""
        own, whole = copy.copy(self), self._cache
        own._kept = {rv: kept}
        vars(own).pop("general", None)
        own._cache = self.cached(
            ("keeping", rv, kept), lambda: _Cache(whole.fingerprint, whole.warned)
        )
        return own

    @cached_property
    def general(self) -> "ModelGraphs":
        """These are graphs of the same value variables, in which the model's numbers are data.

        Another model that differs only in its numbers has equal ones.
        """
        own, whole = copy.copy(self), self._cache
        new, own._cache = self.cached(
            "general",
            lambda: (parameters_as_data(self.model), _Cache(whole.fingerprint, whole.warned)),
        )
        own.model, own.is_general = filled(Model(model=None), self.model, new), True
        own._kept = {new.get(rv, rv): kept for rv, kept in self._kept.items()}

        def is_derived() -> bool:
            try:
                return own.terms() is not None
            except ModelError:
                # PyMC may need a constant. Any other cause shows again in the model's own terms.
                return False

        return own if self.cached("is derived", is_derived) else self

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what `build` gave for this key, for as long as the model stays the same."""
        entries = self._cache.entries
        with GRAPH_WORK:
            if key not in entries:
                with fewer_overheads():
                    entries[key] = build()
            return entries[key]

    def program(self, graph: FunctionGraph, precision: Precision) -> Program:
        """Return the holder of a rewritten graph's traces at one precision."""
        return self.cached(
            (graph, precision), lambda: Program(graph, precision, self._cache.warned)
        )

    def purpose(self, **options: Any) -> Purpose:
        """Make a purpose that treats a failed check of a parameter as PyMC does in this model."""
        return Purpose(**{"checks": "reject" if self.model.check_bounds else "ignore", **options})

    def prepare(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], **options: Any
    ) -> FunctionGraph:
        """Prepare a graph of this model for the lowering. `options` are those of a `Purpose`."""
        return prepare(inputs, outputs, self.purpose(**options))

    def terms(self, jacobian: bool = True) -> dict[Variable, Variable]:
        """Return each variable's and potential's part of the log density, not yet summed."""

        def build() -> dict[Variable, Variable]:
            terms = model_terms(self.model, jacobian)
            return terms | {rv: pt.switch(kept, terms[rv], 0) for rv, kept in self._kept.items()}

        return self.cached(("terms", jacobian), build)

    def constrained(self, names: tuple[str, ...]) -> FunctionGraph:
        """Return the graph from the value variables to the named ones, on the user's scale."""

        def build() -> FunctionGraph:
            outputs = self.model.replace_rvs_by_values([self.model[name] for name in names])
            outputs = arrays_as_data(outputs) if self.is_general else outputs
            return self.prepare(self.value_vars, outputs)

        return self.cached(("constrained", names), build)
