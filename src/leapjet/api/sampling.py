"""`sample`."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from leapjet import arguments
from leapjet import config as requests
from leapjet.backend.devices import DeviceLike
from leapjet.errors import CallError, brief
from leapjet.model.graphs import resolve_model
from leapjet.pipeline.job import Job
from leapjet.results import convergence, progress
from leapjet.runners.interface import NoStart


@brief
def sample(
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int | None = None,
    model: Any = None,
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
    model = resolve_model(model)
    request = requests.read(
        draws=draws,
        tune=tune,
        chains=chains,
        target_accept=target_accept,
        max_treedepth=max_treedepth,
        var_names=var_names,
        initvals=initvals,
        progressbar=progressbar,
        compute_convergence_checks=compute_convergence_checks,
        discard_tuned_samples=discard_tuned_samples,
        idata_kwargs=idata_kwargs,
        device=device,
        precision=precision,
        metric=metric,
        engine=engine,
        chain_method=chain_method,
        warm_start=warm_start,
        **kwargs,
    )
    seed = arguments.seed_sequence(random_seed)
    with _folder(store, engine) as folder:
        job = Job(model, request, seed)
        keeper = job.stored(folder, random_seed is not None) if folder else job.in_memory()
        try:
            with progress.display(request.progress) as report:
                outcome = job.run(keeper, report)
        except NoStart as failure:
            raise job.fitting.explain(failure) from None
        fit = job.result(keeper, outcome)
    if request.checks and not outcome.interrupted:
        started = time.perf_counter()
        # The draws are safe by now, and Ctrl-C must not cost them.
        with contextlib.suppress(KeyboardInterrupt):
            convergence.warn(fit, model)
        for group in ("posterior", "sample_stats"):
            fit[group].attrs["postprocessing_time"] += time.perf_counter() - started
    return fit


def _folder(store: Any, engine: str) -> contextlib.AbstractContextManager[Any]:
    if store is None:
        return contextlib.nullcontext()
    if not isinstance(store, str | os.PathLike) or "://" in str(store) or not str(store):
        raise CallError(f"store takes the path of a folder on this machine, not {store!r}.")
    requests.refuse_on_other_engines(engine, "write to a store")
    from leapjet.results.store.folder import Folder

    return Folder(Path(store).expanduser().absolute()).held()
