"""Every error that leapjet raises."""

from collections.abc import Iterable
from functools import cache

from pymc.exceptions import SamplingError


class LeapjetError(Exception):
    """The base class of every error that leapjet raises.

    Its one argument is the message, which names your variable or argument and the way out. Each
    error is also the fitting builtin: a `ValueError` for a faulty value, data set, model or
    store, a `TypeError` for a faulty call, an `IndexError` for an index out of range, and a
    `NotImplementedError` for a graph that cannot become a JAX program. Where PyMC raises its
    `SamplingError`, because the chains have nowhere to start, the error is that too.

    Examples
    --------
    >>> import leapjet as lj
    >>> try:
    ...     lj.sample()
    ... except lj.LeapjetError as error:
    ...     print(error)
    There is no model. Call this inside `with model:`, or pass model=.
    """


class ArgumentError(LeapjetError, ValueError):
    """An argument has a value that cannot be used."""


class CallError(LeapjetError, TypeError):
    """An argument is missing, unknown or of the wrong type."""


class ModelError(LeapjetError, ValueError):
    """The model cannot be sampled as it stands."""


class DataError(LeapjetError, ValueError):
    """The data does not fit the model."""


class DataIndexError(DataError, IndexError):
    """An index is out of range."""


class StartError(ModelError, SamplingError):
    """The model has no point at which a chain could start."""


class DataStartError(DataError, SamplingError):
    """The data leaves no point at which a chain could start."""


class PrecisionError(LeapjetError, ValueError):
    """Single precision would give a wrong answer."""


class StoreError(LeapjetError, ValueError):
    """A store cannot serve this run, and is left as it was."""


class OptimizationError(LeapjetError):
    """An optimisation has changed the density. No user sees this, as the fit is made again."""


class ForkError(LeapjetError, RuntimeError):
    """The process was forked after JAX had started."""


class UnsupportedError(LeapjetError, NotImplementedError):
    """The graph is valid PyTensor, but cannot become a program of fixed shapes."""


@cache
def also(kind: type[Exception]) -> type[LeapjetError]:
    """An error class of ours that a handler for `kind` catches too."""

    def reduce(error: LeapjetError) -> tuple[object, ...]:
        return _unpickled, (kind, error.args)

    return type(kind.__name__, (LeapjetError, kind), {"__module__": __name__, "__reduce__": reduce})


def _unpickled(kind: type, arguments: tuple[object, ...]) -> LeapjetError:
    return also(kind)(*arguments)


def quoted(names: Iterable[object]) -> str:
    """`'a', 'b' and 'c'`, for messages."""
    *first, last = [f"'{name}'" for name in names] or ["nothing"]
    return f"{', '.join(first)} and {last}" if first else last
