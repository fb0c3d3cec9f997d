"""`sample`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from leapjet import arguments
from leapjet.devices import DeviceLike, resolve_device, usable_cores
from leapjet.engines import hosted
from leapjet.engines.fitting import Fitting
from leapjet.engines.run import Options, Outcome, Run
from leapjet.errors import ArgumentError, ModelError, brief
from leapjet.model.graphs import Graphs, resolve_model
from leapjet.model.outputs import chosen_names
from leapjet.precision import resolve_precision
from leapjet.predictive import log_densities
from leapjet.results import convergence, progress
from leapjet.results.tree import Labels, statistics_dataset

KEPT_DRAWS = 4000
# Chains on a GPU cost little, but much under 250 draws each they no longer show convergence.
GPU_CHAINS = 16
# A trajectory's points are numbered in 32 bits.
LARGEST_TREEDEPTH = 30
_IDATA_KEYS = (
    "coords",
    "dims",
    "include_transformed",
    "log_likelihood",
    "log_prior",
    "save_warmup",
)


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
        "cpu", "gpu" or a `jax.Device`. By default, JAX's default device.
    precision
        "auto" or "float64".
    metric
        "diag"; "low_rank", which also corrects the strongest correlations; or "auto", which
        corrects those that save more gradients than they cost.
    engine
        "leapjet"; or "numpyro" or "blackjax" for that library's NUTS and warm-up, of 1,000 draws
        by default, on leapjet's density.
    chain_method
        "parallel" (a thread for each chain; the default on a CPU), "vectorized" (all chains in one
        program; the default elsewhere) or "sequential".
    **kwargs
        The other arguments of `pm.sample`. One that cannot be honoured is refused by name.
    """
    started = time.perf_counter()
    graphs = Graphs(resolve_model(model))
    model, borrowed = graphs.model, arguments.read_borrowed(kwargs)
    if not model.free_RVs:
        raise ModelError(
            "The model has no free variable, so there is nothing to sample. Add a prior."
        )
    arguments.choice("engine", engine, ["leapjet", *hosted.ENGINES])
    extras = arguments.known_keys("idata_kwargs", idata_kwargs, _IDATA_KEYS)
    place, policy = resolve_device(device), resolve_precision(precision)
    nuts = {
        "target_accept": target_accept,
        "max_treedepth": max_treedepth,
        "chain_method": chain_method,
    }
    keep_warmup = bool(extras.get("save_warmup", not discard_tuned_samples))
    options = _options(draws, tune, chains, metric, nuts, keep_warmup, borrowed, place)
    discrete = [value.name for value in graphs.discrete]
    runner = Run if engine == "leapjet" else hosted.runner(engine, options, discrete)
    run_seed, output_seed = arguments.seed_sequence(random_seed).spawn(2)

    names = chosen_names(graphs, var_names)
    if extras.get("include_transformed"):
        names += [model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name in names]
    names = list(dict.fromkeys(names))
    fitting = Fitting(
        graphs,
        options,
        initvals=initvals,
        jitter=borrowed.jitter,
        names=names,
        device=place,
        precision=policy,
    )
    labels = Labels(model, extras.get("coords"), extras.get("dims"))
    labels.rehearse(fitting.outputs.forms)
    add_log_densities = log_densities(model, extras, names, place, precision)
    graph_time = time.perf_counter() - started

    with progress.display(bool(progressbar) and not borrowed.quiet) as report:
        outcome = fitting.run(run_seed, report, runner)

    sampled = time.perf_counter()
    fit = _tree(outcome, fitting, labels, output_seed)
    add_log_densities(fit)
    if compute_convergence_checks and not borrowed.quiet:
        convergence.warn(fit, model)
    attrs = {
        "engine": engine,
        "device": str(place),
        "precision": policy.name,
        "metric_rank": outcome.rank,
        "tuning_steps": outcome.tuning_steps,
        "tuning_gradients": outcome.tuning_gradients,
        "graph_time": graph_time,
        "compile_time": outcome.seconds["compiling"],
        "tuning_time": outcome.seconds["tuning"],
        "sampling_time": outcome.seconds["sampling"],
        "postprocessing_time": time.perf_counter() - sampled,
    }
    for group in ("posterior", "sample_stats"):
        fit[group].attrs.update(attrs)
    return fit


def _options(
    draws: Any,
    tune: Any,
    chains: Any,
    metric: Any,
    nuts: dict[str, Any],
    keep_warmup: bool,
    borrowed: arguments.Borrowed,
    device: jax.Device,
) -> Options:
    nuts = {name: value for name, value in nuts.items() if value is not None}
    if twice := sorted(nuts.keys() & borrowed.nuts.keys()):
        raise ArgumentError(f"{twice[0]} is given twice, once inside nuts=. Give it once.")
    nuts |= borrowed.nuts
    on_cpu = device.platform == "cpu"
    method = nuts.get("chain_method", "parallel" if on_cpu else "vectorized")
    arguments.choice("chain_method", method, ["parallel", "vectorized", "sequential"])
    if draws is None and chains is None and not on_cpu:
        draws, chains = KEPT_DRAWS // GPU_CHAINS, GPU_CHAINS
    chains = arguments.count("chains", 4 if chains is None else chains, 1)
    metric = arguments.choice("metric", metric, ["auto", "diag", "low_rank"])
    return Options(
        draws=arguments.count("draws", KEPT_DRAWS // 4 if draws is None else draws, 0, 2**30),
        tune=tune if tune is None else arguments.count("tune", tune, 0, 2**30 - 1),
        chains=chains,
        target_accept=arguments.probability(
            "target_accept", nuts.get("target_accept", Options.target_accept)
        ),
        max_treedepth=arguments.count(
            "max_treedepth", nuts.get("max_treedepth", Options.max_treedepth), 1, LARGEST_TREEDEPTH
        ),
        metric=borrowed.metric or metric if metric == "auto" else metric,
        vectorised=method == "vectorized",
        # More threads than cores let the system share them out, so that all chains end together.
        threads=1 if method == "sequential" else min(chains, borrowed.cores or 4 * usable_cores()),
        start_attempts=borrowed.start_attempts,
        keep_warmup=keep_warmup,
    )


def _tree(
    outcome: Outcome, fitting: Fitting, labels: Labels, seed: np.random.SeedSequence
) -> xr.DataTree:
    groups = {}
    records = {"": outcome.draws, "warmup_": outcome.warmup}
    for (prefix, record), words in zip(
        records.items(), seed.generate_state(4).reshape(2, 2), strict=True
    ):
        if record is not None:
            groups[f"{prefix}posterior"] = labels.dataset(
                fitting.outputs.of(record.position, record.latent, words)
            )
            groups[f"{prefix}sample_stats"] = statistics_dataset(record.statistics)
    return xr.DataTree.from_dict(groups | labels.data_groups())
