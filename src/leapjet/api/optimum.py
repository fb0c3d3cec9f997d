"""`find_MAP`: the mode of a posterior."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pymc.blocking import RaveledVars
from pymc.model.core import BaseModel

from leapjet import arguments
from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike
from leapjet.backend.upstream import optimization as upstream
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, CallError, ModelError, quoted
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs, chosen_variables, resolve_model
from leapjet.results import positions
from leapjet.results.layout import plan_result
from leapjet.runners import optimizer
from leapjet.target import rounding
from leapjet.target.build import build_target
from leapjet.target.curvature import Curvature

# The arguments of earlier releases of PyMC, each with what has taken its place.
_FORMER = {
    "start": "initvals",
    "seed": "random_seed",
    "maxeval": "maxiter",
    "include_transformed": "idata_kwargs",
    "return_raw": "return_inferencedata",
}


@public
def find_MAP(
    method: str = "L-BFGS-B",
    *,
    vars: Sequence[Any] | None = None,
    use_grad: bool | None = None,
    use_hess: bool | None = None,
    use_hessp: bool | None = None,
    initvals: Mapping[Any, Any] | None = None,
    jitter: bool | None = None,
    jitter_max_retries: int = 10,
    random_seed: Any = None,
    progressbar: bool | str = True,
    compute_hessian: bool = False,
    return_inferencedata: bool = False,
    idata_kwargs: Mapping[str, Any] | None = None,
    model: BaseModel | None = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    precision: str = "auto",
    **optimizer_kwargs: Any,
) -> Any:
    """Find a local maximum of the posterior density, in place of `pm.find_MAP`.

    It is the mode on the variables' own scale, without the Jacobian of their transforms. SciPy's
    optimiser runs on the host, and the density on the device. If it does not converge, it warns.

    Parameters
    ----------
    method
        A method of `scipy.optimize.minimize`, or "basinhopping".
    vars
        The free variables to optimise. The others keep their initial values. By default these are
        all continuous ones. A discrete one among them changes the method to "powell".
    use_grad, use_hess, use_hessp
        Whether the optimiser is given the gradient, the Hessian, or its product with a vector. By
        default it gets what the method uses.
    initvals
        Starting values by name, which replace the model's own.
    jitter, jitter_max_retries
        Whether to add uniform noise to the start of the optimised variables, which avoids saddle
        points, and how often to try that again. By default there is none. If the density is not
        finite at the start, others are tried, as in `sample`.
    random_seed
        An integer, a list of integers or a NumPy generator, for the jitter and "basinhopping".
    progressbar
        Whether to show the progress.
    compute_hessian
        Whether to store the inverse Hessian of the negative log density, on the unconstrained
        scale, as `fit.covariance_matrix`.
    return_inferencedata
        Whether the result is a `DataTree`, and not a dict.
    idata_kwargs
        Options for the result, as in `sample`.
    model
        The PyMC model. By default it is that of the enclosing `with` block.
    backend, compile_kwargs
        These are accepted for PyMC's sake. Neither a back end nor a `mode` has any effect.
    device, precision
        Where to compute, and in which precision, as in `sample`.
    **optimizer_kwargs
        The optimiser's options, such as `maxiter` and `tol`. For "basinhopping", those of the
        inner method go in `minimizer_kwargs`. PyMC's former `start`, `seed`, `maxeval`,
        `include_transformed` and `return_raw` are honoured, with a `FutureWarning`.

    Returns
    -------
    dict or xarray.DataTree
        The value of each free variable, transformed variable and Deterministic, by name. Or the
        groups `posterior`, of one draw, `fit` and `optimizer_result`, and the model's data.

    Raises
    ------
    LeapjetError
        If an argument or the data cannot be used, if the density has no gradient, whichever the
        method, if no start has a finite density, or if the precision would give a wrong mode.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 3, 1)
    ...     y = pm.Poisson("y", rate, observed=[4, 6, 8])
    ...     mode = lj.find_MAP(progressbar=False)
    >>> round(float(mode["rate"]), 3)
    5.0
    """
    given = {"initvals": initvals, "random_seed": random_seed, **optimizer_kwargs}
    if isinstance(method, Mapping):
        given["start"], method = method, "L-BFGS-B"
    options = _renamed(given)
    raw = options.pop("return_raw", False)
    transformed = options.pop("include_transformed", not return_inferencedata)
    graphs = ModelGraphs(resolve_model(model))
    config = SampleConfig.from_arguments(
        draws=1,
        chains=1,
        initvals=options.pop("initvals"),
        random_seed=options.pop("random_seed"),
        idata_kwargs=idata_kwargs,
        device=device,
        precision=precision,
        reparameterize=False,
        init="jitter+adapt_diag" if jitter else "adapt_diag",
        jitter_max_retries=jitter_max_retries,
        compile_kwargs=compile_kwargs,
    )
    config = replace(
        config, idata_kwargs={"include_transformed": transformed, **config.idata_kwargs}
    )
    moving = _moving(graphs, vars)
    discrete = [value.name for value in graphs.discrete if value.name in moving]
    if compute_hessian and discrete:
        raise ArgumentError(
            f"compute_hessian is undefined for the discrete {quoted(discrete)}. Leave it out of "
            "vars."
        )
    generator = np.random.default_rng(config.run_seed)
    chosen = _method(method, (use_grad, use_hess, use_hessp), bool(discrete), options, generator)

    target = build_target(graphs, ModelData(), config, jacobian=False)
    layout = plan_result(target, config)
    curved = compute_hessian or chosen.hessian or chosen.hessian_product
    curvature = Curvature(target, jacobian=False) if curved else None
    if not config.precision.is_full:
        # The check compares with the density that is sampled, which has the Jacobian.
        rounding.check_before_run(build_target(graphs, ModelData(), config))
    centre = target.starts[0].centre(generator)
    candidates = target.starts[0].candidates(generator)
    start = optimizer.usable_start(
        target, (centre | {name: point[name] for name in moving} for point in candidates)
    )
    loss = optimizer.Loss(target, start, moving, curvature)
    point, result = optimizer.minimize(loss, chosen, bool(progressbar))
    if not result.get("success", True):
        warnings.warn(f"The optimizer did not converge: {result.get('message', '')}", stacklevel=3)

    position = np.concatenate([[], *(point[value.name].ravel() for value in graphs.continuous)])
    counts = [point[value.name][None, None] for value in graphs.discrete]
    found = positions.variables_at(layout, positions.as_draws(position[None, None], counts))
    if not return_inferencedata:
        mode = {name: values[0, 0, ...] for name, values in found.items()}
        return (mode, result) if raw else mode
    fit = positions.posterior_tree(layout, found)
    layout_of_vector = loss.first.point_map_info
    labels = upstream.entry_labels(layout_of_vector, graphs.model)
    inverse = (
        upstream.inverse_hessian(result.x, None, loss.hessian_product) if compute_hessian else None
    )
    fit["fit"] = upstream.fit_dataset(
        RaveledVars(np.asarray(result.x), layout_of_vector), inverse, labels
    )
    name = chosen.name if chosen.hopping is None else "basinhopping"
    fit["optimizer_result"] = upstream.result_dataset(result, name, labels)
    return (fit, result) if raw else fit


def _renamed(given: dict[str, Any]) -> dict[str, Any]:
    """Give PyMC's former arguments their present names, where they have any."""
    given.pop("progressbar_theme", None)
    for old, new in _FORMER.items():
        if old not in given:
            continue
        warnings.warn(f"`{old}` is deprecated in PyMC. Use `{new}`.", FutureWarning, stacklevel=4)
        if old in ("start", "seed", "maxeval"):
            if given.get(new) is not None:
                raise ArgumentError(f"{old} is the former name of {new}. Give only {new}.")
            given[new] = given.pop(old)
    return given


def _moving(graphs: ModelGraphs, given: Any) -> set[str]:
    """Name the value variables that are to be optimised."""
    model, values = graphs.model, graphs.continuous
    if given is not None:
        names = arguments.names("vars", given)
        owners = {value.name: model.values_to_rvs[value].name for value in graphs.value_vars}
        variables = chosen_variables(model, "vars", [owners.get(name, name) for name in names])
        try:
            values = upstream.value_variables(variables, model)
        except ValueError as error:
            raise ArgumentError(f"vars takes free variables. {error}") from None
    moving = {value.name for value in values if value in graphs.value_vars}
    if not moving:
        raise ModelError(
            "There is no free continuous variable to optimise. Add a prior, or name the discrete "
            "variables in vars."
        )
    return moving


def _method(
    name: Any,
    wishes: tuple[bool | None, bool | None, bool | None],
    has_discrete: bool,
    options: dict[str, Any],
    generator: np.random.Generator,
) -> optimizer.Method:
    """Choose the optimiser as PyMC does. `wishes` are `use_grad`, `use_hess` and `use_hessp`."""
    inner, hopping = options.pop("minimizer_kwargs", {}), None
    try:
        name = upstream.canonical_method(name)
        if name == "basinhopping":
            hopping, options = {"rng": generator, **options}, dict(inner)
            name = upstream.canonical_method(options.pop("method", "L-BFGS-B"))
    except (TypeError, ValueError) as error:
        raise (CallError if isinstance(error, TypeError) else ArgumentError)(str(error)) from None
    if has_discrete and wishes[0] is None and upstream.derivatives_used(name, None, None, None)[0]:
        warnings.warn(
            f"Discrete variables have no gradient, so the method is 'powell' and not '{name}'.",
            stacklevel=4,
        )
        name = "powell"
    gradient, hessian, product = upstream.derivatives_used(name, *wishes)
    if gradient and has_discrete:
        raise ArgumentError("use_grad is true, but vars holds a discrete variable. Leave one out.")
    if hessian and not gradient:
        raise ArgumentError(f"The Hessian for '{name}' needs the gradient. Leave out use_grad.")
    return optimizer.Method(name, gradient, hessian, product, options, hopping)
