"""Decide by PyMC's own analysis what a posterior predictive call returns, redraws and keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pymc.sampling.forward import observed_dependent_deterministics
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.upstream import pymc as upstream
from leapjet.errors import ArgumentError, quoted
from leapjet.model.forward.stored import PosteriorDraws, group_of


def plan(
    model: BaseModel,
    trace: object,
    stored: PosteriorDraws,
    *,
    wanted: list[Variable] | None,
    resampled: list[Variable] | None,
    frozen: list[Variable],
) -> tuple[list[Variable], set[Variable]]:
    """Select the outputs and the kept variables as `pm.sample_posterior_predictive` would.

    The kept variables are not drawn again, but take their values from the stored draws.
    `wanted`, `resampled` and `frozen` are its `var_names`, `sample_vars` and `freeze_vars`.
    """
    outputs = resampled if wanted is None else wanted
    outputs = _observed(model, trace) if outputs is None else outputs
    rvs, volatile = set(model.basic_RVs), set(resampled or ())
    present = [v for v in model.free_RVs + model.deterministics if v.name in stored.names]
    _check_choices(present, volatile, frozen)
    implicit = [v for v in present if v in rvs and v not in volatile and v not in frozen]
    if not outputs:
        return [], set()
    data, coords = _fitted_to(trace)
    coords = {dim: _comparable(labels, model.coords.get(dim)) for dim, labels in coords.items()}
    constants = upstream.forward_step("build_constant_data")(data, coords, model)
    changing = upstream.forward_step("compute_volatile_vars")(
        FunctionGraph(outputs=[*outputs, *implicit], clone=False),
        vars_in_trace=set(present),
        rvs=rvs,
        constant_data=constants,
        volatile_vars=volatile,
        freeze_vars={*frozen, *implicit},
    )
    upstream.forward_step("maybe_warn_implicit_freeze")(
        auto_frozen=implicit,
        volatile_closure=changing,
        volatile_vars=volatile,
        rv_set=rvs,
        vars_in_trace_set=set(present),
        constant_data=constants,
        model=model,
        trace_coords=coords,
    )
    return outputs, set(present) - changing


def _check_choices(
    present: Sequence[Variable], resampled: set[Variable], frozen: Sequence[Variable]
) -> None:
    if absent := [v.name for v in frozen if v not in present]:
        raise ArgumentError(
            f"freeze_vars holds {quoted(absent)}, of which the trace has no draws to keep. "
            "Leave it out, or keep the variable when sampling."
        )
    if both := [v.name for v in frozen if v in resampled]:
        raise ArgumentError(f"{quoted(both)} is in both sample_vars and freeze_vars. Choose one.")


def _observed(model: BaseModel, trace: object) -> list[Variable]:
    """List what is observed now or was in the fit, and the Deterministics computed from it."""
    seen = trace.children.get("observed_data", ()) if isinstance(trace, xr.DataTree) else ()
    earlier = [model[name] for name in seen if name in model]
    following = observed_dependent_deterministics(model, earlier)
    return list(dict.fromkeys([*model.observed_RVs, *earlier, *following]))


def _fitted_to(trace: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Find the data and coords that the draws were made with, as far as the trace records them."""
    data: dict[str, Any] = {}
    coords: dict[str, Any] = {}
    if isinstance(trace, xr.DataTree) and "constant_data" in trace.children:
        constant = trace.children["constant_data"].dataset
        data = {str(name): constant.variables[name].values for name in constant.data_vars}
        coords = _coords(constant)
    if isinstance(trace, xr.DataTree | xr.Dataset):
        coords |= _coords(group_of(trace, None, ["posterior"]))
    return data, coords


def _comparable(then: Any, now: Any) -> Any:
    """Adapt stored labels to PyMC's comparison, where tuples are rows. A file has them as text."""
    if not now or not isinstance(now[0], tuple):
        return then
    alike = [*map(str, then)] == [*map(str, now)] or then.tolist() == [*now]
    return np.asarray(now) if alike else np.full((len(then), 1), None)


def _coords(group: xr.Dataset | xr.DataTree) -> dict[str, Any]:
    coords = group.coords.variables
    return {str(name): variable.values for name, variable in coords.items() if variable.ndim}
