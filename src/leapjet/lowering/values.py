"""The kinds of value that flow through the walk.

- *Known*: a NumPy array (or None, a slice, a sparse matrix) fixed by constants and shapes.
- `Datum`: computed on the host from the data. The program takes it as an argument.
- `Stepwise`: inside a scan, an integer whose value at every step the host has.
- *Traced*: a JAX array, or a `Packed` form of one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leapjet.errors import UnsupportedError

type Value = Any


@dataclass(frozen=True, eq=False)
class Datum:
    value: Any
    slot: int
    names: frozenset[str]
    """The user's variables that it comes from."""
    fixed: bool
    """Whether it comes from constants alone, so that new data cannot change it."""


@dataclass(frozen=True, eq=False)
class Stepwise:
    series: Value
    step: jax.Array


class Packed(ABC):
    """A traced array in a form that only its own family of rules takes apart."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def unpacked(self) -> jax.Array: ...


class NeedsValue(UnsupportedError):
    """A shape depends on a value that exists only on the device."""


def is_traced(value: Value) -> bool:
    return isinstance(value, jax.Array | Stepwise | Packed)


def shape_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, Stepwise):
        return shape_of(value.series)[1:]
    return np.shape(value.value if isinstance(value, Datum) else value)


def compact(array: np.ndarray) -> np.ndarray:
    """The array with each axis that merely repeats its entries cut to length 1."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def fits(shape: tuple[int, ...], declared: Sequence[int | None]) -> bool:
    """Tell whether `shape` is one that `declared` allows, in which None stands for any length."""
    pairs = zip(declared, shape, strict=True)
    return len(shape) == len(declared) and all(n in (None, length) for n, length in pairs)
