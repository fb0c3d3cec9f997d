"""What the arguments of PyMC's, nutpie's and NumPyro's samplers mean to `leapjet.sample`."""

from collections.abc import Iterator, Mapping
from typing import Any

import pymc as pm
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt

from leapjet import arguments
from leapjet.errors import ArgumentError

EXTERNAL_ENGINES = ("numpyro", "blackjax")

# These choose a compiler, or where and in what batches the Deterministics are computed.
_BACK_ENDS = (
    "backend",
    "gradient_backend",
    "postprocessing_backend",
    "postprocessing_vectorize",
    "postprocessing_chunks",
)
# Ignoring these changes no result.
_IGNORED = {"mp_ctx", "progressbar_theme", "n_init", "keep_warning_stat", *_BACK_ENDS}

# Each with the value that asks for nothing, and the way out for any other.
_REFUSED = {
    "trace": (None, "The result is always a DataTree."),
    "return_inferencedata": (True, "The result is always a DataTree."),
    "callback": (
        None,
        "Draws are made on the device, many at a time, so there is no call after each.",
    ),
}

_DEPTHS = ("maxdepth", "max_tree_depth", "max_num_doublings")
_METRICS = {"diag": "diag", "draw_diag": "diag", "low_rank": "low_rank"}
_NESTS = ("nuts", "nuts_sampler_kwargs", "nuts_kwargs")
_NESTED = (
    *("target_accept", "max_treedepth", "chain_method", "adaptation", "nuts_kwargs"),
    *_DEPTHS,
    *_BACK_ENDS,
)
# The values by which `sample` says that a setting was left to it.
_UNSET = {"metric": "auto", "engine": "leapjet"}
_NUTS_DEFAULTS = {"target_accept": 0.8, "max_treedepth": 10}
_LARGEST_ENERGY_ERROR = 1000


def in_own_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """Rename, unpack, drop or refuse each argument that belongs to another sampler.

    Names that no sampler has are passed on, for the caller to refuse.
    """
    own: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, value in given.items():
        for source, setting, meant in _meanings(name, value):
            if meant is None or (isinstance(meant, str) and meant == _UNSET.get(setting)):
                own.setdefault(setting, meant)
                continue
            if setting in sources and own[setting] != meant:
                raise ArgumentError(
                    f"{setting} is given twice, as {sources[setting]} and as {source}. "
                    "Give it once."
                )
            own[setting], sources[setting] = meant, source
    return own


def check_nuts_sampler(value: Any) -> None:
    """Refuse a `nuts_sampler` that PyMC does not have."""
    if value is not None:
        arguments.choice("nuts_sampler", value, ["pymc", "nutpie", *EXTERNAL_ENGINES])


def _meanings(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield each setting that an argument holds: how it was written, its own name, its value."""
    written = f"{name}="
    if name in _NESTS:
        for key, entry in arguments.known_keys(name, value, _NESTED).items():
            for source, setting, meant in _meanings(key, entry):
                yield f"{source} inside {written}", setting, meant
    elif name in _REFUSED:
        nothing, way_out = _REFUSED[name]
        if value is not nothing:
            raise ArgumentError(f"leapjet cannot honour {name}={value!r}. {way_out}")
    elif name == "compile_kwargs":
        arguments.known_keys(name, value, ["mode", "backend", "gradient_backend"])
    elif name == "step":
        yield from ((f"{key}= inside step=", key, entry) for key, entry in _of_step(value).items())
    elif name == "nuts_sampler":
        check_nuts_sampler(value)
        if value in EXTERNAL_ENGINES:
            yield written, "engine", value
    elif name == "adaptation":
        yield written, "metric", _METRICS[arguments.choice(name, value, _METRICS)]
    elif name not in _IGNORED:
        yield written, "max_treedepth" if name in _DEPTHS else name, value


def _of_step(step: Any) -> dict[str, Any]:
    """Read what the user has set in a `pm.NUTS` that adapts as usual, and refuse any other step."""
    steps = [] if step is None else list(step) if isinstance(step, list | tuple) else [step]
    if not steps:
        return {}
    nuts = steps[0]
    if len(steps) > 1 or type(nuts) is not pm.NUTS:
        what = " and ".join(type(each).__name__ for each in steps)
    elif not (nuts.adapt_step_size and type(nuts.potential) is QuadPotentialDiagAdapt):
        what = "NUTS with a step size or mass matrix of your own"
    elif nuts.Emax != _LARGEST_ENERGY_ERROR:
        what = "NUTS with another Emax"
    else:
        settings = {name: getattr(nuts, name) for name in _NUTS_DEFAULTS}
        return {name: value for name, value in settings.items() if value != _NUTS_DEFAULTS[name]}
    raise ArgumentError(
        f"leapjet cannot honour step= with {what}, since it chooses the updates itself. Use "
        "pm.sample for a step method of your own."
    )
