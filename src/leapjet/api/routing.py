"""One of PyMC's calls under `as_default`: leapjet serves it, or hands it back to PyMC."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from pymc.exceptions import SamplingError

from leapjet import synonyms
from leapjet.api import optimum, predictive, sampling, smc
from leapjet.config import SampleConfig
from leapjet.errors import CallError, DataError, ForkError, LeapjetError, StoreError, quoted

OURS: dict[str, Callable[..., Any]] = {
    "sample": sampling.sample,
    "sample_prior_predictive": predictive.sample_prior_predictive,
    "sample_posterior_predictive": predictive.sample_posterior_predictive,
    "compute_log_likelihood": predictive.compute_log_likelihood,
    "compute_deterministics": predictive.compute_deterministics,
    "find_MAP": optimum.find_MAP,
    "sample_smc": smc.sample_smc,
}

# PyMC would do no better with these, or would hide a fault. A warning is raised at the user's wish.
_FINAL = (DataError, SamplingError, StoreError, ForkError, MemoryError, OSError, Warning)
# `pm.sample` passes these on to its NUTS without listing them.
_OF_NUTS = {"target_accept", "max_treedepth"}
_OVERRIDES_OF_EVERY_CALL = ("device", "precision")

_is_in_pymc = ContextVar("is_in_pymc", default=False)
"""Whether a call has been handed back. What PyMC then calls stays PyMC's, and warns no more."""


class Policy(NamedTuple):
    """The arguments of `as_default`."""

    fallback: bool
    overrides: Mapping[str, Any]


def check_overrides(overrides: Mapping[str, Any]) -> None:
    """Raise now the error that every later call would."""
    if "model" in overrides:
        raise CallError("as_default() takes no model, since it serves every model. Leave it out.")
    SampleConfig.from_arguments(**overrides)


def route(
    name: str,
    original: Callable[..., Any],
    policy: Policy,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Run the call `pm.<name>(*args, **kwargs)`, whose own function is `original`."""
    if _is_in_pymc.get():
        return original(*args, **kwargs)
    # Whatever leapjet uses up in trying must be there for PyMC.
    args = tuple(map(_reusable, args))
    kwargs = {key: _reusable(value) for key, value in kwargs.items()}
    generators = [v for v in (*args, *kwargs.values()) if isinstance(v, np.random.Generator)]
    states = [generator.bit_generator.state for generator in generators]
    overrides = policy.overrides
    if name == "sample":
        if len(args) == 1 and "draws" not in kwargs:
            kwargs["draws"], args = args[0], ()
        # PyMC would refuse these mistakes too, or never see them.
        synonyms.check_nuts_sampler(kwargs.get("nuts_sampler"))
        own = _only_ours(name, original)
        SampleConfig.from_arguments(**{key: kwargs[key] for key in kwargs if key in own})
    else:
        overrides = {key: overrides[key] for key in _OVERRIDES_OF_EVERY_CALL if key in overrides}
    try:
        return OURS[name](*args, **_for_leapjet(name, kwargs, overrides))
    except Exception as error:
        if isinstance(error, _FINAL) or not policy.fallback:
            raise
        reason = str(error) if isinstance(error, LeapjetError) else f"It failed with {error!r}."
    theirs = _for_pymc(name, original, kwargs, overrides)
    dropped = [key for key, value in {**kwargs, **overrides}.items() if value is not None]
    dropped = [key for key in dropped if key not in theirs]
    without = f", without {quoted(dropped)}" if dropped else ""
    message = f"leapjet cannot serve this call, so PyMC's own {name} runs it{without}.\n{reason}"
    warnings.warn(message, stacklevel=3)
    for generator, state in zip(generators, states, strict=True):
        generator.bit_generator.state = state
    token = _is_in_pymc.set(True)
    try:
        with warnings.catch_warnings():
            # JAX runs here only for leapjet's sake, and the chains that PyMC forks do not use it.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            return original(*args, **theirs)
    finally:
        _is_in_pymc.reset(token)


def _for_leapjet(
    name: str, kwargs: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    if name != "sample":
        masks = {"invalid": "mask"} if "invalid" in _parameters(OURS[name]) else {}
        return {**masks, **kwargs, **overrides}
    # Both are renamed first, so that an override wins under whatever name the caller has used.
    winning = synonyms.in_own_names(overrides)
    given = synonyms.in_own_names({k: v for k, v in kwargs.items() if k not in overrides})
    if winning.get("warm_start") is not None:
        given.pop("initvals", None)
    needs_own_engine = [winning.get(key) is not None for key in ("warm_start", "store")]
    if any(needs_own_engine) or winning.get("metric") == "low_rank":
        given.pop("engine", None)
    return given | winning


def _for_pymc(
    name: str, original: Callable[..., Any], kwargs: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Keep what the caller gave, and the overrides that PyMC takes with any step method."""
    takes = (_parameters(original) | {*kwargs}) - _only_ours(name, original)
    return {
        key: value
        for key, value in {**kwargs, **overrides}.items()
        # None asks for the default, which PyMC does not always write as None.
        if key in takes and not (value is None and key in overrides)
    }


def _only_ours(name: str, original: Callable[..., Any]) -> set[str]:
    """Name the arguments that leapjet's function has, and PyMC's does not."""
    return _parameters(OURS[name]) - _parameters(original) - _OF_NUTS


def _parameters(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value
