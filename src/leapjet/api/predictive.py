"""Prior and posterior predictive draws, log likelihoods and Deterministics."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pymc.progress_bar import default_progress_theme
from pytensor.graph.basic import Variable
from rich.console import Console
from rich.theme import Theme

from leapjet import arguments
from leapjet.backend.devices import DeviceLike, resolve_device, with_float64
from leapjet.backend.precision import Precision, resolve_precision
from leapjet.errors import ArgumentError, brief, quoted
from leapjet.model.data import ModelData
from leapjet.model.data_checks import count_sources, refuse_fractions
from leapjet.model.forward import recipes, volatility
from leapjet.model.forward.evaluator import THINNING, ForwardEvaluator
from leapjet.model.forward.stored import PosteriorDraws, from_group, from_points, group_of
from leapjet.model.graphs import ModelGraphs, chosen_variables, resolve_model
from leapjet.results import groups
from leapjet.results.tally import tally

type Names = Iterable[str] | str | None

_log = logging.getLogger("leapjet")
_SAMPLE_DIMS = ("chain", "draw")
# Of these only `random_seed` can change a result, and it is honoured.
_COMPILE_KEYS = ("mode", "allow_input_downcast", "accept_inplace", "on_unused_input", "random_seed")
# Each call has streams of its own, so that one seed can serve a whole analysis. `sample` has 0, 1.
_PRIOR, _POSTERIOR, _POINTWISE = 2, 3, 4


@brief
def sample_prior_predictive(
    draws: int = 500,
    model: BaseModel | None = None,
    var_names: Names = None,
    random_seed: Any = None,
    return_inferencedata: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    *,
    progressbar: bool = True,
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | dict[str, np.ndarray]:
    """Draw from the prior and the prior predictive distribution, as `pm.sample_prior_predictive`.

    The result has the groups `prior` and `prior_predictive`, of one chain, and the model's data.
    `backend` has no effect; `device` and `precision` are as in `sample`.
    """
    call = _Call.of(model, device, precision, compile_kwargs, random_seed, _PRIOR, progressbar)
    model, stored = call.graphs.model, PosteriorDraws((arguments.count("draws", draws, 1),))
    options = arguments.idata_kwargs(idata_kwargs, groups.PRIOR_KEYS)
    outputs = _variables(model, "var_names", var_names)
    outputs = model.basic_RVs + model.deterministics if outputs is None else outputs
    _warn_of_potentials(model, "prior")
    recipe = recipes.drawing(call.graphs, outputs, set())
    _log.info("Sampling: [%s]", ", ".join(recipe.drawn))
    arrays = call.run(recipe, stored, "Sampling the prior", "Ask for fewer draws")
    return groups.prior(model, arrays, options) if return_inferencedata else arrays


@brief
def sample_posterior_predictive(
    trace: Any,
    model: BaseModel | None = None,
    *,
    var_names: Names = None,
    sample_vars: Names = None,
    freeze_vars: Names = None,
    sample_dims: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    progressbar_theme: Theme | None = default_progress_theme,
    return_inferencedata: bool = True,
    extend_inferencedata: bool = False,
    predictions: bool = False,
    idata_kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | dict[str, np.ndarray]:
    """Draw once for each draw of `trace`, as `pm.sample_posterior_predictive`.

    Parameters
    ----------
    trace
        A `DataTree`, one of its groups, a `MultiTrace` or a list of points, from any sampler.
    var_names
        What to return. By default `sample_vars`, or else the observed variables and the
        Deterministics that depend on them.
    sample_vars, freeze_vars
        What to draw again although the trace holds it, and what to keep although its inputs have
        changed. Otherwise a random variable is kept if the trace holds it, and a Deterministic if
        its inputs are unchanged too.
    predictions
        Store the draws in `predictions` in place of `posterior_predictive`.
    device, precision
        As in `sample`. `backend` has no effect.
    """
    theme = progressbar_theme
    call = _Call.of(
        model, device, precision, compile_kwargs, random_seed, _POSTERIOR, progressbar, theme
    )
    model, dims = call.graphs.model, _dims(sample_dims)
    allowed = groups.PREDICTION_KEYS if predictions else groups.PRIOR_KEYS
    options = {"sample_dims": dims} | arguments.idata_kwargs(idata_kwargs, allowed)
    if isinstance(trace, xr.DataTree | xr.Dataset):
        stored = from_group(group_of(trace, None, ["posterior"]), dims, model)
    else:
        stored = from_points(trace)
    random = model.basic_RVs + model.deterministics
    outputs, kept = volatility.plan(
        model,
        trace,
        stored,
        wanted=_variables(model, "var_names", var_names),
        resampled=_variables(model, "sample_vars", sample_vars, random),
        frozen=_variables(model, "freeze_vars", freeze_vars) or [],
    )
    _warn_of_potentials(model, "posterior")
    recipe = recipes.drawing(call.graphs, [v for v in outputs if v not in kept], kept)
    label = f"Sampling: [{', '.join(recipe.drawn)}]"
    _log.info("%s", label)
    arrays = call.run(recipe, stored, label, resizable=True)
    arrays |= {v.name: stored.array(v).copy() for v in outputs if v in kept}
    if not return_inferencedata:
        return arrays
    options["coords"] = {**stored.coords, **(options.get("coords") or {})}  # type: ignore[dict-item]
    new = groups.posterior_predictive(model, arrays, options, predictions) if arrays else None
    new = xr.DataTree() if new is None else new
    extend = extend_inferencedata and isinstance(trace, xr.DataTree)
    return groups.extended(trace, new) if extend else new


@brief
def compute_log_likelihood(
    idata: xr.DataTree,
    *,
    var_names: Names = None,
    extend_inferencedata: bool = True,
    model: BaseModel | None = None,
    sample_dims: Sequence[str] = _SAMPLE_DIMS,
    progressbar: bool = True,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | xr.Dataset:
    """The log likelihood of each observation at each draw, as `pm.compute_log_likelihood`.

    It is added to `idata` as the group `log_likelihood`, or with `extend_inferencedata=False`
    returned as a `Dataset`. `backend` has no effect; `device` and `precision` are as in `sample`.
    """
    call = _Call.of(model, device, precision, compile_kwargs, None, _POINTWISE, progressbar)
    if extend_inferencedata and not (isinstance(idata, xr.DataTree) and idata.children):
        raise ArgumentError(
            "Only a whole DataTree can take the log likelihood as a group. Pass one, or set "
            "extend_inferencedata=False."
        )
    observed = call.graphs.model.observed_RVs
    chosen = _variables(call.graphs.model, "var_names", var_names, observed)
    recipe = recipes.densities(call.graphs, observed if chosen is None else chosen)
    refuse_fractions(count_sources(call.graphs), ModelData())
    draws = from_group(group_of(idata, None, ["posterior"]), _dims(sample_dims), call.graphs.model)
    arrays = call.run(recipe, draws, "Log likelihood")
    dataset = groups.pointwise(call.graphs.model, arrays, draws.coords)
    if not extend_inferencedata:
        return dataset
    idata["log_likelihood"] = dataset
    return idata


@brief
def compute_deterministics(
    dataset: xr.Dataset | xr.DataTree,
    *,
    group: str | None = None,
    var_names: Names = None,
    model: BaseModel | None = None,
    sample_dims: Sequence[str] = _SAMPLE_DIMS,
    merge_dataset: bool = False,
    extend_dataset: bool = False,
    progressbar: bool = True,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.Dataset | xr.DataTree:
    """The model's Deterministics at each draw, as `pm.compute_deterministics`.

    Of a whole `DataTree` it reads `group`: by default `posterior`, or else `prior`. With
    `extend_dataset` it adds them there and returns `dataset`; otherwise it returns them alone.
    `backend` has no effect; `device` and `precision` are as in `sample`.
    """
    if merge_dataset and extend_dataset:
        raise ArgumentError("merge_dataset and extend_dataset cannot be combined. Use the latter.")
    if merge_dataset:
        message = "`merge_dataset` is deprecated in PyMC. Use `extend_dataset=True`."
        warnings.warn(message, FutureWarning, stacklevel=3)
    call = _Call.of(model, device, precision, compile_kwargs, None, _POINTWISE, progressbar)
    call = call.in_float64()
    model, source = call.graphs.model, group_of(dataset, group, ["posterior", "prior"])
    stored = from_group(source, _dims(sample_dims), model)
    outputs = _variables(model, "var_names", var_names, model.deterministics)
    outputs = model.deterministics if outputs is None else outputs
    recipe = recipes.drawing(call.graphs, outputs, set(model.free_RVs))
    new = groups.pointwise(model, call.run(recipe, stored, "Deterministics"), stored.coords)
    if extend_dataset:
        source.update(new)
        return dataset
    if merge_dataset:
        old = source.to_dataset() if isinstance(source, xr.DataTree) else source
        return xr.merge([old, new], compat="override")
    return new


@dataclass(frozen=True)
class _Call:
    """The arguments that all these calls have, checked."""

    graphs: ModelGraphs
    device: jax.Device
    precision: Precision
    seed: np.random.SeedSequence
    console: Console | None

    @classmethod
    def of(
        cls,
        model: Any,
        device: DeviceLike,
        precision: str | Precision,
        compile_kwargs: Mapping[str, Any] | None,
        random_seed: Any,
        stream: int,
        progressbar: bool,
        theme: Theme | None = default_progress_theme,
    ) -> "_Call":
        extras = arguments.known_keys("compile_kwargs", compile_kwargs, _COMPILE_KEYS)
        random_seed = extras.get("random_seed") if random_seed is None else random_seed
        return cls(
            ModelGraphs(resolve_model(model)),
            resolve_device(device),
            resolve_precision(precision, resolve_device(device).platform),
            arguments.seed_sequence(random_seed).spawn(stream + 1)[stream],
            Console(theme=theme) if progressbar else None,
        )

    def in_float64(self) -> "_Call":
        device, precision = with_float64(self.device, self.precision)
        return replace(self, device=device, precision=precision)

    def run(
        self,
        recipe: recipes.Recipe,
        draws: PosteriorDraws,
        label: str,
        fewer: str = THINNING,
        resizable: bool = False,
    ) -> dict[str, np.ndarray]:
        evaluator = ForwardEvaluator(self.graphs, ModelData(), self.device, self.precision)
        console = self.console if recipe.names else None
        with tally(label, math.prod(draws.shape), console) as advance:
            return evaluator.run(recipe, draws, self.seed, advance, fewer, resizable)


def _dims(sample_dims: Sequence[str] | None) -> list[str]:
    if sample_dims is None:
        return list(_SAMPLE_DIMS)
    return [sample_dims] if isinstance(sample_dims, str) else list(sample_dims)


def _variables(
    model: BaseModel, argument: str, names: Names, among: Sequence[Variable] | None = None
) -> list[Variable] | None:
    return None if names is None else chosen_variables(model, argument, names, among)


def _warn_of_potentials(model: BaseModel, kind: str) -> None:
    if model.potentials:
        warnings.warn(
            f"The effect of Potentials on other parameters is ignored during {kind} predictive "
            f"sampling, so the draws may be biased: {quoted(p.name for p in model.potentials)}.",
            stacklevel=4,
        )
