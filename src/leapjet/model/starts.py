"""Where chains start: PyMC's initial point, with the user's values and jitter."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType, as_xtensor

from leapjet.errors import ArgumentError, CallError, quoted
from leapjet.lowering.host import as_host
from leapjet.lowering.walk import Walk
from leapjet.model.graphs import Graphs, shared_value

type Point = dict[str, np.ndarray]


def start_graph(
    graphs: Graphs, jitter: bool, given: Mapping[Variable, Any] | None = None
) -> FunctionGraph:
    """The initial value of each of `graphs.unknowns`. Its inputs are data and RNGs."""
    model = graphs.model
    strategies = {**model.rvs_to_initial_values, **(given or {})}

    def build() -> tuple[FunctionGraph, Any]:
        values = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=strategies,
            jitter_rvs={model.values_to_rvs[value] for value in graphs.continuous}
            if jitter
            else set(),
            return_transformed=True,
        )
        by_unknown = dict(zip(model.value_vars, replace_rng_nodes(values), strict=True))
        graph = graphs.rewrite([], [by_unknown[value] for value in graphs.unknowns], thorough=False)
        return graph, strategies  # Which keeps alive the variables whose identity is in the key.

    key = ("start", jitter, *(_identity(strategies.get(rv)) for rv in model.free_RVs))
    return graphs.cached(key, build)[0]


def _identity(strategy: Any) -> Hashable:
    if strategy is None or isinstance(strategy, str | Variable):
        return strategy
    array = np.asarray(strategy)
    return array.shape, array.dtype, array.tobytes()


def draw_start(
    graphs: Graphs,
    graph: FunctionGraph,
    generator: np.random.Generator,
    overrides: Mapping[Variable, Any] | None = None,
) -> Point:
    """Evaluated on the host, so that finding a start compiles nothing."""
    names = [unknown.name for unknown in graphs.unknowns]
    return dict(zip(names, run_on_host(graph, [], overrides or {}, generator), strict=True))


def run_on_host(
    graph: FunctionGraph,
    values: Sequence[Any],
    overrides: Mapping[Variable, Any],
    generator: np.random.Generator,
) -> list[Any]:
    """`values` are the first inputs. The others are data, and RNGs that `generator` seeds."""
    shared = [
        np.random.default_rng(generator.integers(2**63))
        if isinstance(variable.type, RandomType)
        else as_host(variable, shared_value(variable, overrides))
        for variable in graph.inputs[len(values) :]
    ]
    return Walk().run(graph, [*values, *shared])


def read_initvals(graphs: Graphs, initvals: Any) -> dict[Variable, Any]:
    """One chain's `initvals` as a strategy for each variable, on its constrained scale."""
    if initvals is None:
        return {}
    if not isinstance(initvals, Mapping):
        raise CallError(
            "initvals takes a dict, or a list with one for each chain, not "
            f"{type(initvals).__name__}."
        )
    model, given = graphs.model, {}
    by_name = {rv.name: (rv, False) for rv in model.free_RVs}
    by_name = {
        value.name: (model.values_to_rvs[value], True) for value in graphs.unknowns
    } | by_name
    for key, value in initvals.items():
        name: Any = getattr(key, "name", key)
        if name not in by_name:
            raise ArgumentError(
                f"initvals names '{name}', which is not a free variable of the model. "
                f"Those are {quoted(rv.name for rv in model.free_RVs)}."
            )
        rv, transformed = by_name[name]
        if isinstance(value, str) and value not in ("prior", "support_point"):
            raise ArgumentError(
                f"initvals['{name}'] is {value!r}. Use numbers, 'prior' or 'support_point'."
            )
        if not (value is None or isinstance(value, str | Variable)):
            value = _checked(name, value, _shape(graphs, rv, transformed), rv.type.dtype)
        if transformed and not (value is None or isinstance(value, str)):
            value = pt.as_tensor(value)
            if isinstance(rv.type, XTensorType):
                value = as_xtensor(value, dims=model.rvs_to_values[rv].type.dims)
            value = model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs)
        given[rv] = value
    return given


def _shape(graphs: Graphs, rv: Variable, transformed: bool) -> tuple[int, ...]:
    point = draw_start(graphs, start_graph(graphs, jitter=False), np.random.default_rng(0))
    if transformed:
        return point[graphs.model.rvs_to_values[rv].name].shape
    return evaluate(graphs.constrained((rv.name,)), point)[0].shape


def evaluate(graph: FunctionGraph, point: Point) -> list[np.ndarray]:
    """A graph of the unknowns at one point, on the host."""
    return run_on_host(graph, [*point.values()], {}, np.random.default_rng(0))


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    try:
        array = np.ma.filled(np.ma.asarray(np.asanyarray(value), float), np.nan)
    except (TypeError, ValueError):
        raise ArgumentError(f"initvals['{name}'] is not an array of numbers: {value!r}.") from None
    if array.shape not in ((), shape):
        raise ArgumentError(
            f"initvals['{name}'] has shape {array.shape}, but '{name}' has shape {shape}. "
            "Give that shape, or one number; for each chain's own start, give a list of dicts."
        )
    whole = np.dtype(dtype).kind != "f"
    if not np.isfinite(array).all() or (whole and (array != array.round()).any()):
        kind = "whole" if whole else "finite"
        raise ArgumentError(f"initvals['{name}'] must hold {kind} numbers, but holds {value!r}.")
    return np.broadcast_to(array, shape).astype(dtype)
