"""The two forms of an array while a function is translated: outside the loop, and inside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from leapjet.options.fused_loop import FUSED_LOOP

type Shape = tuple[int, ...]


class Unsupported(Exception):
    """The loop cannot take this equation, so XLA will."""


def strides_of(shape: Sequence[int]) -> Shape:
    """Give the step between entries along each axis of an array in C's order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Give the place of each entry of a strided array."""
    places = np.zeros(shape, np.int64)
    for steps, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        places += steps * stride
    return places


def of_one_row(shape: Sequence[int], axes: Sequence[int]) -> Shape:
    """Shrink the axes along which the rows lie to length one."""
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    if not 0 < math.prod(kept) <= FUSED_LOOP.most_columns:
        raise Unsupported
    return kept


class View(NamedTuple):
    """An array outside the loop, as the steps that lead through the flattened variable `base`."""

    base: Any
    strides: Shape

    def moved(self, places: Sequence[int | None], rank: int) -> "View":
        """Put each axis at its place among `rank` axes. One of length one may have none."""
        strides = dict(zip(places, self.strides, strict=True))
        return View(self.base, tuple(strides.get(axis, 0) for axis in range(rank)))


class Rows(NamedTuple):
    """An array inside the loop, as the nodes of one row."""

    nodes: np.ndarray
    """It has the array's shape, but for length one along `axes`."""
    axes: Shape
    """The axes along which the rows lie."""
    space: Shape
    """Their lengths. With several, as for weeks and regions, each combination is a row."""

    def moved(self, places: Sequence[int | None], rank: int) -> "Rows":
        """Put each axis at its place among `rank` axes. One of length one may have none."""
        lengths = dict(zip(places, self.nodes.shape, strict=True))
        order = sorted(range(len(places)), key=lambda axis: places[axis] or 0)
        nodes = self.nodes.transpose(order).reshape([lengths.get(axis, 1) for axis in range(rank)])
        return Rows(nodes, tuple(places[axis] or 0 for axis in self.axes), self.space)


@dataclass(frozen=True)
class DataColumn:
    """One entry for each row, from the data's array of this number."""

    number: int
    offset: int
    strides: Shape

    def __call__(self, data: Sequence[np.ndarray], space: Shape) -> np.ndarray:
        flat = data[self.number].ravel()[self.offset :]
        steps = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, space, steps, writeable=False).ravel()


@dataclass(frozen=True)
class Ramp:
    """The place of each row in an array that has these strides along the rows' axes."""

    strides: Shape

    def __call__(self, data: Sequence[np.ndarray], space: Shape) -> np.ndarray:
        return offsets(space, self.strides).ravel()


@dataclass(frozen=True)
class Present:
    """True for each row, and so false where the last block is filled up with zeros."""

    def __call__(self, data: Sequence[np.ndarray], space: Shape) -> np.ndarray:
        return np.ones(math.prod(space), bool)
