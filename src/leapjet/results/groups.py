"""The groups that the predictive calls return, made by PyMC's own conversions."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, dict_to_dataset
from pymc.model.core import BaseModel

from leapjet.errors import ModelError, quoted
from leapjet.results.tree import library_attrs, tuple_coords

type NamedArrays = Mapping[str, np.ndarray]

PRIOR_KEYS = ("coords", "dims", "sample_dims", "save_warmup", "include_transformed")
PREDICTION_KEYS = ("coords", "dims", "sample_dims", "posterior_trace", "idata_orig", "inplace")


@contextmanager
def _storing(arrays: NamedArrays) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(
            f"The draws of {quoted(arrays)} could not be stored in a DataTree: {error}\n"
            "Make the dims and coords agree with the shapes: give pm.set_data the new coords, "
            "and an observed variable the dims or shape of its new data."
        ) from None


def _signed(tree: xr.DataTree, *groups: str) -> xr.DataTree:
    for group in groups:
        if group in tree.children:
            tree.children[group].attrs.update(library_attrs())
    return tree


def _labelled(model: BaseModel, options: dict[str, Any]) -> dict[str, Any]:
    coords = {**tuple_coords(model), **(options.get("coords") or {})}
    return options | {"model": model, "coords": coords}


def prior(model: BaseModel, arrays: NamedArrays, options: dict[str, Any]) -> xr.DataTree:
    """Make the result of `sample_prior_predictive`."""
    with _storing(arrays):
        tree = pm.to_inference_data(prior=arrays, **_labelled(model, options))
    return _signed(tree, "prior", "prior_predictive")


def posterior_predictive(
    model: BaseModel, arrays: NamedArrays, options: dict[str, Any], predictions: bool
) -> xr.DataTree:
    """Make the result of `sample_posterior_predictive`."""
    with _storing(arrays):
        if predictions:
            tree = pm.predictions_to_inference_data(arrays, **_labelled(model, options))
            return _signed(tree, "predictions")
        tree = pm.to_inference_data(posterior_predictive=arrays, **_labelled(model, options))
        return _signed(tree, "posterior_predictive")


def extended(fit: xr.DataTree, new: xr.DataTree) -> xr.DataTree:
    """Add the groups of `new` to `fit`, with a warning for those that they replace."""
    replaced = (fit.children.keys() & new.children.keys()) - {"observed_data", "constant_data"}
    if replaced:
        warnings.warn(
            f"The groups {quoted(sorted(replaced))} already exist in the DataTree and will be "
            "overwritten. To keep them, set extend_inferencedata=False.",
            stacklevel=4,
        )
    fit.update(new)
    return fit


def pointwise(
    model: BaseModel,
    arrays: NamedArrays,
    sample_coords: Mapping[str, Any],
    resized: NamedArrays | None = None,
) -> xr.Dataset:
    """Label one array for each draw. A density lacks the dims of its variable's support."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    with _storing(arrays):
        dataset = dict_to_dataset(
            arrays,
            coords={**coords, **tuple_coords(model), **(resized or {}), **sample_coords},
            dims=dims,
            sample_dims=list(sample_coords),
            skip_event_dims=True,
            check_conventions=False,
        )
    dataset.attrs.update(library_attrs())
    return dataset
