"""The `DataTree`, laid out as `pm.sample`'s."""

from collections.abc import Callable, Hashable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from pymc.backends.arviz import (
    coords_and_dims_for_inferencedata,
    dict_to_dataset_drop_incompatible_coords,
    find_constants,
    find_observations,
)
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from leapjet.errors import ModelError, quoted
from leapjet.inference.draws import SampleStats
from leapjet.model.data import ModelData, shared_inputs
from leapjet.model.pipeline import Purpose, prepare

VERSION = version("leapjet")


def numbers(start: int, stop: int) -> np.ndarray:
    """Return the labels of chains or draws, from 0 or from 1 as ArviZ is set to count."""
    return np.arange(start, stop) + rcParams["data.index_origin"]


def tuple_coords(model: BaseModel) -> dict[str, np.ndarray]:
    """Return the labels of each `MultiIndex`. PyMC makes a table of them, which xarray refuses."""
    return {
        dim: np.fromiter(labels, object, len(labels))
        for dim, labels in model.coords.items()
        if labels and isinstance(labels[0], tuple)
    }


class Labels:
    """A model's dims and coords for one data set, with any that the user adds."""

    def __init__(
        self,
        model: BaseModel,
        data: ModelData,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Any] | None = None,
    ) -> None:
        own_coords, own_dims = coords_and_dims_for_inferencedata(model)
        lengths = {
            dim: int(data[length])
            for dim, length in model.dim_lengths.items()
            if length in data.overrides
        }
        self.resized = {
            dim: np.arange(lengths[dim])
            for dim, labels in own_coords.items()
            if lengths.get(dim, len(labels)) != len(labels)
        }
        """A dimension to which the data gives another length loses its labels."""
        self._coords = {**own_coords, **tuple_coords(model), **self.resized, **(coords or {})}
        self._dims = {**own_dims, **(dims or {})}
        self._model, self._data = model, data

    def dataset(
        self, arrays: Mapping[str, np.ndarray], sample_dims: tuple[str, ...] = ("chain", "draw")
    ) -> xr.Dataset:
        """Label arrays whose leading axes are `sample_dims`."""
        dataset = dict_to_dataset_drop_incompatible_coords(
            dict(arrays),
            dims=self._dims,
            coords=self._coords,
            sample_dims=list(sample_dims),
            check_conventions=False,
        )
        dataset.attrs.update(library_attrs())
        return dataset

    def data_groups(self) -> dict[str, xr.Dataset]:
        """Make the groups `observed_data` and `constant_data`, where the model has any."""
        model = self._model
        observed = self._replaced(find_observations(model), lambda n: model.rvs_to_values[model[n]])
        constant = self._replaced(find_constants(model), model.__getitem__)
        groups = {}
        if observed:
            # A copy, or a later change to the model's data in place would reach the result.
            groups["observed_data"] = self.dataset(
                {k: np.array(v) for k, v in observed.items()}, ()
            )
        if constant:
            dataset = self.dataset(constant, ())
            scalars = [f"{name}_dim_0" for name, value in constant.items() if np.ndim(value) == 0]
            groups["constant_data"] = dataset.squeeze(
                [d for d in scalars if d in dataset.dims], drop=True
            )
        return groups

    def fingerprint(self) -> Hashable:
        """Summarise the dims, the numbers of labels, and the shapes of the data."""
        coords = [(dim, np.asarray(own, object).shape) for dim, own in self._coords.items()]
        held = [
            self._data.overrides.get(variable, variable.get_value(borrow=True)).shape
            for variable in shared_inputs(self._model.data_vars)
        ]
        return repr((self._dims, coords, held))

    def rehearse(self, forms: Mapping[str, Any]) -> None:
        """Build a result of one draw, so that unusable names and coords fail before a run."""
        if taken := [name for name in ("chain", "draw") if name in forms]:
            raise ModelError(
                f"The result counts its draws along {quoted(taken)}. Rename the variable."
            )
        blank = {name: np.broadcast_to(0.0, (1, 1, *form.shape)) for name, form in forms.items()}
        try:
            xr.DataTree.from_dict({"posterior": self.dataset(blank), **self.data_groups()})
        except (ValueError, KeyError) as error:
            raise ModelError(
                f"The draws could not be stored in a DataTree: {error}\n"
                "Rename the variable, or make its dims and coords agree with its shape."
            ) from None

    def _replaced(
        self, arrays: dict[str, Any], variable_of: Callable[[str], Variable]
    ) -> dict[str, Any]:
        """Compute again those of the model's own arrays that depend on data which is replaced."""
        for name in arrays if self._data.overrides else ():
            variable = variable_of(name)
            if variable in self._data.overrides:
                arrays[name] = self._data[variable].astype(variable.dtype)
            elif not self._data.overrides.keys().isdisjoint(shared_inputs([variable])):
                (value,) = self._data.evaluate(prepare([], [variable], Purpose(thorough=False)))
                arrays[name] = value.astype(variable.dtype)
        return arrays


def library_attrs() -> dict[str, Any]:
    """Return the attrs that say when a group was made, and by what."""
    return {
        "created_at": datetime.now(UTC).isoformat(),
        "inference_library": "leapjet",
        "inference_library_version": VERSION,
    }


def statistics_dataset(packed: np.ndarray) -> xr.Dataset:
    """Make the group `sample_stats` from statistics of shape (chain, draw, statistic)."""
    chains, draws, _ = packed.shape
    stats = SampleStats(*np.moveaxis(packed, -1, 0)).typed()
    return xr.Dataset(
        {name: (("chain", "draw"), values) for name, values in stats.items()},
        {"chain": numbers(0, chains), "draw": numbers(0, draws)},
        {**library_attrs(), "sample_dims": ["chain", "draw"]},
    )
