"""The graphs of one model, each built and rewritten when first needed, and kept with the model."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.core import BaseModel
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import RandomType

from leapjet.backend.precision import Precision
from leapjet.errors import CallError, DataError, ModelError, quoted
from leapjet.lowering.masks import with_fixed_shapes
from leapjet.lowering.program import Bound, Program
from leapjet.lowering.rewriting import GRAPH_WORK, rewritten
from leapjet.model.discrete.integers import with_integer_counts
from leapjet.model.passes import simplified
from leapjet.model.terms import as_tensor, model_terms, split_value_vars

# The user's choices of variables and starts make graphs of their own; this bounds their number.
KEPT_GRAPHS = 32


def resolve_model(model: Any) -> BaseModel:
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
        if model is None:
            raise CallError("There is no model. Call this inside `with model:`, or pass model=.")
    if not isinstance(model, BaseModel):
        raise CallError(f"model= takes a pm.Model, not a {type(model).__name__}.")
    return with_integer_counts(model)


class _Cache:
    """Holds no reference to its model, so that both can be freed."""

    def __init__(self, contents: list[Any]) -> None:
        self.contents = contents
        self.entries: dict[Hashable, Any] = {}


_CACHES: "weakref.WeakKeyDictionary[BaseModel, _Cache]" = weakref.WeakKeyDictionary()


def _contents(model: BaseModel) -> list[Any]:
    """Everything in a model that its graphs depend on, and that a user can add to or replace."""
    parts = [*model.basic_RVs, None, *model.potentials, None, *model.deterministics]
    for mapping in (model.rvs_to_values, model.rvs_to_transforms):
        parts += [mapping.get(rv) for rv in model.basic_RVs]
    return [*parts, bool(model.check_bounds)]


class Graphs:
    def __init__(self, model: BaseModel) -> None:
        self.model = model
        with GRAPH_WORK:
            contents, cache = _contents(model), _CACHES.get(model)
            if cache is None or list(map(id, contents)) != list(map(id, cache.contents)):
                cache = _CACHES[model] = _Cache(contents)
        self._entries = cache.entries
        self.continuous, self.discrete = split_value_vars(model)
        self.unknowns = self.continuous + self.discrete

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        with GRAPH_WORK:
            entry = self._entries.pop(key) if key in self._entries else build()
            self._entries[key] = entry
            if len(self._entries) > KEPT_GRAPHS:
                del self._entries[next(iter(self._entries))]
        return entry

    def rewrite(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], **options: Any
    ) -> FunctionGraph:
        checks = (
            "check_parameter_to_ninf_switch"
            if self.model.check_bounds
            else "remove_check_parameter"
        )
        return rewritten(
            inputs, [*map(as_tensor, outputs)], including=[f"local_{checks}"], **options
        )

    def fixed(self, outputs: Sequence[Variable]) -> list[Variable]:
        """The outputs without masks or loops whose length depends on the unknowns."""
        return with_fixed_shapes(list(outputs), self.unknowns)

    def terms(self) -> dict[Variable, Variable]:
        """Each variable's and potential's part of the log density, not yet summed."""
        return self.cached("terms", lambda: model_terms(self.model))

    def logp(self) -> Variable:
        def build() -> Variable:
            total = pt.add(
                pt.constant(0.0, dtype="float64"), *(term.sum() for term in self.terms().values())
            )
            return simplified(rewrite_pregrad(self.fixed([total])[0]))

        return self.cached("logp", build)

    def gradients(self, logp: Variable) -> list[Variable]:
        if not self.continuous:
            return []
        try:
            return pytensor.grad(logp, self.continuous, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError) as error:
            self.exactly([logp])  # A random density has no gradient either, for a plainer reason.
            raise ModelError(
                f"The density has no gradient, which NUTS needs: {str(error).strip()}\n"
                "Give the Op a `pullback`, or sample this model with pm.sample(step=pm.Slice())."
            ) from error

    def density(self, gradient: bool, logp: Variable | None = None) -> FunctionGraph:
        """From the unknowns to the log density, or to a form of it, and if asked its gradients."""
        logp = self.logp() if logp is None else logp

        return self.cached(
            ("density", gradient, logp),
            lambda: self.exactly([logp, *(self.gradients(logp) if gradient else [])]),
        )

    def exactly(self, parts: Sequence[Variable]) -> FunctionGraph:
        """From the unknowns to parts of the density, which must not be random."""
        graph = self.rewrite(self.unknowns, parts)
        if any(isinstance(variable.type, RandomType) for variable in graph.inputs):
            self._refuse_random_terms()
        return graph

    def _refuse_random_terms(self) -> None:
        names = [
            owner.name
            for owner, term in self.terms().items()
            if any(
                isinstance(v.type, RandomType) for v in self.rewrite(self.unknowns, [term]).inputs
            )
        ]
        raise ModelError(
            f"The density of {quoted(names)} is itself random, as with pm.Minibatch or "
            "pm.Simulator, so NUTS does not apply. Use the whole data, pm.fit or pm.sample_smc."
        )

    def constrained(self, names: tuple[str, ...]) -> FunctionGraph:
        """From the unknowns to the named variables and Deterministics, on the user's scale."""

        def build() -> FunctionGraph:
            outputs = self.model.replace_rvs_by_values([self.model[name] for name in names])
            return self.rewrite(self.unknowns, self.fixed(outputs))

        return self.cached(("constrained", names), build)

    def program(self, graph: FunctionGraph, precision: Precision) -> Program:
        warned = self.cached("warned", set[str])
        return self.cached((graph, precision), lambda: Program(graph, precision, warned))

    def bind(
        self,
        graph: FunctionGraph,
        forms: Sequence[Any],
        precision: Precision,
        overrides: Mapping[Variable, Any] | None = None,
    ) -> Bound:
        """The graph traced for explicit inputs of these forms, with the data as it is now."""
        data = [shared_value(variable, overrides or {}) for variable in graph.inputs[len(forms) :]]
        return self.program(graph, precision).bind([*forms, *data])


def shared_value(variable: SharedVariable, overrides: Mapping[Variable, Any]) -> Any:
    if variable not in overrides and isinstance(variable.type, RandomType):
        return jax.eval_shape(jax.random.wrap_key_data, np.zeros(2, np.uint32))
    value = overrides[variable] if variable in overrides else variable.get_value(borrow=True)
    # `pm.set_data` keeps a mask, and makes one of NaN. What lies under it is no data.
    if not np.ma.is_masked(value):
        return value
    if value.dtype.kind != "f":
        raise DataError(
            f"'{variable.name}' has masked entries. Drop or fill them, or model them as unknowns."
        )
    return value.filled(np.nan)
