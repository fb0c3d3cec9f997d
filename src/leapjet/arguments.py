"""Checks of the public calls' arguments, and what becomes of those that only `pm.sample` has."""

import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from leapjet.errors import ArgumentError, CallError, quoted

# Ignoring these changes no result.
_IGNORED = {"mp_ctx", "blas_cores", "progressbar_theme", "n_init", "keep_warning_stat", "backend"}

# Each with the value that asks for nothing, and the way out for any other.
_REFUSED = {
    "step": (
        None,
        "leapjet chooses the updates itself; use pm.sample for a step method of your own.",
    ),
    "trace": (None, "The result is always a DataTree."),
    "return_inferencedata": (True, "The result is always a DataTree."),
    "callback": (
        None,
        "Draws are made on the device, many at a time, so there is no call after each.",
    ),
    "nuts_sampler": (None, "leapjet runs its own NUTS; leave the argument out."),
}

# PyMC's names for ways to start: whether each jitters, and its metric.
_INITS = {
    "auto": (True, None),
    "jitter+adapt_diag": (True, "diag"),
    "jitter+adapt_diag_grad": (True, "diag"),
    "adapt_diag": (False, "diag"),
    "jitter+adapt_full": (True, "low_rank"),
    "adapt_full": (False, "low_rank"),
}


def count(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    whole = isinstance(value, numbers.Real) and np.isfinite(value) and value == int(value)  # type: ignore[call-overload]
    if isinstance(value, bool) or not whole or value < least:
        raise ArgumentError(f"{name} must be a whole number of {least} or more, but is {value!r}.")
    if value > most:
        raise ArgumentError(f"{name} can be at most {most}, but is {value!r}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ArgumentError(f"{name} must lie strictly between 0 and 1, but is {value!r}.")
    return float(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(
            f"{name}={value!r} is not available. The choices are {quoted(allowed)}."
        )
    return value


def known_keys(
    name: str, given: Mapping[str, Any] | None, allowed: Collection[str]
) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise CallError(f"{name} takes a dict, not a {type(given).__name__}.")
    if unknown := [key for key in given or {} if key not in allowed]:
        raise ArgumentError(f"{name} holds {quoted(unknown)}, but can hold only {quoted(allowed)}.")
    return dict(given or {})


def seed_sequence(random_seed: Any) -> np.random.SeedSequence:
    if isinstance(random_seed, np.random.Generator | np.random.RandomState):
        return np.random.SeedSequence(int.from_bytes(random_seed.bytes(16)))
    if isinstance(random_seed, np.random.SeedSequence):
        return np.random.SeedSequence(random_seed.generate_state(4))
    try:
        return np.random.SeedSequence(random_seed)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"random_seed must be a whole number of 0 or more, a list of them, a NumPy Generator "
            f"or None, but is {random_seed!r}."
        ) from None


@dataclass(frozen=True)
class Borrowed:
    """What the other arguments of `pm.sample` ask for."""

    nuts: dict[str, Any]
    jitter: bool
    metric: str | None
    start_attempts: int
    cores: int | None
    quiet: bool


def read_borrowed(given: Mapping[str, Any]) -> Borrowed:
    rest = {name: value for name, value in given.items() if name not in _IGNORED}
    for name, (nothing, way_out) in _REFUSED.items():
        if rest.pop(name, nothing) is not nothing:
            raise ArgumentError(f"leapjet cannot honour {name}={given[name]!r}. {way_out}")
    known_keys("compile_kwargs", rest.pop("compile_kwargs", None), ["mode"])
    nuts: dict[str, Any] = {}
    for name in ("nuts_sampler_kwargs", "nuts"):
        nuts |= known_keys(
            name, rest.pop(name, None), ["target_accept", "max_treedepth", "chain_method"]
        )
    jitter, metric = _INITS[choice("init", rest.pop("init", "auto"), _INITS)]
    retries = count("jitter_max_retries", rest.pop("jitter_max_retries", 10), 0)
    cores, quiet = rest.pop("cores", None), bool(rest.pop("quiet", False))
    if rest:
        raise CallError(f"sample() has no argument {quoted(rest)}.")
    return Borrowed(
        nuts,
        jitter,
        metric,
        retries + 1,
        cores if cores is None else count("cores", cores, 1),
        quiet,
    )
