"""Compute differences that cancel near a limit, in NumPy or in JAX.

Each function takes the module of arrays, `xp`, and some take the special function to use with it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

# From here on, three terms of Stirling's series are exact to rounding.
LARGE = 50


def log_rising(xp: ModuleType, gammaln: Callable[[Any], Any], x: Any, h: Any) -> Any:
    """Compute log gamma(x + h) - log gamma(x), with an error in proportion to h and not to x."""
    end = x + h

    def stirling(z: Any) -> Any:
        inverse = 1 / z
        return inverse * (1 / 12 - inverse * inverse * (1 / 360 - inverse * inverse * (1 / 1260)))

    series = (x - 0.5) * xp.log1p(h * (1 / x)) + h * (xp.log(xp.abs(end)) - 1)
    series += stirling(end) - stirling(x)
    return xp.where(_are_large(x, end), series, gammaln(end) - gammaln(x))


def digamma_rise(xp: ModuleType, digamma: Callable[[Any], Any], x: Any, h: Any) -> Any:
    """Compute digamma(x + h) - digamma(x), which is the slope of `log_rising` in x."""
    end = x + h

    def rest(z: Any) -> Any:
        inverse = 1 / z
        square = inverse * inverse
        return 0.5 * inverse + square * (1 / 12 - square * (1 / 120 - square * (1 / 252)))

    series = xp.log1p(h * (1 / x)) + (rest(x) - rest(end))
    return xp.where(_are_large(x, end), series, digamma(end) - digamma(x))


def _are_large(x: Any, end: Any) -> Any:
    """The series loses digits if `end` is far below `x`, where the plain difference loses none."""
    return (x > LARGE) & (end > LARGE) & (end > 0.5 * x)


def log1p_excess(u: Any) -> Any:
    """Compute log(1 + u) - u for |u| up to 0.01."""
    total = 0
    for power in range(9, 1, -1):
        total = (-1) ** (power + 1) / power + u * total
    return u * u * total
