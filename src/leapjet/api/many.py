"""`sample_many`: one model fitted to many data sets."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import xarray as xr
from pymc.model.core import BaseModel
from rich.console import Console

from leapjet import arguments
from leapjet.backend.calls import public
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, CallError, LeapjetError, ModelError
from leapjet.many import local, remote
from leapjet.many.datasets import copied
from leapjet.many.fit import CheckedFit
from leapjet.model.graphs import ModelGraphs, resolve_model
from leapjet.results.tally import tally

_log = logging.getLogger("pymc.stats.convergence")
MOST_LISTED = 10


@public
def sample_many(
    model: BaseModel,
    datasets: Iterable[Mapping[str, Any]],
    *,
    executor: Any = None,
    random_seed: Any = None,
    **kwargs: Any,
) -> list[xr.DataTree | LeapjetError]:
    """Fit one model to each of many data sets.

    The model is left unchanged, and is compiled once for each set of shapes.

    Parameters
    ----------
    model
        The PyMC model. Whatever differs between the data sets must be a `pm.Data`.
    datasets
        One dict for each fit, from names of `pm.Data` to their values. Each is copied as it is
        given, so a generator may refill one array.
    executor
        A `dask.distributed` client or a `concurrent.futures.Executor` to run the fits on. By
        default they run in this process.
    random_seed
        A seed, as in `sample`. Each fit's seed follows from this and its position alone.
    **kwargs
        The other arguments of `sample`, except `store`.

    Returns
    -------
    list
        The result of each fit, in the order of `datasets`. A data set that cannot be fitted has
        its `LeapjetError` in its place, and a warning gives the positions.

    Raises
    ------
    LeapjetError
        If an argument cannot be used. The failure of a single fit is returned, not raised.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    >>> datasets = [{"seen": [0.9, 1.0, 1.1]}, {"seen": [6.9, 7.0, 7.1]}]
    >>> fits = lj.sample_many(model, datasets, random_seed=1, progressbar=False)
    >>> [round(float(fit.posterior["mean"].mean())) for fit in fits]
    [1, 7]
    """
    model = resolve_model(model)
    if isinstance(datasets, Mapping | str) or not isinstance(datasets, Iterable):
        raise CallError("datasets takes a list of dicts, each from pm.Data names to values.")
    if kwargs.pop("store", None) is not None:
        raise ArgumentError("A store holds one fit. Call sample(store=...) for each data set.")
    datasets = copied(datasets)
    # An executor's workers may have devices that this process lacks.
    local_arguments = kwargs if executor is None else kwargs | {"device": "cpu"}
    config = SampleConfig.from_arguments(**local_arguments)
    seeds = arguments.seed_sequence(random_seed).spawn(len(datasets))
    if executor is not None:
        outcomes = remote.fit_all(executor, model, datasets, seeds, kwargs)
    elif datasets:
        configs = [replace(config, seed=seed) for seed in seeds]
        outcomes = local.fit_all(ModelGraphs(model), datasets, configs)
    else:
        return []
    results = {}
    console = Console() if config.progress else None
    try:
        with tally("Sampling", len(datasets), console, "fits") as advance, closing(outcomes):
            for position, result in outcomes:
                results[position] = result
                advance(1)
    except KeyboardInterrupt:
        if not results:
            raise
    unfinished = ModelError("Sampling was interrupted before this fit had ended.")
    return _reported([results.get(position, unfinished) for position in range(len(datasets))])


def _reported(results: list[CheckedFit | Exception]) -> list[xr.DataTree | LeapjetError]:
    fits: list[xr.DataTree | LeapjetError] = []
    troubled = defaultdict(list)
    for position, result in enumerate(results):
        if isinstance(result, LeapjetError):
            fits.append(type(result)(f"Data set {position}: {result}"))
        elif isinstance(result, Exception):
            fits.append(ModelError(f"Data set {position}: {type(result).__name__}: {result}"))
        else:
            fits.append(result.result)
            for trouble in result.troubles:
                troubled[trouble].append(position)
    for trouble, positions in troubled.items():
        _log.warning(f"{len(positions)} of {len(fits)} fits have {trouble}: {_listed(positions)}.")
    if failed := [i for i, fit in enumerate(fits) if isinstance(fit, LeapjetError)]:
        warnings.warn(
            f"{len(failed)} of {len(fits)} data sets have no fit, and their places in the list "
            f"hold the errors: {_listed(failed)}.\n{fits[failed[0]]}",
            stacklevel=4,
        )
    return fits


def _listed(positions: list[int]) -> str:
    more = len(positions) - MOST_LISTED
    shown = ", ".join(map(str, positions[:MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
    return f"position{'s' * (len(positions) > 1)} {shown}"
