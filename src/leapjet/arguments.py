"""Checks of the public calls' arguments."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from leapjet.errors import ArgumentError, CallError, quoted


def count(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    """Check that the argument `name` is a whole number within its limits."""
    whole = isinstance(value, numbers.Real) and np.isfinite(value) and value == int(value)  # type: ignore[call-overload]
    if isinstance(value, bool) or not whole or value < least:
        raise ArgumentError(f"{name} must be a whole number of {least} or more, but is {value!r}.")
    if value > most:
        raise ArgumentError(f"{name} can be at most {most}, but is {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Check an argument that is either true or false."""
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} takes True or False, not {value!r}.")
    return bool(value)


def positive(name: str, value: Any) -> float:
    """Check that the argument `name` is a finite number above 0."""
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and 0 < float(value) < np.inf
    ):
        raise ArgumentError(f"{name} must be a finite number above 0, but is {value!r}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    """Check that the argument `name` lies strictly between 0 and 1."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ArgumentError(f"{name} must lie strictly between 0 and 1, but is {value!r}.")
    return float(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Check that the argument `name` is one of the `allowed` strings."""
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(
            f"{name}={value!r} is not available. The choices are {quoted(allowed)}."
        )
    return value


def known_keys(
    name: str, given: Mapping[str, Any] | None, allowed: Collection[str]
) -> dict[str, Any]:
    """Check that the argument `name` is None, or a dict with none but the `allowed` keys."""
    if not isinstance(given, Mapping | None):
        raise CallError(f"{name} takes a dict, not a {type(given).__name__}.")
    if unknown := [key for key in given or {} if key not in allowed]:
        raise ArgumentError(f"{name} holds {quoted(unknown)}, but can hold only {quoted(allowed)}.")
    return dict(given or {})


def idata_kwargs(given: Mapping[str, Any] | None, allowed: Collection[str]) -> dict[str, Any]:
    """Check the keys of `idata_kwargs`, and the form of the coords and dims among them."""
    options = known_keys("idata_kwargs", given, allowed)
    for key, content in (("coords", "dimension to its labels"), ("dims", "variable to its dims")):
        value = options.get(key)
        if value is None:
            continue
        if not isinstance(value, Mapping) or any(
            isinstance(entry, numbers.Number) for entry in value.values()
        ):
            raise CallError(
                f"idata_kwargs['{key}'] takes a dict from each {content}, not {value!r}."
            )
    return options


def names(argument: str, given: Any) -> list[Any]:
    """Return the names in an argument that holds one name or variable, or several."""
    if isinstance(given, str | Variable):
        given = [given]
    if not isinstance(given, Iterable):
        raise CallError(f"{argument} takes a list of the names of variables, not {given!r}.")
    return [getattr(item, "name", item) for item in given]


def seed_sequence(random_seed: Any) -> np.random.SeedSequence:
    """Turn any seed that PyMC accepts into NumPy's own form."""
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


def blas_threads(blas_cores: Any, workers: int = 1) -> int | None:
    """Share PyMC's `blas_cores` among the threads that call BLAS. None leaves BLAS as it is."""
    if blas_cores is None or (isinstance(blas_cores, str) and blas_cores == "auto"):
        return None if blas_cores is None else 1
    return max(count("blas_cores", blas_cores, 1) // workers, 1)
