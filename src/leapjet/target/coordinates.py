"""The sampler's coordinates: one vector for all continuous variables, beside the discrete ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from leapjet.backend.precision import Precision
from leapjet.inference.arrays import AnyArray, Namespace
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point


@dataclass(frozen=True)
class Coordinates:
    """The map between a sampler's position and the model's value variables."""

    names: tuple[str, ...]
    """The value variables, the continuous ones first."""
    forms: tuple[jax.ShapeDtypeStruct, ...]
    n_continuous: int

    @classmethod
    def of(cls, graphs: ModelGraphs, point: Point, precision: Precision) -> Self:
        """Lay out the value variables with the shapes that they have in `point`."""
        forms = tuple(
            jax.ShapeDtypeStruct(point[value.name].shape, precision.dtype(value.type.dtype))
            for value in graphs.value_vars
        )
        return cls(tuple(value.name for value in graphs.value_vars), forms, len(graphs.continuous))

    @property
    def size(self) -> int:
        """The length of a position."""
        return sum(math.prod(form.shape) for form in self.forms[: self.n_continuous])

    @property
    def discrete_forms(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shape and dtype of each discrete variable."""
        return self.forms[self.n_continuous :]

    def entries(self, number: int) -> slice:
        """Say where in a position the continuous variable with this number lies."""
        start = sum(form.size for form in self.forms[:number])
        return slice(start, start + self.forms[number].size)

    def from_model(
        self, point: Mapping[str, AnyArray], xp: Namespace = np
    ) -> tuple[AnyArray, tuple[AnyArray, ...]]:
        """Turn a point of the model into a position, and the values of the discrete variables."""
        pairs = zip(self.names, self.forms, strict=True)
        values = [xp.asarray(point[name], form.dtype) for name, form in pairs]
        parts = [value.ravel() for value in values[: self.n_continuous]]
        position = xp.concatenate(parts) if parts else xp.zeros(0)
        return position, tuple(values[self.n_continuous :])

    def to_model(self, position: AnyArray, discrete: Sequence[AnyArray]) -> list[AnyArray]:
        """Give the value of each value variable. Leading axes of the position are kept."""
        values = []
        start = 0
        for form in self.forms[: self.n_continuous]:
            stop = start + math.prod(form.shape)
            values.append(position[..., start:stop].reshape(position.shape[:-1] + form.shape))
            start = stop
        return [*values, *discrete]
