"""`sampling_wrapper`: refits for ArviZ's cross-validation."""

from typing import TYPE_CHECKING, Any

import xarray as xr
from pymc.model.core import BaseModel

from leapjet import arguments
from leapjet.api.predictive import compute_log_likelihood
from leapjet.backend.calls import public
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, CallError, ModelError, quoted
from leapjet.model.graphs import chosen_variables, resolve_model

if TYPE_CHECKING:
    from arviz_stats import SamplingWrapper


@public
def sampling_wrapper(
    fit: xr.DataTree, *, model: Any = None, var_name: str | None = None, **sample_arguments: Any
) -> "SamplingWrapper":
    """Give ArviZ a way to fit a model again without some rows, for cross-validation.

    The result serves `arviz.loo_kfold`, `arviz.reloo` and `arviz.lfo_cv`. All refits share one
    compiled program and start from the fit's own chains. A warning names any that has not
    converged. A row that is left out adds nothing to the density, and the rest of the model stays.

    Parameters
    ----------
    fit
        The fit to all rows. If it lacks the variable's log likelihood, that is added to it.
    model
        The model, which still holds the fit's data, or a Bambi model. By default it is that of
        the enclosing `with` block.
    var_name
        The observed variable whose rows are left out. It is needed only if there are several.
    **sample_arguments
        The arguments of `sample` for each refit, except `store`. By default a refit holds the free
        variables alone.

    Returns
    -------
    arviz.SamplingWrapper
        Pass it to ArviZ as `wrapper`.

    Raises
    ------
    LeapjetError
        If an argument cannot be used, if the model's data is no longer the fit's, or if the
        likelihood does not factor over rows, as that of a marginal Gaussian process does not.

    Examples
    --------
    >>> import arviz as az, pymc as pm, leapjet as lj
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("mean"), 1, observed=[0.3, -1.2, 0.8, 2.0, 0.1, -0.4])
    ...     fit = lj.sample(random_seed=1, progressbar=False)
    ...     wrapper = lj.sampling_wrapper(fit, random_seed=1, progressbar=False)
    >>> az.loo_kfold(fit, wrapper, k=3).n_folds
    3
    """
    # ArviZ takes long to import.
    from leapjet.many.folds import Folds, refuse_other_data

    if not (isinstance(fit, xr.DataTree) and "posterior" in fit.children):
        raise CallError(f"fit takes a whole result of sampling, not this {type(fit).__name__}.")
    if sample_arguments.pop("store", None) is not None:
        raise ArgumentError("A store holds one fit, so the refits cannot share it. Leave it out.")
    formula = model if hasattr(getattr(model, "backend", None), "model") else None
    model = resolve_model(formula.backend.model if formula else model)
    name = _observed_name(model, var_name)
    is_warm = "sampler" in fit.children and sample_arguments.get("engine", "leapjet") == "leapjet"
    free = [rv.name for rv in model.free_RVs]
    defaults = {"var_names": free, "warm_start": fit if is_warm else None}
    config = SampleConfig.from_arguments(**(defaults | sample_arguments))
    held_names = (
        free if config.var_names is None else arguments.names("var_names", config.var_names)
    )
    if missing := [each for each in free if each not in held_names]:
        raise ArgumentError(
            f"var_names must hold every free variable, but lacks {quoted(missing)}."
        )
    refuse_other_data(model, fit)
    options = {"model": model, "var_names": [name], "extend_inferencedata": False}
    options |= {"device": config.device, "progressbar": False}

    def log_likelihood(draws: xr.DataTree) -> xr.DataArray:
        return xr.DataArray(compute_log_likelihood(draws, **options)[name])

    held = fit["log_likelihood"].to_dataset() if "log_likelihood" in fit.children else xr.Dataset()
    if name not in held:
        # Bambi drops some of the PyMC model's variables from a fit, and moves its intercept.
        if fit["posterior"].attrs.get("modeling_interface") != "bambi":
            fit["log_likelihood"] = held.assign({name: log_likelihood(fit)})
        elif formula:
            formula.compute_log_likelihood(fit)
        else:
            raise ArgumentError(
                "This fit is Bambi's, and lacks its log likelihood. Pass the Bambi model as model=."
            )
    return Folds(model, fit, name, config, log_likelihood)


def _observed_name(model: BaseModel, var_name: str | None) -> str:
    observed = model.observed_RVs
    if not observed:
        raise ModelError("The model has no observed variable, and so no rows to leave out.")
    if var_name is not None:
        observed = chosen_variables(model, "var_name", var_name, observed)
    if len(observed) != 1:
        raise ArgumentError(f"Choose one of {quoted(rv.name for rv in observed)} as var_name.")
    return observed[0].name
