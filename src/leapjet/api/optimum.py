"""`find_MAP`: the mode of a posterior."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pymc.model.core import BaseModel
from pytensor.graph.traversal import ancestors
from rich.console import Console

from leapjet import arguments
from leapjet.backend.calls import public
from leapjet.backend.devices import DeviceLike
from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, CallError, ModelError, quoted
from leapjet.inference.optimizer import Limits
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs, chosen_variables, resolve_model
from leapjet.results import optima, positions
from leapjet.results.layout import plan_result
from leapjet.results.tally import tally
from leapjet.runners import modes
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
# The derivatives that each of SciPy's methods can use.
_DERIVATIVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["nelder-mead", "powell", "COBYLA", "COBYQA"], ()),
    **dict.fromkeys(["CG", "BFGS", "L-BFGS-B", "TNC", "SLSQP"], ("grad",)),
    **dict.fromkeys(["dogleg", "trust-exact"], ("grad", "hess")),
    **dict.fromkeys(
        ["Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"], ("grad", "hess", "hessp")
    ),
}


@public
def find_MAP(
    method: str | None = None,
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

    It is the mode on the variables' own scale, without the Jacobian of their transforms. The
    optimiser runs on the host, and the density on the device. If it does not converge, it warns.

    Parameters
    ----------
    method
        A method of `scipy.optimize.minimize`, or "basinhopping". By default it is leapjet's own
        L-BFGS, which finds the mode in any units. That takes no option but `maxiter`, so another
        one makes the method "L-BFGS-B".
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
        given["start"], method = method, None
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
    wishes = use_grad, use_hess, use_hessp
    is_plain = wishes in ((None, None, None), (True, None, None)) and options.keys() <= {"maxiter"}
    chosen, limits = None, Limits()
    if method is not None or discrete or not is_plain:
        method = "L-BFGS-B" if method is None else method
        chosen = _method(method, wishes, bool(discrete), options, generator)
    elif options.get("maxiter") is not None:
        limits = Limits(arguments.count("maxiter", options["maxiter"], 0))

    target = build_target(graphs, ModelData(), config, jacobian=False)
    layout = plan_result(target, config)
    curved = compute_hessian or (chosen and (chosen.hessian or chosen.hessian_product))
    curvature = Curvature(target, jacobian=False) if curved else None
    if not config.precision.is_full:
        # The check compares with the density that is sampled, which has the Jacobian.
        rounding.check_before_run(build_target(graphs, ModelData(), config))
    centre = target.starts[0].centre(generator)
    candidates = target.starts[0].candidates(generator)
    start = modes.usable_start(
        target, (centre | {name: point[name] for name in moving} for point in candidates)
    )
    loss = modes.Loss(target, start, moving, curvature)
    if chosen:
        point, result = modes.minimize(loss, chosen, bool(progressbar))
    else:
        with tally("MAP", None, Console() if progressbar else None, "gradients") as advance:
            point, result = modes.maximize(loss, limits, advance)
    if not result.get("success", True):
        warnings.warn(f"The optimizer did not converge: {result.get('message', '')}", stacklevel=3)

    position = np.concatenate([[], *(point[value.name].ravel() for value in graphs.continuous)])
    counts = [point[value.name][None, None] for value in graphs.discrete]
    found = positions.variables_at(layout, positions.as_draws(position[None, None], counts))
    if not return_inferencedata:
        mode = {name: values[0, 0, ...] for name, values in found.items()}
        return (mode, result) if raw else mode
    fit = positions.posterior_tree(layout, found)
    labels = optima.entry_labels(graphs.model, loss.shapes)
    hessian = loss.with_hessian(result.x)[2] if compute_hessian else None
    fit["fit"] = optima.fit_dataset(np.asarray(result.x), hessian, labels)
    name = "L-BFGS" if not chosen else chosen.name if chosen.hopping is None else "basinhopping"
    fit["optimizer_result"] = optima.result_dataset(result, name, labels)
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
        if observed := [v.name for v in variables if v in model.observed_RVs]:
            raise ArgumentError(f"vars takes free variables, but {quoted(observed)} is observed.")
        if not set(variables) <= set(model.free_RVs):
            message = "vars holds a variable that is not free, so those behind it are optimised."
            warnings.warn(message, stacklevel=4)
        behind = set(ancestors(variables, model.basic_RVs))
        values = [model.rvs_to_values[rv] for rv in model.free_RVs if rv in behind]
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
) -> modes.Method:
    """Choose the optimiser as PyMC does. `wishes` are `use_grad`, `use_hess` and `use_hessp`."""
    inner, hopping = options.pop("minimizer_kwargs", {}), None
    name = _known(name)
    if name == "basinhopping":
        hopping, options = {"rng": generator, **options}, dict(inner)
        name = _known(options.pop("method", "L-BFGS-B"))
    if has_discrete and wishes[0] is None and _DERIVATIVES[name]:
        warnings.warn(
            f"Discrete variables have no gradient, so the method is 'powell' and not '{name}'.",
            stacklevel=4,
        )
        name = "powell"
    used = {}
    for kind, wish in zip(("grad", "hess", "hessp"), wishes, strict=True):
        if wish and kind not in _DERIVATIVES[name]:
            warnings.warn(f"The method '{name}' has no use for `use_{kind}`.", stacklevel=4)
        used[kind] = kind in _DERIVATIVES[name] and (wish is None or bool(wish))
    if used["hess"] and used["hessp"]:
        used["hessp" if wishes[1] and not wishes[2] else "hess"] = False
    if used["grad"] and has_discrete:
        raise ArgumentError("use_grad is true, but vars holds a discrete variable. Leave one out.")
    if used["hess"] and not used["grad"]:
        raise ArgumentError(f"The Hessian for '{name}' needs the gradient. Leave out use_grad.")
    return modes.Method(name, used["grad"], used["hess"], used["hessp"], options, hopping)


def _known(name: Any) -> str:
    """Spell a method's name as its optimiser does."""
    if not isinstance(name, str):
        raise CallError(f"method takes the name of one of SciPy's optimisers, not {name!r}.")
    names = {each.lower(): each for each in (*_DERIVATIVES, "basinhopping")}
    if name.lower() not in names:
        raise ArgumentError(f"Unknown method {name!r}. Use one of {quoted(names.values())}.")
    return names[name.lower()]
