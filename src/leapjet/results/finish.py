"""The last stage of a fit: from its storage to the result that the user gets."""

import time
import warnings
from collections.abc import Iterator

import numpy as np
import xarray as xr

from leapjet.model.forward.evaluator import ForwardEvaluator
from leapjet.model.forward.stored import from_group
from leapjet.results import groups
from leapjet.results.storage import Storage
from leapjet.results.tree import numbers


def finish_result(storage: Storage) -> xr.DataTree:
    """Build the `DataTree`, add the log densities that were asked for, and give warnings."""
    layout = storage.layout
    fit = storage.to_datatree(_attrs(storage))
    for name in ("posterior", "warmup_posterior") if layout.hidden else ():
        if name in fit.children:
            fit[name] = _without(fit[name].to_dataset(), layout.hidden)
    for message in _incidents(storage):
        warnings.warn(message, stacklevel=6)
    target = layout.target
    model = target.graphs.model
    for group, recipe in {} if storage.interrupted else layout.log_densities.items():
        draws = from_group(fit.children["posterior"], ("chain", "draw"), model)
        evaluator = ForwardEvaluator(target.graphs, target.data, target.device, target.precision)
        arrays = evaluator.run(recipe, draws, np.random.SeedSequence(0))
        fit[group] = groups.pointwise(model, arrays, draws.coords, layout.labels.resized)
    record_postprocessing(fit, storage)
    return fit


def record_postprocessing(fit: xr.DataTree, storage: Storage) -> None:
    """Note in the result how long it has been since the last draw was made."""
    for group in ("posterior", "sample_stats"):
        fit[group].attrs["postprocessing_time"] = time.perf_counter() - storage.received_at


def _without(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    """Drop variables, with the dimensions that only they have."""
    rest = dataset.drop_vars(names)
    used = {"chain", "draw"}.union(*(variable.dims for variable in rest.data_vars.values()))
    return rest.drop_dims([dim for dim in rest.dims if dim not in used])


def _attrs(storage: Storage) -> dict[str, object]:
    config, status = storage.layout.config, storage.status
    warmup = storage.checkpoint.warmup if storage.checkpoint else None
    attrs = {
        "engine": config.engine,
        "device": ", ".join(map(str, config.devices)),
        "precision": config.precision.name,
        "metric_rank": len(warmup.parameters.low_rank.variances) if warmup else 0,
        "reparameterized": warmup.parameters.reparameterized if warmup else [],
        "kernel": warmup.parameters.kernel if warmup else "nuts",
        "optimizations": list(storage.layout.target.optimizations),
        "tuning_steps": status.tuning_steps,
        "tuning_gradients": status.tuning_gradients,
        "graph_time": storage.layout.graph_time,
        "compile_time": status.seconds.get("compiling", 0.0),
        "tuning_time": status.seconds.get("tuning", 0.0),
        "sampling_time": status.seconds.get("sampling", 0.0),
    }
    if 0 < (superchains := (warmup or config).superchains) < config.chains:
        attrs["superchains"] = superchains
    if config.device_reason:
        attrs["device_reason"] = config.device_reason
    if warmup and warmup.moved:
        attrs["moved_chains"] = numbers(0, config.chains)[list(warmup.moved)].tolist()
    return attrs


def _incidents(storage: Storage) -> Iterator[str]:
    layout = storage.layout
    if storage.faults:
        yield (
            f"The Deterministics are NaN in {sum(count for count, _ in storage.faults)} draws, "
            f"where a check failed: {storage.faults[0][1]}"
        )
    if moved := _attrs(storage).get("moved_chains"):
        yield (
            f"In warm-up, the chains numbered {moved} were caught in a region that holds under a "
            "thousandth of the mass of the others' region, and were moved to the others. The attr "
            "'moved_chains' records this. To keep every chain where it starts, give initvals."
        )
    if storage.shortfall:
        yield storage.shortfall
    if storage.interrupted:
        planned = "" if layout.config.target_ess else f" of {storage.length}"
        yield (
            f"Sampling was interrupted. The result holds the first "
            f"{min(storage.draws, storage.length)}{planned} draws of each chain, whose convergence "
            "is unchecked"
            f"{', and no log densities' if layout.log_densities else ''}."
        )
