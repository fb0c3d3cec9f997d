"""`as_default`: PyMC's own calls, run by leapjet."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Self

import pymc as pm

from leapjet import arguments
from leapjet.api import routing
from leapjet.backend.calls import public

_LOCK = threading.Lock()
_active: list["Default"] = []
"""The defaults that have not been undone. The last one is in force."""
_originals: dict[str, Callable[..., Any]] = {}
_stand_ins: dict[str, Callable[..., Any]] = {}


class Default:
    """What `as_default` returns. It is in force until `undo`, or the end of its `with` block."""

    def __init__(self, policy: routing.Policy) -> None:
        self.policy = policy
        self.__enter__()

    def undo(self) -> None:
        """Go back to the default before this one, or to PyMC. A second call does nothing."""
        with _LOCK:
            if self not in _active:
                return
            _active.remove(self)
            if not _active:
                _rebind(_stand_ins, _originals)

    def __enter__(self) -> Self:
        with _LOCK:
            if not _active:
                for name in routing.OURS:
                    _originals[name] = getattr(pm, name)
                    _stand_ins[name] = _stand_in(name, _originals[name])
            _rebind(_originals, _stand_ins)
            if self not in _active:
                _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __call__[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """As a decorator, be in force only while the function runs."""
        self.undo()

        @functools.wraps(function)
        def decorated(*args: P.args, **kwargs: P.kwargs) -> T:
            with Default(self.policy):
                return function(*args, **kwargs)

        return decorated

    def __repr__(self) -> str:
        return f"<leapjet.as_default, {'active until .undo()' if self in _active else 'undone'}>"


@public
def as_default(*, fallback: bool = True, **overrides: Any) -> Default:
    """Make PyMC's own calls run on leapjet, from now on or inside a `with` block.

    This replaces `pm.sample`, `pm.sample_prior_predictive`, `pm.sample_posterior_predictive`,
    `pm.compute_log_likelihood`, `pm.compute_deterministics`, `pm.find_MAP` and `pm.sample_smc`, in
    every thread, and in every module that has imported them under those names. It serves libraries
    that call them for you, such as Bambi. The predictive calls use `invalid="mask"`.

    Parameters
    ----------
    fallback
        Whether a call that leapjet cannot serve goes to PyMC's own function, with a warning that
        says why. If false, leapjet's error is raised. Bad data is an error either way.
    **overrides
        Arguments of `sample` that win over those of whoever calls `pm.sample`. For example,
        `tune=None` restores the automatic warm-up where a library passes `tune=1000`. `device`
        and `precision` apply to the other calls too.

    Returns
    -------
    Default
        An object whose `undo()` restores what was there before. As a context manager it does so
        when the block ends, also after an exception. Of several, the latest is in force.

    Raises
    ------
    LeapjetError
        If an override cannot be used, such as a device that this machine lacks.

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
    >>> default = lj.as_default(chains=2)
    >>> pm.sample(model=model, chains=8, progressbar=False).posterior.sizes["chain"]
    2
    >>> default.undo()
    """
    routing.check_overrides(overrides)
    return Default(routing.Policy(arguments.flag("fallback", fallback), overrides))


def _rebind(old: Mapping[str, object], new: Mapping[str, object]) -> None:
    """Replace the functions in every module that holds them under their own names."""
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # Asking a lazy module for an attribute in the usual way would import it.
        names = object.__getattribute__(module, "__dict__")
        for name, function in old.items():
            if names.get(name) is function:
                names[name] = new[name]


def _stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Whoever kept this function while a default was in force still has it afterwards.
        for default in _active[-1:]:
            return routing.route(name, original, default.policy, args, kwargs)
        return original(*args, **kwargs)

    return call
