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
    """Make PyMC's own calls run on leapjet inside a `with` block.

    This replaces `pm.sample`, `pm.sample_prior_predictive`, `pm.sample_posterior_predictive`,
    `pm.compute_log_likelihood` and `pm.compute_deterministics`, in every thread. It serves
    libraries that call them for you, such as Bambi. `nuts_sampler="numpyro"` or `"blackjax"`
    chooses that engine, and any other value means leapjet's own.

    Parameters
    ----------
    device, precision
        The defaults for every call inside the block, as in `sample`.

    Yields
    ------
    None
        PyMC's functions are restored when the block ends, also after an exception.

    Raises
    ------
    LeapjetError
        On entering the block, if this machine lacks the device or the precision cannot be used.

    Examples
    --------
    >>> import pymc as pm, leapjet as lj
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("mean", 0, 10)
    ...     y = pm.Normal("y", mean, 1, observed=pm.Data("seen", [4.8, 5.1, 5.3]))
    >>> with model, lj.as_default():
    ...     fit = pm.sample(random_seed=1, progressbar=False)
    >>> fit.posterior.attrs["engine"]
    'leapjet'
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
