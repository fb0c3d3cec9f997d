"""`as_default`: PyMC's own calls, run by leapjet."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pymc as pm

from leapjet.api import predictive, sampling
from leapjet.backend.devices import DeviceLike, resolve_device
from leapjet.backend.precision import resolve_precision
from leapjet.config import EXTERNAL_ENGINES

_OURS: dict[str, Callable[..., Any]] = {
    "sample": sampling.sample,
    "sample_prior_predictive": predictive.sample_prior_predictive,
    "sample_posterior_predictive": predictive.sample_posterior_predictive,
    "compute_log_likelihood": predictive.compute_log_likelihood,
    "compute_deterministics": predictive.compute_deterministics,
}

_LOCK = threading.Lock()
_open: dict[object, dict[str, Any]] = {}
"""The settings of each block that has not ended, the innermost last."""
_replaced: list[tuple[Any, str, Any]] = []


@contextmanager
def as_default(*, device: DeviceLike = None, precision: str = "auto") -> Iterator[None]:
    """Inside, `pm.sample` and PyMC's predictive functions run on leapjet, in every thread.

    So does any library that calls them, such as Bambi. `nuts_sampler="numpyro"` or `"blackjax"`
    chooses that engine; any other is leapjet's own.
    """
    resolve_precision(precision, resolve_device(device).platform)
    block = object()
    with _LOCK:
        if not _open:
            _replace()
        _open[block] = {"device": device, "precision": precision}
    try:
        yield
    finally:
        with _LOCK:
            del _open[block]
            while _replaced and not _open:
                setattr(*_replaced.pop())


def _replace() -> None:
    """In each of PyMC's modules that has the function, wherever a caller looks it up."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "pymc"]
    for name in _OURS:
        original = getattr(pm, name)
        stand_in = _stand_in(name, original)
        for module in modules:
            if vars(module).get(name) is original:
                _replaced.append((module, name, original))
                setattr(module, name, stand_in)


def _stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        blocks = list(_open.values())
        # A module that imported this inside a block still has it afterwards.
        if not blocks:
            return original(*args, **kwargs)
        if name == "sample" and (engine := kwargs.pop("nuts_sampler", None)) in EXTERNAL_ENGINES:
            kwargs["engine"] = engine
        return _OURS[name](*args, **(blocks[-1] | kwargs))

    return call
