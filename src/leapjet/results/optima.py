"""The groups `fit` and `optimizer_result` of `find_MAP`, laid out as those of PyMC 6.5."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from scipy.optimize import LbfgsInvHessProduct


def entry_labels(model: BaseModel, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Name each entry of these value variables, by its coords if it has any, as "rate[a]"."""
    owners = {value.name: rv.name for value, rv in model.values_to_rvs.items()}
    labels = []
    for name, shape in shapes.items():
        dims = model.named_vars_to_dims.get(owners[name], ())
        coords = [*map(model.coords.get, dims if len(dims) == len(shape) else [None] * len(shape))]
        # A transform may leave fewer entries than the dimension has.
        axes = [c if c and len(c) == n else range(n) for c, n in zip(coords, shape, strict=True)]
        places = (",".join(map(str, place)) for place in itertools.product(*axes))
        labels += [f"{name}[{place}]" if shape else name for place in places]
    return labels


def fit_dataset(mode: np.ndarray, hessian: np.ndarray | None, labels: list[str]) -> xr.Dataset:
    """Give the mode as one vector and, if the loss's Hessian is known, the inverse of that."""
    found = xr.Dataset({"mean_vector": ("rows", mode)}, {"rows": labels})
    if hessian is not None:
        found["covariance_matrix"] = (("rows", "columns"), _inverse(hessian))
        found.coords["columns"] = labels
    return found


def result_dataset(result: Mapping[str, Any], method: str, labels: list[str]) -> xr.Dataset:
    """Give the optimiser's own account. That of basin hopping includes its best inner one."""
    fields = dict(result)
    fields = {**fields.pop("lowest_optimization_result", {}), **fields, "method": method}
    size, found = len(labels), xr.Dataset()
    for name, dims, array in (x for field in fields.items() for x in _arrays(*field)):
        dims = dims or [f"{name}_dim_{axis}" for axis in range(array.ndim)]
        if array.shape == (size, size) and dims[-1] != "variables":
            dims = ["variables", "variables_aux"]
        elif 0 < array.ndim < 3 and array.shape[-1] == size:
            dims[-1] = "variables"
        found[name] = dims, array
    return found.assign_coords(
        {dim: labels for dim in found.dims if str(dim).startswith("variables")}
    )


def _arrays(name: str, value: Any) -> Iterator[tuple[str, list[str], np.ndarray]]:
    if isinstance(value, LbfgsInvHessProduct):
        for part in ("sk", "yk"):
            yield f"{name}_{part}", ["lbfgs_corrections", "variables"], getattr(value, part)
    elif name == "message":
        yield name, [], np.asarray(str(value))
    elif isinstance(value, list | tuple) and len({*map(np.shape, value)}) > 1:
        for number, part in enumerate(value):
            yield from _arrays(f"{name}_{number}", part)
    elif value is not None:
        yield name, [], np.asarray(value)


def _inverse(hessian: np.ndarray) -> np.ndarray:
    """Invert with a unit diagonal, so that what counts as singular does not depend on the units."""
    diagonal = np.sqrt(np.abs(np.diag(hessian)))
    scales = np.outer(*[1 / np.where(diagonal > 0, diagonal, 1)] * 2)
    precisions, vectors = np.linalg.eigh((hessian + hessian.T) / 2 * scales)
    least = len(hessian) * np.finfo(float).eps
    if precisions[0] < least:
        warnings.warn(
            "The Hessian is not positive definite, so the point is a saddle or on a ridge, and "
            "`fit.covariance_matrix` is arbitrarily wide along it. Try jitter=True, or a prior.",
            stacklevel=5,
        )
    return vectors / np.maximum(precisions, least) @ vectors.T * scales
