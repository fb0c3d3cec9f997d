"""One fit, in three stages. The model's data is read in the first and last, not in `run`."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from leapjet.api.predictive import log_densities
from leapjet.config import Request
from leapjet.errors import ModelError
from leapjet.model import identity
from leapjet.model.graphs import Graphs
from leapjet.results import tuned
from leapjet.results.keeping import InMemory
from leapjet.results.tree import Labels
from leapjet.runners import external
from leapjet.runners.interface import Outcome, Status, between
from leapjet.runners.run import Run
from leapjet.target.fitting import Fitting
from leapjet.target.outputs import chosen_names


class Job:
    def __init__(
        self,
        model: BaseModel,
        request: Request,
        seed: np.random.SeedSequence,
        *,
        rehearse: bool = True,
    ) -> None:
        started = time.perf_counter()
        if not model.free_RVs:
            raise ModelError(
                "The model has no free variable, so there is nothing to sample. Add a prior."
            )
        graphs, extras, options = Graphs(model), request.extras, request.options
        self._model, self._request = model, request
        self._run_seed, self._output_seed = seed.spawn(2)
        self._hosted = request.engine != "leapjet" and external.runner(
            request.engine, options, [value.name for value in graphs.discrete]
        )
        names = chosen_names(graphs, request.var_names)
        if extras.get("include_transformed"):
            names += [model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name in names]
        device, *others = request.devices
        self.fitting = fitting = Fitting(
            graphs,
            options,
            initvals=request.initvals,
            jitter=request.jitter,
            names=list(dict.fromkeys(names)),
            device=device,
            precision=request.precision,
            other_devices=others,
        )
        self._earlier = (
            None if request.warm_start is None else tuned.read(request.warm_start, fitting.layout)
        )
        self._labels = Labels(model, extras.get("coords"), extras.get("dims"))
        if rehearse:
            self._labels.rehearse(fitting.outputs.forms)
        self._add_densities = log_densities(model, extras, names, device, request.precision)
        self._graph_time = time.perf_counter() - started

    def in_memory(self) -> InMemory:
        return InMemory(
            self.fitting.outputs, self._labels, self._request.options, self._output_seed
        )

    def stored(self, folder: Any, seeded: bool) -> Any:
        # Zarr takes a moment to import, which a fit without a store is spared.
        from leapjet.results.store import matching
        from leapjet.results.store.keeper import Stored

        request, options, fitting = self._request, self._request.options, self.fitting
        settings = {
            "tune": options.tune,
            "chains": options.chains,
            "target_accept": options.target_accept,
            "max_treedepth": options.max_treedepth,
            "metric": options.metric,
            "chain_method": "vectorized" if options.vectorised else "parallel",
            "discard_tuned_samples": not options.keep_warmup,
            "precision": request.precision.name,
            "var_names": list(fitting.outputs.forms),
            "jitter": request.jitter,
            "random_seed": self._run_seed.generate_state(4).tolist() if seeded else None,
            "initvals": _digest(request.initvals),
            "warm_start": self._earlier and identity.digest(*jax.tree.leaves(self._earlier)),
            "idata_kwargs": _digest([request.extras.get("coords"), request.extras.get("dims")]),
        }
        call = matching.describe(self._model, fitting.layout, settings)
        return Stored(
            fitting.outputs, self._labels, options, self._output_seed, folder, fitting.layout, call
        )

    def lowered(self, platform: str) -> Any:
        """The sampler's program, to be read."""
        fitting, options = self.fitting, replace(self._request.options, draws=1)
        keeper = InMemory(fitting.outputs, self._labels, options, self._output_seed)
        run = Run(fitting.problem, options, fitting.start, self._run_seed, lambda _: None, keeper)
        return run.lowered(platform)

    def run(self, keeper: Any, report: Callable[[Status], None], **choices: Any) -> Outcome:
        """`choices` go to `Run`. A `NoStart` is for `fitting.explain`."""
        engine = self._hosted or partial(Run, keeper=keeper, earlier=self._earlier, **choices)
        outcome = self.fitting.run(self._run_seed, report, engine)
        for record, tuning in ((outcome.warmup, True), (outcome.draws, False)):
            for start in range(0, record.statistics.shape[1] if record else 0, keeper.rows):
                keeper.keep(between(record, start, start + keeper.rows), tuning)  # type: ignore[arg-type]
        return outcome

    def result(self, keeper: Any, outcome: Outcome) -> xr.DataTree:
        request, started = self._request, time.perf_counter()
        keeper.warn_of_faults()
        attrs = {
            "engine": request.engine,
            "device": ", ".join(map(str, request.devices)),
            "precision": request.precision.name,
            "metric_rank": outcome.rank,
            "tuning_steps": outcome.tuning_steps,
            "tuning_gradients": outcome.tuning_gradients,
            "graph_time": self._graph_time,
            "compile_time": outcome.seconds["compiling"],
            "tuning_time": outcome.seconds["tuning"],
            "sampling_time": outcome.seconds["sampling"],
        }
        sampler = tuned.to_dataset(outcome.tuned, self.fitting.layout) if outcome.tuned else None
        fit = keeper.tree(attrs, sampler)
        if outcome.interrupted:
            left_out = any(map(request.extras.get, ("log_likelihood", "log_prior")))
            warnings.warn(
                f"Sampling was interrupted. The result holds the first {keeper.draws} of "
                f"{request.options.draws} draws of each chain, whose convergence is unchecked"
                f"{', and no log densities' if left_out else ''}.",
                stacklevel=4,
            )
        else:
            self._add_densities(fit)
        spent = outcome.seconds.get("keeping", 0) + time.perf_counter() - started
        for group in ("posterior", "sample_stats"):
            fit[group].attrs["postprocessing_time"] = spent
        return fit


def _digest(value: Any) -> str:
    """Of a user's nested dicts and lists of arrays, text and graphs."""
    if isinstance(value, dict):
        return identity.digest(
            sorted((getattr(k, "name", k), _digest(v)) for k, v in value.items())
        )
    if isinstance(value, list | tuple):
        return identity.digest(*map(_digest, value))
    if isinstance(value, Variable):
        return identity.graph_digest([value])
    array = np.asarray(value)
    return identity.digest(array if array.dtype.kind in "biuf" else array.tolist())
