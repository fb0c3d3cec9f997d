"""The user's `initvals`, checked against the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.xtensor.type import XTensorType, as_xtensor

from leapjet.errors import ArgumentError, CallError, quoted
from leapjet.lowering.inputs import HOLDS_TIMES, holds_times
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import default_point


def for_each_chain(
    graphs: ModelGraphs, data: ModelData, initvals: Any, chains: int
) -> list[dict[Variable, Any]]:
    """Read `initvals`, which holds one dict for all chains or a list with one for each."""
    if not isinstance(initvals, list | tuple):
        return [_read(graphs, data, initvals)] * chains
    if len(initvals) != chains:
        raise ArgumentError(
            f"initvals has {len(initvals)} entries for {chains} chains. Give one for each "
            f"chain, a single dict, or chains={len(initvals)}."
        )
    return [_read(graphs, data, each) for each in initvals]


def _read(graphs: ModelGraphs, data: ModelData, initvals: Any) -> dict[Variable, Any]:
    """Turn one chain's `initvals` into a strategy for each variable, on its constrained scale."""
    if initvals is None:
        return {}
    if not isinstance(initvals, Mapping):
        raise CallError(
            "initvals takes a dict, or a list with one for each chain, not "
            f"{type(initvals).__name__}."
        )
    model = graphs.model
    given = {}
    by_name = {value.name: model.values_to_rvs[value] for value in graphs.value_vars}
    by_name |= {rv.name: rv for rv in model.free_RVs}
    named: dict[Any, Any] = {getattr(key, "name", key): value for key, value in initvals.items()}
    if {by_name[name] for name in named if name in by_name} == set(model.free_RVs):
        # A whole point, such as a mode or a draw, comes with its Deterministics.
        for deterministic in model.deterministics:
            named.pop(deterministic.name, None)
    for name, value in named.items():
        if name not in by_name:
            raise ArgumentError(
                f"initvals names '{name}', which is not a free variable of the model. "
                f"Those are {quoted(rv.name for rv in model.free_RVs)}."
            )
        rv = by_name[name]
        transformed = name != rv.name
        if isinstance(value, str) and value not in ("prior", "support_point"):
            raise ArgumentError(
                f"initvals['{name}'] is {value!r}. Use numbers, 'prior' or 'support_point'."
            )
        if not (value is None or isinstance(value, str | Variable)):
            value = _checked(name, value, _shape(graphs, data, rv, transformed), rv.type.dtype)
        if transformed and not (value is None or isinstance(value, str)):
            value = pt.as_tensor(value)
            if isinstance(rv.type, XTensorType):
                value = as_xtensor(value, dims=model.rvs_to_values[rv].type.dims)
            value = model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs)
        given[rv] = value
    return given


def _shape(
    graphs: ModelGraphs, data: ModelData, rv: Variable, transformed: bool
) -> tuple[int, ...]:
    point = default_point(graphs, data)
    if transformed:
        return point[graphs.model.rvs_to_values[rv].name].shape
    return data.evaluate(graphs.constrained((rv.name,)), point.values())[0].shape


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    try:
        given = np.asanyarray(value)
        array = given if holds_times(given) else np.ma.filled(np.ma.asarray(given, float), np.nan)
    except (TypeError, ValueError):
        raise ArgumentError(f"initvals['{name}'] is not an array of numbers: {value!r}.") from None
    if holds_times(array):
        raise ArgumentError(f"initvals['{name}'] {HOLDS_TIMES}")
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
