"""Checks of the public calls' arguments, and what becomes of those that only `pm.sample` has."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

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

# PyMC's ways to start. A diagonal is its default, so naming one forbids no low-rank update here.
_INITS = (
    "auto",
    "jitter+adapt_diag",
    "jitter+adapt_diag_grad",
    "adapt_diag",
    "jitter+adapt_full",
    "adapt_full",
)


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


@dataclass(frozen=True)
class PymcArguments:
    """What the arguments that `sample` shares with `pm.sample`, and does not list, ask for."""

    nuts: dict[str, Any]
    init: str
    start_attempts: int
    cores: int | None
    quiet: bool

    @property
    def jitter(self) -> bool:
        """Whether `init` asks for jittered starts."""
        return not self.init.startswith("adapt")

    @property
    def full_mass_matrix(self) -> bool:
        """Whether `init` asks for correlations to be corrected."""
        return self.init.endswith("adapt_full")

    def nuts_settings(self, **own: Any) -> dict[str, Any]:
        """Join the settings inside `nuts=` with those of `own` that are not None."""
        given = {name: value for name, value in own.items() if value is not None}
        if twice := sorted(given.keys() & self.nuts.keys()):
            raise ArgumentError(f"{twice[0]} is given twice, once inside nuts=. Give it once.")
        return given | self.nuts


def read_pymc_arguments(given: Mapping[str, Any]) -> PymcArguments:
    """Honour, ignore or refuse each of the other arguments of `pm.sample`."""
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
    cores = rest.pop("cores", None)
    found = PymcArguments(
        nuts=nuts,
        init=choice("init", rest.pop("init", "auto"), _INITS),
        start_attempts=1 + count("jitter_max_retries", rest.pop("jitter_max_retries", 10), 0),
        cores=None if cores is None else count("cores", cores, 1),
        quiet=bool(rest.pop("quiet", False)),
    )
    if rest:
        raise CallError(f"sample() has no argument {quoted(rest)}.")
    return found
