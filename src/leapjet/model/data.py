"""New values for a model's `pm.Data`, given by name, without changing the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from leapjet.errors import ArgumentError, CallError, DataError, quoted
from leapjet.lowering.inputs import checked


def read_overrides(model: BaseModel, data: Mapping[str, Any] | None) -> dict[Variable, Any]:
    """The value of each shared variable that `data` replaces, resized dimensions included."""
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise CallError(
            f"data takes a dict from pm.Data names to arrays, not a {type(data).__name__}."
        )
    containers = {v.name: v for v in model.data_vars if isinstance(v, SharedVariable)}
    overrides: dict[Variable, Any] = {}
    sized_by: dict[str, tuple[str, int]] = {}
    for key, value in data.items():
        name = getattr(key, "name", key)
        if name not in containers:
            raise ArgumentError(
                f"'{name}' is not a pm.Data of the model, which has {quoted(containers)}."
            )
        dims = model.named_vars_to_dims.get(name, ())
        if isinstance(value, xr.DataArray) and set(value.dims) == set(dims):
            value = value.transpose(*dims)
        overrides[containers[name]] = array = checked(containers[name], value)
        for dim, length in zip(dims, array.shape, strict=False):
            other, expected = sized_by.setdefault(dim, (name, length))
            if dim is not None and length != expected:
                raise DataError(
                    f"'{name}' has {length} entries along '{dim}', but '{other}' has {expected}. "
                    "Give them the same length."
                )
            if isinstance(model.dim_lengths.get(dim), SharedVariable):
                overrides[model.dim_lengths[dim]] = np.asarray(length)
    return overrides
