"""A twin is a model with some of its variables replaced, which shares the model's data."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from pymc.model.core import BaseModel, Model
from pytensor.graph.basic import Variable

from leapjet.lowering.turns import GRAPH_WORK
from leapjet.model.fingerprint import Fingerprint, fingerprint

type Rule = Callable[[BaseModel], dict[Variable, Variable]]
"""Gives the new form of each variable that changes, and of all that depends on it."""


class _Twin(NamedTuple):
    """This is a model's copy. It holds no reference to the model, so that both can be freed."""

    fingerprint: Fingerprint
    replacements: dict[Variable, Variable]
    model: Model


_TWINS: "weakref.WeakKeyDictionary[BaseModel, dict[Rule, _Twin]]" = weakref.WeakKeyDictionary()


def twin_of(model: BaseModel, rule: Rule) -> BaseModel:
    """Return the model if the rule replaces nothing in it, or else its twin.

    Every call gives the same twin, brought up to date, so what was compiled for it is used again.
    """
    with GRAPH_WORK:
        twins = _TWINS.setdefault(model, {})
        twin = twins.get(rule)
        if twin is None or twin.fingerprint != fingerprint(model):
            if not (replacements := rule(model)):
                return model
            twin = twins[rule] = _Twin(fingerprint(model), replacements, Model(model=None))
        return filled(twin.model, model, twin.replacements)


def outputs_of(model: BaseModel) -> list[Variable]:
    """List the variables that all of a model's graph lies behind."""
    observed = (model.rvs_to_values[rv] for rv in model.observed_RVs)
    return [*model.basic_RVs, *model.deterministics, *model.potentials, *observed]


def filled(twin: Model, model: BaseModel, replacements: dict[Variable, Variable]) -> Model:
    """Make a twin match the model as it is now, but for the replacements."""

    def new[T](item: T) -> T:
        """Give the copy's form of a variable, and anything else as it is."""
        return replacements.get(item, item) if isinstance(item, Variable) else item

    # A method that is bound to the model would keep it alive.
    names = [name for name, value in vars(twin).items() if not callable(value)]
    found = {name: getattr(model, name) for name in names}
    for name in ("free_RVs", "observed_RVs", "deterministics", "potentials"):
        found[name] = [*map(new, found[name])]
    tables = ("rvs_to_values", "values_to_rvs", "rvs_to_transforms", "rvs_to_initial_values")
    for name in ("named_vars", *tables):
        found[name] = {new(key): new(value) for key, value in found[name].items()}
    for rv in model.free_RVs:
        if model.rvs_to_values[rv] in replacements:
            found["rvs_to_transforms"][new(rv)] = None
    vars(twin).update(found)
    return twin
