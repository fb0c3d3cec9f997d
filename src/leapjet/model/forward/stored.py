"""Read earlier draws as checked arrays, from any form that PyMC's predictive functions take."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from pymc.backends.base import MultiTrace
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from leapjet.errors import ArgumentError, CallError, DataError, quoted
from leapjet.lowering.values import fits
from leapjet.model.data import ModelData


@dataclass(frozen=True)
class PosteriorDraws:
    """This gives access to earlier draws by name, and loads each variable only on demand."""

    shape: tuple[int, ...]
    """These are the lengths of the leading axes, which count draws."""
    names: Collection[str] = ()
    load: Callable[[str], np.ndarray] = np.asarray
    coords: dict[str, xr.DataArray] = field(default_factory=dict)
    """These are the labels of the leading axes, if they have any."""

    def array(self, variable: Variable) -> np.ndarray:
        """Load the draws of a variable, and check them against its shape and dtype."""
        name, declared = variable.name, variable.type.shape
        if name not in self.names:
            raise DataError(
                f"The draws lack '{name}', which is needed here; they hold {quoted(self.names)}.\n"
                "Pass the model that they come from, and keep the variable when sampling."
            )
        array = self.load(name)
        shape = array.shape[len(self.shape) :]
        if not fits(shape, declared):
            raise wrong_shape(name, shape, declared)
        if array.dtype.kind not in "biufc":
            raise DataError(f"The draws of '{name}' are of type {array.dtype}. Give numbers.")
        whole = np.dtype(variable.type.dtype).kind in "biu"
        if whole and array.dtype.kind == "f" and not (array == np.floor(array)).all():
            raise DataError(
                f"'{name}' takes whole numbers, but not all its draws are. Round or drop the rest."
            )
        return array


def wrong_shape(name: str, shape: tuple[int, ...], declared: tuple[int | None, ...]) -> DataError:
    """Make the error for draws whose shape is not the one that the model declares."""
    return DataError(
        f"Each draw of '{name}' has shape {shape}, but in the model its shape is "
        f"{str(declared).replace('None', 'any')}.\nPass the model and coords that the draws come "
        "from. sample_posterior_predictive can also draw it anew, with sample_vars."
    )


def check_dims(model: BaseModel, data: ModelData, name: str, shape: tuple[int, ...]) -> None:
    """Refuse a draw that does not have the present lengths of its variable's dims."""
    dims = model.named_vars_to_dims.get(name, ())
    lengths = tuple(_length(model.dim_lengths.get(dim), data) for dim in dims)
    if len(dims) == len(shape) and not fits(shape, lengths):
        raise wrong_shape(name, shape, lengths)


def _length(variable: Variable | None, data: ModelData) -> int | None:
    return int(data[variable]) if isinstance(variable, SharedVariable | Constant) else None


def group_of(draws: object, group: str | None, defaults: Sequence[str]) -> xr.Dataset | xr.DataTree:
    """Pick a result's named group, or its first among `defaults`. A lone group stays as it is."""
    if not isinstance(draws, xr.Dataset | xr.DataTree):
        raise CallError(f"Draws are passed as a DataTree or Dataset, not a {type(draws).__name__}.")
    if not (isinstance(draws, xr.DataTree) and draws.children):
        if group is not None:
            raise ArgumentError("group= needs a whole DataTree, not one group. Leave it out.")
        return draws
    wanted = defaults if group is None else [group]
    for name in wanted:
        if name in draws.children:
            return draws.children[name]
    raise ArgumentError(
        f"The DataTree has no group {' or '.join(map(repr, wanted))}, only "
        f"{quoted(draws.children)}. Pass the group that holds the draws."
    )


def from_group(
    group: xr.Dataset | xr.DataTree, sample_dims: Sequence[str], model: BaseModel
) -> PosteriorDraws:
    """Read the draws of an xarray group, in which `sample_dims` count the draws."""
    dataset = group.dataset if isinstance(group, xr.DataTree) else group
    if not sample_dims or any(dim not in dataset.dims for dim in sample_dims):
        raise ArgumentError(
            f"sample_dims is {list(sample_dims)}, but the draws have the dimensions "
            f"{quoted(dataset.dims)}. Name those that count draws."
        )

    def load(name: str) -> np.ndarray:
        variable = dataset.variables[name]
        if lacking := [dim for dim in sample_dims if dim not in variable.dims]:
            raise DataError(
                f"The draws of '{name}' lack the dimension {quoted(lacking)}. Add it with "
                "expand_dims, or leave it out of sample_dims."
            )
        own = [dim for dim in variable.dims if dim not in sample_dims]
        declared = model.named_vars_to_dims.get(name, ())
        if len(own) == len(declared) and set(own) == set(declared):
            own = list(declared)
        return variable.transpose(*sample_dims, *own).values

    shape = tuple(dataset.sizes[dim] for dim in sample_dims)
    coords = {dim: dataset[dim] for dim in sample_dims}
    return PosteriorDraws(shape, [*map(str, dataset.data_vars)], load, coords)


def from_points(trace: object) -> PosteriorDraws:
    """Read the draws of a `MultiTrace`, or of a list of dicts, which counts as one chain."""
    if isinstance(trace, MultiTrace):
        return PosteriorDraws(
            (trace.nchains, len(trace)),
            trace.varnames,
            lambda name: _stacked(name, trace.get_values(name, combine=False, squeeze=False)),
        )
    if not (isinstance(trace, list) and trace and all(isinstance(p, dict) for p in trace)):
        raise CallError(
            "trace takes a DataTree, a Dataset, a MultiTrace or a list of one or more dicts, "
            f"not this {type(trace).__name__}."
        )
    return PosteriorDraws(
        (1, len(trace)),
        list(trace[0]),
        lambda name: _stacked(name, [point.get(name) for point in trace])[None],
    )


def _stacked(name: str, parts: list[Any]) -> np.ndarray:
    if any(part is None or np.shape(part) != np.shape(parts[0]) for part in parts):
        raise DataError(f"Give '{name}' the same shape in every point and chain of the trace.")
    return np.stack(parts)
