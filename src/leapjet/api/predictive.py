"""Prior and posterior predictive draws, log likelihoods and Deterministics."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pymc.model.core import BaseModel
from pymc.progress_bar import default_progress_theme
from pytensor.graph.basic import Variable
from rich.console import Console
from rich.theme import Theme

from leapjet import arguments
from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike, resolve_device, with_float64
from leapjet.backend.precision import Precision, resolve_precision
from leapjet.errors import ArgumentError, quoted
from leapjet.model.data import ModelData
from leapjet.model.data_checks import count_sources, refuse_fractions
from leapjet.model.forward import recipes, volatility
from leapjet.model.forward.evaluator import THINNING, ForwardEvaluator
from leapjet.model.forward.stored import PosteriorDraws, from_group, from_points, group_of
from leapjet.model.graphs import ModelGraphs, chosen_variables, resolve_model
from leapjet.results import groups
from leapjet.results.tally import tally
from leapjet.runners.blas import blas_threads

type Names = Iterable[str] | str | None

_log = logging.getLogger("leapjet")
_SAMPLE_DIMS = ("chain", "draw")
_INVALID = ("raise", "mask")
# Of these only `random_seed` can change a result, and it is honoured.
_COMPILE_KEYS = ("mode", "allow_input_downcast", "accept_inplace", "on_unused_input", "random_seed")
# Each call has streams of its own, so that one seed can serve a whole analysis. `sample` has 0, 1.
_PRIOR, _POSTERIOR, _POINTWISE = 2, 3, 4


@public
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
    invalid: str = "raise",
    blas_cores: int | str | None = "auto",
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | dict[str, np.ndarray]:
    """Draw parameters from the prior, and data from the model given those parameters.

    This takes the place of `pm.sample_prior_predictive`. Potentials are ignored, with a warning.

    Parameters
    ----------
    draws
        The number of draws.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    var_names
        The variables to draw. By default these are all random variables and Deterministics.
    random_seed
        An integer, a list of integers or a NumPy generator, which makes the draws repeatable.
    return_inferencedata
        If false, the result is a dict of arrays.
    idata_kwargs
        Options for the result, such as "coords" and "dims".
    backend, compile_kwargs
        These are accepted for PyMC's sake. Neither a back end nor a `mode` has any effect.
    progressbar
        Whether to show the progress.
    invalid
        What to do where a draw meets an invalid parameter, such as a negative scale. "raise"
        raises an error. "mask" gives NaN for those entries and for what is computed from them,
        and counts them in a warning. A variable of integers that gets a NaN becomes one of floats.
    blas_cores
        The threads that BLAS may use. By default it has one, and None sets no limit.
    device, precision
        Where to compute, and in which precision, as in `sample`.

    Returns
    -------
    xarray.DataTree or dict
        The groups `prior` and `prior_predictive`, of one chain, and the model's data.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, if a prior is improper, if a draw meets an invalid
        parameter and `invalid` is "raise", or if the result would not fit in memory.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    ...     prior = lj.sample_prior_predictive(200, random_seed=1, progressbar=False)
    >>> prior.prior_predictive["y"].shape
    (1, 200, 3)
    """
    call = _Call(
        model,
        device,
        precision,
        blas_cores,
        compile_kwargs,
        random_seed,
        _PRIOR,
        progressbar,
        whole=False,
    )
    arguments.choice("invalid", invalid, _INVALID)
    model, stored = call.graphs.model, PosteriorDraws((arguments.count("draws", draws, 1),))
    options = arguments.idata_kwargs(idata_kwargs, groups.PRIOR_KEYS)
    outputs = _variables(model, "var_names", var_names)
    outputs = model.basic_RVs + model.deterministics if outputs is None else outputs
    _warn_of_potentials(model, "prior")
    recipe = recipes.drawing(call.graphs, outputs, set())
    _log.info("Sampling: [%s]", ", ".join(recipe.drawn))
    arrays = call.run(recipe, stored, "Sampling the prior", "Ask for fewer draws", invalid=invalid)
    return groups.prior(model, arrays, options) if return_inferencedata else arrays


@public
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
    invalid: str = "raise",
    blas_cores: int | str | None = "auto",
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | dict[str, np.ndarray]:
    """Simulate data from the model, once for each draw of the posterior.

    This takes the place of `pm.sample_posterior_predictive`. A random variable that the trace
    holds is kept, and any other is drawn. To predict for new data, call `pm.set_data` first.

    Parameters
    ----------
    trace
        The posterior draws, from any sampler: a `DataTree`, one of its groups, a `MultiTrace` or
        a list of points.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    var_names
        The variables to return. By default these are `sample_vars`, or else the observed
        variables and the Deterministics that depend on them.
    sample_vars
        The variables to draw or compute again although the trace holds them.
    freeze_vars
        The variables to keep from the trace although their inputs have changed.
    sample_dims
        The dimensions that number the draws. They are "chain" and "draw" by default.
    random_seed
        An integer, a list of integers or a NumPy generator, which makes the draws repeatable.
    progressbar, progressbar_theme
        Whether to show the progress, and in which `rich` theme.
    return_inferencedata
        If false, the result is a dict of arrays.
    extend_inferencedata
        If true, the new groups are added to `trace`, which is then returned.
    predictions
        If true, the draws go to the group `predictions` in place of `posterior_predictive`.
    idata_kwargs
        Options for the result, such as "coords" and "dims".
    backend, compile_kwargs
        These are accepted for PyMC's sake. Neither a back end nor a `mode` has any effect.
    invalid
        What to do where a draw meets an invalid parameter, such as a negative scale. "raise"
        raises an error. "mask" gives NaN for those entries and for what is computed from them,
        and counts them in a warning. A variable of integers that gets a NaN becomes one of floats.
    blas_cores
        The threads that BLAS may use. By default it has one, and None sets no limit.
    device, precision
        Where to compute, and in which precision, as in `sample`.

    Returns
    -------
    xarray.DataTree or dict
        The group `posterior_predictive` or `predictions`, and the model's data.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, if a variable of the trace has the wrong shape, if a draw
        meets an invalid parameter and `invalid` is "raise", or if the result would not fit in
        memory.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    ...     fit = lj.sample(random_seed=1, progressbar=False)
    ...     new = lj.sample_posterior_predictive(fit, random_seed=1, progressbar=False)
    >>> new.posterior_predictive["y"].shape
    (4, 1000, 3)
    """
    # The draws of pm.fit belong to batches of a pm.Minibatch, and leapjet's to its whole data.
    is_tree = isinstance(trace, xr.DataTree | xr.Dataset)
    source = (
        group_of(trace, None, ["posterior"]).attrs.get("inference_library") if is_tree else None
    )
    call = _Call(
        model,
        device,
        precision,
        blas_cores,
        compile_kwargs,
        random_seed,
        _POSTERIOR,
        progressbar,
        progressbar_theme,
        whole=source == "leapjet",
    )
    arguments.choice("invalid", invalid, _INVALID)
    model, dims = call.graphs.model, _dims(sample_dims)
    allowed = groups.PREDICTION_KEYS if predictions else groups.PRIOR_KEYS
    options = {"sample_dims": dims} | arguments.idata_kwargs(idata_kwargs, allowed)
    if is_tree:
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
    arrays = call.run(recipe, stored, label, resizable=True, invalid=invalid)
    arrays |= {v.name: stored.array(v).copy() for v in outputs if v in kept}
    if not return_inferencedata:
        return arrays
    options["coords"] = {**stored.coords, **(options.get("coords") or {})}  # type: ignore[dict-item]
    new = groups.posterior_predictive(model, arrays, options, predictions) if arrays else None
    new = xr.DataTree() if new is None else new
    extend = extend_inferencedata and isinstance(trace, xr.DataTree)
    return groups.extended(trace, new) if extend else new


@public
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
    blas_cores: int | str | None = "auto",
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.DataTree | xr.Dataset:
    """Compute the log likelihood of each observation at each draw of the posterior.

    This takes the place of `pm.compute_log_likelihood`. `az.loo` and `az.compare` need it.

    Parameters
    ----------
    idata
        A result with a `posterior` group, from any sampler.
    var_names
        The observed variables to compute it for. By default these are all of them.
    extend_inferencedata
        Whether to add the values to `idata`, as the group `log_likelihood`.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    sample_dims
        The dimensions that number the draws. They are "chain" and "draw" by default.
    progressbar
        Whether to show the progress.
    backend, compile_kwargs
        These are accepted for PyMC's sake. Neither a back end nor a `mode` has any effect.
    blas_cores
        The threads that BLAS may use. By default it has one, and None sets no limit.
    device, precision
        Where to compute, and in which precision, as in `sample`.

    Returns
    -------
    xarray.DataTree or xarray.Dataset
        `idata` with its new group, or the values alone if `extend_inferencedata` is false.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, if a variable that is needed is missing from the draws or
        has the wrong shape, if counts hold fractions, or if the result would not fit in memory.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    ...     fit = lj.sample(random_seed=1, progressbar=False)
    ...     fit = lj.compute_log_likelihood(fit, progressbar=False)
    >>> fit.log_likelihood["y"].shape
    (4, 1000, 3)
    """
    call = _Call(
        model, device, precision, blas_cores, compile_kwargs, None, _POINTWISE, progressbar
    )
    if extend_inferencedata and not (isinstance(idata, xr.DataTree) and idata.children):
        raise ArgumentError(
            "Only a whole DataTree can take the log likelihood as a group. Pass one, or set "
            "extend_inferencedata=False."
        )
    observed = call.graphs.model.observed_RVs
    chosen = _variables(call.graphs.model, "var_names", var_names, observed)
    recipe = recipes.densities(call.graphs, observed if chosen is None else chosen)
    call.refuse_fractions(observed if chosen is None else chosen, observed=True)
    draws = from_group(group_of(idata, None, ["posterior"]), _dims(sample_dims), call.graphs.model)
    arrays = call.run(recipe, draws, "Log likelihood")
    dataset = groups.pointwise(call.graphs.model, arrays, draws.coords)
    if not extend_inferencedata:
        return dataset
    idata["log_likelihood"] = dataset
    return idata


@public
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
    blas_cores: int | str | None = "auto",
    device: DeviceLike = None,
    precision: str = "auto",
) -> xr.Dataset | xr.DataTree:
    """Compute the model's Deterministics at each draw.

    This takes the place of `pm.compute_deterministics`. It serves for a Deterministic that was
    left out of a fit, or added to the model afterwards.

    Parameters
    ----------
    dataset
        The draws of the free variables: a whole `DataTree`, or one of its groups.
    group
        The group of a whole `DataTree` to read. By default it is `posterior`, or else `prior`.
    var_names
        The Deterministics to compute. By default these are all of them.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    sample_dims
        The dimensions that number the draws. They are "chain" and "draw" by default.
    merge_dataset
        If true, the result also holds the given draws. This is deprecated, as it is in PyMC.
    extend_dataset
        If true, the Deterministics are added to the group that was read.
    progressbar
        Whether to show the progress.
    backend, compile_kwargs
        These are accepted for PyMC's sake. Neither a back end nor a `mode` has any effect.
    blas_cores
        The threads that BLAS may use. By default it has one, and None sets no limit.
    device, precision
        These are checked as in `sample`, but the work is always done in float64. For "mps",
        which has no float64, it is done on the CPU.

    Returns
    -------
    xarray.Dataset or xarray.DataTree
        The Deterministics alone, or `dataset` itself if `extend_dataset` is true.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, if a variable that is needed is missing from the draws or
        has the wrong shape, or if the result would not fit in memory.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    ...     fit = lj.sample(random_seed=1, progressbar=False)
    ...     doubled = pm.Deterministic("doubled", 2 * mean)
    ...     derived = lj.compute_deterministics(fit, progressbar=False)
    >>> round(float(derived["doubled"].mean()))
    10
    """
    if merge_dataset and extend_dataset:
        raise ArgumentError("merge_dataset and extend_dataset cannot be combined. Use the latter.")
    if merge_dataset:
        message = "`merge_dataset` is deprecated in PyMC. Use `extend_dataset=True`."
        warnings.warn(message, FutureWarning, stacklevel=3)
    call = _Call(
        model, device, precision, blas_cores, compile_kwargs, None, _POINTWISE, progressbar
    )
    call.device, call.precision = with_float64(call.device, call.precision)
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


class _Call:
    """The arguments that all these calls have are checked here."""

    def __init__(
        self,
        model: Any,
        device: DeviceLike,
        precision: str | Precision,
        blas_cores: Any,
        compile_kwargs: Mapping[str, Any] | None,
        random_seed: Any,
        stream: int,
        progressbar: bool,
        theme: Theme | None = default_progress_theme,
        whole: bool = True,
    ) -> None:
        extras = arguments.known_keys("compile_kwargs", compile_kwargs, _COMPILE_KEYS)
        random_seed = extras.get("random_seed") if random_seed is None else random_seed
        self.graphs = ModelGraphs(resolve_model(model, whole))
        self.device = resolve_device(device)
        self.precision = resolve_precision(precision, self.device.platform)
        self.seed = arguments.seed_sequence(random_seed).spawn(stream + 1)[stream]
        self.blas = arguments.blas_threads(blas_cores)
        self.console = Console(theme=theme) if progressbar else None

    def refuse_fractions(self, rvs: Sequence[Variable], observed: bool) -> None:
        refuse_fractions(count_sources(self.graphs.model, rvs, observed), ModelData())

    def run(
        self,
        recipe: recipes.Recipe,
        draws: PosteriorDraws,
        label: str,
        fewer: str = THINNING,
        resizable: bool = False,
        invalid: str | None = None,
    ) -> dict[str, np.ndarray]:
        evaluator = ForwardEvaluator(self.graphs, ModelData(), self.device, self.precision)
        console = self.console if recipe.names else None
        self.refuse_fractions([self.graphs.model[name] for name in recipe.drawn], observed=False)
        with tally(label, math.prod(draws.shape), console) as advance, blas_threads(self.blas):
            return evaluator.run(recipe, draws, self.seed, advance, fewer, resizable, invalid)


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
