"""The `sampler` group of a result: what a later fit needs for a warm start."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from leapjet.errors import ArgumentError, CallError, quoted
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.inference.warmup.parameters import AdaptedParameters, WarmStart
from leapjet.target.coordinates import Coordinates

_DIMS = {
    "position": ("chain", "coordinate"),
    "scales": ("chain", "coordinate"),
    "pooled": ("chain",),
    "step_sizes": ("chain",),
    "directions": ("direction", "coordinate"),
    "variances": ("direction",),
    "discrete": ("chain", "discrete_entry"),
    "stand_ins": ("stand_in_entry",),
}


def _unknowns(coordinates: Coordinates) -> dict[str, list[Any]]:
    return {
        name: ["continuous" if i < coordinates.n_continuous else "discrete", list(form.shape)]
        for i, (name, form) in enumerate(zip(coordinates.names, coordinates.forms, strict=True))
    }


def sampler_group(checkpoint: Checkpoint, coordinates: Coordinates) -> xr.Dataset:
    """Describe where the chains stand, and what their warm-up has learnt."""
    chains = len(checkpoint.position)
    discrete = [values.reshape(chains, -1) for values in checkpoint.discrete.values]
    parameters = checkpoint.warmup.parameters
    used = {name: parameters.sites[name][1:] for name in parameters.reparameterized}
    shapes = {name: [part.shape for part in parts] for name, parts in used.items()}
    arrays = parameters.arrays() | {
        "stand_ins": np.concatenate([[], *(p.ravel() for parts in used.values() for p in parts)]),
        "position": checkpoint.position,
        "discrete": np.hstack([np.zeros((chains, 0), int), *discrete]),
    }
    return xr.Dataset(
        # File formats differ on axes of length zero, so empty arrays are left out.
        {name: (dims, arrays[name]) for name, dims in _DIMS.items() if arrays[name].size},
        {"chain": np.arange(chains)},
        {"unknowns": json.dumps(_unknowns(coordinates)), "latents": json.dumps(shapes)},
    )


def read_warm_start(fit: Any, coordinates: Coordinates) -> WarmStart | None:
    """Read a result, or a Zarr store or NetCDF file at a path, in the order of `coordinates`."""
    if fit is None:
        return None
    if isinstance(fit, str | os.PathLike):
        path = Path(fit).expanduser()
        try:
            with xr.open_datatree(path, engine="zarr" if path.is_dir() else None) as opened:
                return read_warm_start(opened, coordinates)
        except ArgumentError:
            raise
        except (OSError, ValueError) as error:
            raise ArgumentError(f"warm_start='{fit}' cannot be read as a result: {error}") from None
    if not isinstance(fit, xr.DataTree):
        raise CallError(f"warm_start takes a result of leapjet.sample, not a {type(fit).__name__}.")
    if "sampler" not in fit.children or "unknowns" not in fit["sampler"].attrs:
        raise ArgumentError(
            "warm_start has no 'sampler' group, which leapjet's own engine writes at the end of "
            "warm-up. Pass the whole of such a result, or start from its draws with initvals."
        )
    group = fit["sampler"].to_dataset()
    unknowns = json.loads(group.attrs["unknowns"])
    _refuse_another_model(unknowns, _unknowns(coordinates))
    group = group if "chain" in group.dims else group.expand_dims("chain")
    for name in ("directions", "variances", "stand_ins"):
        if name in group and "chain" in group[name].dims:
            group[name] = group[name].isel(chain=0, drop=True)
    arrays = {
        name: group[name].values
        if name in group
        else np.zeros([group.sizes.get(d, 0) for d in dims])
        for name, dims in _DIMS.items()
    }
    arrays["pooled"] = arrays["pooled"].astype(bool)
    shapes = json.loads(group.attrs.get("latents", "{}"))
    ends = np.cumsum([0, *(math.prod(shape) for own in shapes.values() for shape in own)])
    is_finite = all(np.isfinite(values).all() for values in arrays.values())
    if not is_finite or ends[-1] != arrays["stand_ins"].size:
        raise ArgumentError("The 'sampler' group of warm_start is damaged. Leave warm_start out.")
    columns = _columns(unknowns)
    continuous = [columns[name] for name in coordinates.names[: coordinates.n_continuous]]
    order = np.concatenate([np.zeros(0, int), *(part.ravel() for part in continuous)])
    for name in ("position", "scales", "directions"):
        arrays[name] = arrays[name][:, order]
    discrete = tuple(
        arrays["discrete"][:, columns[n]] for n in coordinates.names[coordinates.n_continuous :]
    )
    parts = iter(np.split(arrays["stand_ins"], ends[1:]))
    sites = {
        name: GaussianSite(np.True_, *(next(parts).reshape(shape) for shape in own))
        for name, own in shapes.items()
    }
    parameters = AdaptedParameters.from_arrays(arrays)._replace(sites=sites)
    return WarmStart(arrays["position"], discrete, parameters)


def _columns(unknowns: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    """Find where each variable's entries lie. The same model may declare them in another order."""
    columns, used = {}, {"continuous": 0, "discrete": 0}
    for name, (kind, shape) in unknowns.items():
        columns[name] = used[kind] + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        used[kind] += columns[name].size
    return columns


def _refuse_another_model(then: dict[str, list[Any]], now: dict[str, list[Any]]) -> None:
    facts = [
        f"'{name}' is {then[name][0]} of shape {tuple(then[name][1])} there, but {kind} of shape "
        f"{tuple(shape)} here"
        for name, (kind, shape) in now.items()
        if then.get(name, [kind, shape]) != [kind, shape]
    ]
    if missing := [name for name in now if name not in then]:
        facts.append(f"it lacks {quoted(missing)}")
    if extra := [name for name in then if name not in now]:
        facts.append(f"it has {quoted(extra)}, which this model lacks")
    if facts:
        raise ArgumentError(
            f"warm_start is a fit of another model: {'; '.join(facts)}. Leave warm_start out."
        )
