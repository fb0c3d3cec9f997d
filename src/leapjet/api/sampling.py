"""`sample`: the pipeline from a model to its posterior."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import xarray as xr
from pymc.model.core import BaseModel

from leapjet.backend.devices import DeviceLike
from leapjet.config import SampleConfig
from leapjet.errors import brief
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs, resolve_model
from leapjet.results import convergence, progress
from leapjet.results.finish import finish_result, record_postprocessing
from leapjet.results.layout import plan_result
from leapjet.results.opening import open_storage
from leapjet.results.warm_starts import read_warm_start
from leapjet.runners.loop import run_chains
from leapjet.target.build import build_target


@brief
def sample(
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int | None = None,
    model: BaseModel | None = None,
    random_seed: Any = None,
    target_accept: float | None = None,
    max_treedepth: int | None = None,
    var_names: Sequence[str] | None = None,
    initvals: Any = None,
    progressbar: bool | str = True,
    compute_convergence_checks: bool = True,
    discard_tuned_samples: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    precision: str = "auto",
    metric: str = "auto",
    engine: str = "leapjet",
    chain_method: str | None = None,
    store: str | os.PathLike[str] | None = None,
    warm_start: xr.DataTree | str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from the posterior of a PyMC model. Arguments that `pm.sample` has mean the same here.

    Parameters
    ----------
    draws, chains
        `draws` counts for each chain. With neither given, 4,000 draws are kept in all: 4 chains of
        1,000 on a CPU, 16 of 250 on a GPU. With one given, the other is 1,000 draws or 4 chains.
    tune
        Warm-up draws for each chain. By default warm-up ends when the metric has settled.
    target_accept, max_treedepth
        0.8 and 10 by default.
    device
        "cpu", "gpu", "mps", a `jax.Device`, or a list of devices to spread the chains over. By
        default, JAX's default device.
    precision
        "float64"; "float32"; "mixed", which works on rows in float32; or "auto", which is float64
        wherever the device has it. A precision that cannot serve the model raises an error.
    metric
        "diag"; "low_rank", which also corrects the strongest correlations; or "auto", which
        corrects those that save more gradients than they cost.
    engine
        "leapjet"; or "numpyro" or "blackjax" for that library's NUTS and warm-up, of 1,000 draws
        by default, on leapjet's density.
    chain_method
        "parallel" (a thread for each chain; the default on a CPU), "vectorized" (all chains in one
        program; the default elsewhere) or "sequential".
    store
        A folder to write the run to, as Zarr. The same call resumes it, and more draws extend it.
        The result is then read from there when it is used.
    warm_start
        An earlier result, or its path, whose positions, metric and step size to start from.
    **kwargs
        The other arguments of `pm.sample`. One that cannot be honoured is refused by name.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "kwargs")}
    graphs = ModelGraphs(resolve_model(model))
    config = SampleConfig.from_arguments(**given, **kwargs)
    target = build_target(graphs, ModelData(), config)
    start = read_warm_start(config.warm_start, target.coordinates)
    layout = plan_result(target, config)
    with open_storage(layout, start) as storage:
        blocks = run_chains(target, storage.checkpoint or start, config)
        with progress.display(config.progress) as report, storage.receiving(), closing(blocks):
            for block in blocks:
                storage.append(block)
                report(block.status)
        fit = finish_result(storage)
    if config.checks and not storage.interrupted:
        # The draws are safe by now, and Ctrl-C must not cost them.
        with suppress(KeyboardInterrupt):
            convergence.warn(fit, graphs)
        record_postprocessing(fit, storage)
    return fit
