"""Four kinds of value flow through the walk.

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
    """A datum is a value that the host computes from the data, with its slot on the tape."""

    value: Any
    slot: int
    names: frozenset[str]
    """These are the user's variables that it comes from."""
    fixed: bool
    """This says whether it comes from constants alone, so that new data cannot change it."""


@dataclass(frozen=True, eq=False)
class Stepwise:
    """This stands for `series[step]` inside a scan, where the host has the whole series."""

    series: Value
    step: jax.Array


class Packed(ABC):
    """This is a traced array in a form that only its own family of rules takes apart."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the array that it stands for."""

    @abstractmethod
    def unpacked(self) -> jax.Array:
        """Build the ordinary array that it stands for."""


class NeedsValue(UnsupportedError):
    """A shape depends on a value that exists only on the device."""


def is_traced(value: Value) -> bool:
    """Tell whether a value exists only on the device, once the program runs."""
    return isinstance(value, jax.Array | Stepwise | Packed)


def shape_of(value: Value) -> tuple[int, ...]:
    """Return the shape of a value of any kind."""
    if isinstance(value, Stepwise):
        return shape_of(value.series)[1:]
    return np.shape(value.value if isinstance(value, Datum) else value)


def compact(array: np.ndarray) -> np.ndarray:
    """Cut to length 1 each axis along which the array merely repeats its entries."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def fits(shape: tuple[int, ...], declared: Sequence[int | None]) -> bool:
    """Tell whether `shape` is one that `declared` allows, in which None stands for any length."""
    pairs = zip(declared, shape, strict=True)
    return len(shape) == len(declared) and all(n in (None, length) for n, length in pairs)
