"""`sample`: the pipeline from a model to its posterior."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr
from pymc.model.core import BaseModel

from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike, has_choice
from leapjet.config import SampleConfig
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs, resolve_model
from leapjet.results import convergence, progress
from leapjet.results.finish import finish_result, record_postprocessing
from leapjet.results.layout import plan_result
from leapjet.results.opening import continues_store, open_storage
from leapjet.results.stopping import Stopping
from leapjet.results.warm_starts import read_warm_start
from leapjet.runners.blas import blas_threads
from leapjet.runners.good_starts import with_good_starts
from leapjet.runners.loop import run_chains
from leapjet.runners.placement import faster
from leapjet.target.build import build_target
from leapjet.target.guard import guarded


@public
def sample(
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int | None = None,
    target_ess: float | None = None,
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
    reparameterize: bool = True,
    kernel: str = "auto",
    optimize: bool = True,
    engine: str = "leapjet",
    chain_method: str | None = None,
    store: str | os.PathLike[str] | None = None,
    warm_start: xr.DataTree | str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from the posterior of a PyMC model, in place of `pm.sample`.

    Continuous variables are sampled by the No-U-Turn sampler (NUTS), and discrete ones by Gibbs
    or Metropolis updates. The model is left unchanged.

    Parameters
    ----------
    draws
        The number of draws to keep from each chain, 1,000 by default. With `target_ess` it is the
        most that a chain may make.
    tune
        The number of warm-up draws of each chain. By default the warm-up ends by itself, when
        the chains agree and the mass matrix has settled.
    chains
        The number of chains: 4 by default, or one for each entry of a list of `initvals`. If
        neither `draws` nor `chains` is given, a GPU runs 16 chains of 250 draws.
    target_ess
        Draw until every entry of every free variable has this effective sample size (ESS) over
        all chains, in the bulk and in the tails, and an R-hat under 1.01. A run of under 4,000
        draws in all goes on to confirm that. A run that reaches its cap first ends with a warning.
        The cap is `draws`, or else 10,000 draws of each chain, or 25 draws in all for each
        effective one if that is more.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    random_seed
        An integer, a list of integers or a NumPy generator. The same seed gives the same draws
        on the same device and versions.
    target_accept
        The acceptance rate that the step size is adapted to, 0.8 by default. A higher rate gives
        smaller steps, which can remove divergences.
    max_treedepth
        The most times that a trajectory may double in length: 10 by default, and at most 30.
    var_names
        The free variables and Deterministics to keep. By default all are kept.
    initvals
        Starting values by name, as one dict or as a list with a dict for each chain. They
        replace the model's own. They are jittered unless you pass `init="adapt_diag"`.
    progressbar
        Whether to show the phase, the draws, the divergences, the step size and the time left.
    compute_convergence_checks
        Whether to warn of divergences, a high R-hat, a low effective sample size, chains in
        separate modes and discrete variables that never move.
    discard_tuned_samples
        If false, the result also holds the draws of the warm-up.
    idata_kwargs
        Options for the result. The keys may be "coords", "dims", "include_transformed",
        "log_likelihood", "log_prior" and "save_warmup".
    device
        "cpu", "gpu", "mps" (Apple's GPUs), a `jax.Device`, or a list of devices to spread the
        chains over. By default a GPU is taken if JAX has one and a step has enough work for it.
        The result's attr "device_reason" then says why it was or was not.
    precision
        "float64", "float32", or "mixed", which works on large arrays in float32. "auto" means
        float64 wherever the device has it. Deterministics are always computed in float64.
    metric
        The form of the mass matrix. "diag" learns a scale for each coordinate, and "low_rank"
        also corrects the strongest correlations. "auto" corrects those that save more gradients
        than they cost.
    reparameterize
        Whether the warm-up learns coordinates in which a hierarchical model has no funnel, be it
        written centred or not. The posterior is the same, and so are the variables of the result,
        whose attr "reparameterized" names those that were sampled in other coordinates. Only
        leapjet's own engine does this.
    kernel
        "auto" mixes NUTS with independence proposals, which need no gradient, if the model is
        costly and many rows make its posterior close to a normal one. Where NUTS is slow on
        coupled Gaussian effects, it goes over to a block update. Both are exact too. "nuts" is
        NUTS alone. The result's attr "kernel" is "nuts", "nuts+independence" or "block".
    optimize
        If false, the plain graph is sampled, without the passes for speed and the fused loop. The
        result's attr "optimizations" lists those that were used.
    engine
        "leapjet" is this library's sampler. "numpyro" and "blackjax" run that library's NUTS on
        leapjet's density, with its own warm-up of 1,000 draws by default.
    chain_method
        "parallel" gives each chain a thread, and is the default on a CPU. "vectorized" runs all
        chains in one program, and is the default elsewhere. "sequential" uses one thread.
    store
        A folder to write the run to, in Zarr format. The same call resumes the run, and a call
        with more draws extends it. The result reads its draws from there when they are used.
    warm_start
        An earlier result, or its path. The chains start from its positions, mass matrix and step
        size, which shortens the warm-up.
    **kwargs
        The other arguments of `pm.sample`, such as `cores`, `init` and `step=pm.NUTS(...)`, and
        those of nutpie and NumPyro, such as `maxdepth`. One that cannot be honoured, such as
        `callback`, is refused by name.

    Returns
    -------
    xarray.DataTree
        The groups `posterior`, `sample_stats`, `observed_data` and `constant_data`, as from
        `pm.sample`, and `sampler`, which serves a later `warm_start`. After Ctrl-C it holds the
        draws that all chains have made.

    Raises
    ------
    LeapjetError
        If an argument, the data or the store cannot be used; if no start has a finite density and
        gradient; if the model needs another sampler, as BART does; or if the precision would give
        a wrong posterior. The message names the cause and the way out.
    KeyboardInterrupt
        If you interrupt the run before it has a draw to return.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    ...     fit = lj.sample(random_seed=1, progressbar=False)
    >>> fit.posterior["mean"].shape
    (4, 1000)
    >>> round(float(fit.posterior["mean"].mean()))
    5
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "kwargs")}
    graphs = ModelGraphs(resolve_model(model))
    config = SampleConfig.from_arguments(**given, **kwargs)
    with blas_threads(config.blas_threads):
        if device is None and has_choice():
            on_cpu = SampleConfig.from_arguments(**given | {"device": "cpu"}, **kwargs)
            config = _placed(graphs, replace(on_cpu, seed=config.seed), config)
        return guarded(partial(_fit, graphs), config)


def _placed(graphs: ModelGraphs, on_cpu: SampleConfig, on_gpu: SampleConfig) -> SampleConfig:
    begun = [config for config in (on_cpu, on_gpu) if continues_store(config)]
    if len(begun) == 1:
        return replace(begun[0], device_reason="the store was begun there")
    return faster(graphs, on_cpu, on_gpu)


def _fit(graphs: ModelGraphs, config: SampleConfig) -> xr.DataTree:
    target = with_good_starts(build_target(graphs, ModelData(), config), config)
    start = read_warm_start(config.warm_start, target.coordinates)
    layout = plan_result(target, config)
    with open_storage(layout, start) as storage:
        blocks = run_chains(target, storage.checkpoint or start, config)
        stopping = Stopping(storage)
        display = progress.display(config.progress, note=stopping.note)
        with storage.receiving(), display as report, closing(blocks):
            for block in blocks:
                report(stopping.take(block))
                if stopping.has_ended:
                    break
        try:
            fit = finish_result(storage)
        except KeyboardInterrupt:
            storage.interrupted = True
            fit = finish_result(storage)
    if config.checks and not storage.interrupted:
        # The draws are safe by now, and Ctrl-C must not cost them.
        with suppress(KeyboardInterrupt):
            convergence.warn(fit, graphs, reparameterize=config.reparameterize)
        record_postprocessing(fit, storage)
    return fit
