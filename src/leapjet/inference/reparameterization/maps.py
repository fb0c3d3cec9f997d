"""The three forms of a normal prior, and each one's map to and from the sampler's coordinates.

In each, `x` is the variable, `z` its standard normal noise under the prior, and `u` its coordinate.
The site for the downstream terms has the curvature `a` and, at zero, the slope `b`. No map
divides by a scale on its way from `u`, so all stay finite as a scale goes to zero.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.factors import diagonal, matmul
from leapjet.numerics.prefixes import prefixes


class Mapped(NamedTuple):
    """The variable and its noise at some coordinate, and the log determinant of `dz / du`."""

    x: Array
    z: Array
    log_jacobian: Array


class Independent(NamedTuple):
    """Each entry has a prior of its own: `x = location + scale * z`."""

    location: Array
    scale: Array

    def mapped(self, a: Array, b: Array, u: Array) -> Mapped:
        """Map a coordinate to the variable."""
        precision = 1 + a * self.scale**2
        z = self._pull(a, b) / precision + u / jnp.sqrt(precision)
        return Mapped(self.value(z), z, -jnp.log(precision).sum() / 2)

    def coordinate(self, a: Array, b: Array, x: Array, z: Array) -> tuple[Array, Array]:
        """Invert `mapped`, and give its log determinant too."""
        root = jnp.sqrt(1 + a * self.scale**2)
        return z * root - self._pull(a, b) / root, -jnp.log(root).sum()

    def value(self, z: Array) -> Array:
        """Compute the variable from its noise."""
        return self.location + self.scale * z

    def noise(self, x: Array) -> Array:
        """Invert `value`."""
        return (x - self.location) / self.scale

    def gradient(self, in_noise: Array) -> Array:
        """Turn a gradient in the noise into one in the variable."""
        return in_noise / self.scale

    def _pull(self, a: Array, b: Array) -> Array:
        return self.scale * (b - a * self.location)


class Rows(NamedTuple):
    """Each row is one block, `x = location + S z`, whose site has a matrix for its curvature.

    `S` is the lower triangular `factor`, or without one the diagonal `scale`.
    """

    location: Array
    scale: Array
    """The diagonal of `S`."""
    factor: Array | None = None

    def mapped(self, a: Array, b: Array, u: Array) -> Mapped:
        """Map a coordinate to the variable."""
        root, pull = self._conditioned(a, b)
        z = _solve(root, pull + u, transposed=True)
        return Mapped(self.value(z), z, -jnp.log(diagonal(root)).sum())

    def coordinate(self, a: Array, b: Array, x: Array, z: Array) -> tuple[Array, Array]:
        """Invert `mapped`, and give its log determinant too."""
        root, pull = self._conditioned(a, b)
        return _times(root.mT, z) - pull, -jnp.log(diagonal(root)).sum()

    def value(self, z: Array) -> Array:
        """Compute the variable from its noise."""
        return self.location + (self.scale * z if self.factor is None else _times(self.factor, z))

    def noise(self, x: Array) -> Array:
        """Invert `value`."""
        deviation = x - self.location
        return deviation / self.scale if self.factor is None else _solve(self.factor, deviation)

    def gradient(self, in_noise: Array) -> Array:
        """Turn a gradient in the noise into one in the variable."""
        if self.factor is None:
            return in_noise / self.scale
        return _solve(self.factor, in_noise, transposed=True)

    def _conditioned(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Give the Cholesky factor `R` of `I + S' a S`, and `R^-1 S' (b - a location)`."""
        slope = b - _times(a, self.location)
        if self.factor is None:
            precision = self.scale[..., :, None] * a * self.scale[..., None, :]
            pull = self.scale * slope
        else:
            precision = _product(self.factor.mT, _product(a, self.factor))
            pull = _times(self.factor.mT, slope)
        # The diagonal grows by more than rounding can take, so that the factor always exists.
        size = a.shape[-1]
        slack = 4 * size * float(jnp.finfo(a.dtype).eps)
        root = _cholesky(precision + jnp.eye(size, dtype=a.dtype) * (1 + slack * precision))
        return root, _solve(root, pull)


class Series(NamedTuple):
    """Along the last axis, `x[t] = coefficient[t] * x[t - 1] + drift[t] + scale[t] * z[t]`.

    A backward information filter gathers the sites of all later steps into that of each step.
    Given the step before it, each is then mapped like an independent entry.
    """

    drift: Array
    scale: Array
    coefficient: Array
    """It is zero at the first step."""
    parallel: bool = False
    """Whether recurrences take a logarithmic number of wide steps, as suits a GPU."""

    def mapped(self, a: Array, b: Array, u: Array) -> Mapped:
        """Map a coordinate to the variable."""
        a, b = self._filtered(a, b)
        unlinked = Independent(self.drift, self.scale).mapped(a, b, u)
        shrunken = self.coefficient / (1 + a * self.scale**2)
        x = self._recurrence(shrunken, unlinked.x)
        z = unlinked.z - a * self.scale * shrunken * _earlier(x)
        return Mapped(x, z, unlinked.log_jacobian)

    def coordinate(self, a: Array, b: Array, x: Array, z: Array) -> tuple[Array, Array]:
        """Invert `mapped`, and give its log determinant too."""
        return self._steps(x).coordinate(*self._filtered(a, b), x, z)

    def value(self, z: Array) -> Array:
        """Compute the variable from its noise."""
        return self._recurrence(self.coefficient, self.drift + self.scale * z)

    def noise(self, x: Array) -> Array:
        """Invert `value`."""
        return self._steps(x).noise(x)

    def gradient(self, in_noise: Array) -> Array:
        """Turn a gradient in the noise into one in the variable."""
        own = in_noise / self.scale
        return own - _later(self.coefficient * own)

    def shifted(self, offset: Array) -> "Series":
        """Return the prior of the series plus `offset`."""
        return self._replace(drift=self.drift + offset - self.coefficient * _earlier(offset))

    def _steps(self, x: Array) -> Independent:
        return Independent(self.drift + self.coefficient * _earlier(x), self.scale)

    def _filtered(self, a: Array, b: Array) -> tuple[Array, Array]:
        steps = _Span(_later(self.coefficient), _later(self.drift), _later(self.scale**2), a, b)
        spans = _accumulated(_join, steps, self.parallel, reverse=True)
        return spans.a, spans.b

    def _recurrence(self, coefficient: Array, addend: Array) -> Array:
        def follow(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
            return first[0] * then[0], first[1] * then[0] + then[1]

        return _accumulated(follow, (coefficient, addend), self.parallel)[1]


type Prior = Independent | Rows | Series


class _Span(NamedTuple):
    """Some steps of a series: the normal law of the step after them, and their joint site.

    Both are functions of the first step. Spans join associatively (Sarkka and Garcia-Fernandez
    2021).
    """

    coefficient: Array
    drift: Array
    variance: Array
    a: Array
    b: Array


def _join(later: _Span, span: _Span) -> _Span:
    weight = 1 / (1 + later.a * span.variance)
    shrunken = span.coefficient * weight
    return _Span(
        later.coefficient * shrunken,
        later.coefficient * weight * (span.drift + span.variance * later.b) + later.drift,
        later.coefficient**2 * weight * span.variance + later.variance,
        span.a + shrunken * span.coefficient * later.a,
        span.b + shrunken * (later.b - later.a * span.drift),
    )


def _accumulated[T](
    join: Callable[[T, T], T], steps: T, parallel: bool, reverse: bool = False
) -> T:
    """Join the steps along the last axis. Nothing may reach the first from before it."""
    steps = jax.tree.map(lambda part: jnp.moveaxis(part, -1, 0), steps)
    if parallel:
        ordered = partial(jax.tree.map, lambda part: part[::-1] if reverse else part)
        joined = ordered(prefixes(join, ordered(steps)))
    else:
        blank = jax.tree.map(lambda part: jnp.zeros_like(part[0]), steps)
        _, joined = lax.scan(
            lambda so_far, step: (join(so_far, step),) * 2, blank, steps, None, reverse
        )
    return jax.tree.map(lambda part: jnp.moveaxis(part, 0, -1), joined)


def _earlier(x: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], axis=-1)


def _later(x: Array) -> Array:
    return jnp.concatenate([x[..., 1:], jnp.zeros_like(x[..., :1])], axis=-1)


# Up to this size, blocks are factorised entry by entry for all rows at once. A library call for
# each row would cost more than the arithmetic.
LARGEST_UNROLLED = 4


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(axis=-1)


def _product(left: Array, right: Array) -> Array:
    if left.shape[-1] > LARGEST_UNROLLED:
        return matmul(left, right)
    return (left[..., :, :, None] * right[..., None, :, :]).sum(axis=-2)


def _cholesky(matrix: Array) -> Array:
    size = matrix.shape[-1]
    if size > LARGEST_UNROLLED:
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    columns = []
    for j in range(size):
        column = matrix[..., j] * (np.arange(size) >= j) / jnp.sqrt(matrix[..., j, j, None])
        matrix = matrix - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return jnp.stack(columns, axis=-1)


def _solve(lower: Array, vector: Array, transposed: bool = False) -> Array:
    size = vector.shape[-1]
    if size > LARGEST_UNROLLED:
        lower = jnp.broadcast_to(lower, (*vector.shape, size))
        return lax.linalg.triangular_solve(
            lower, vector[..., None], left_side=True, lower=True, transpose_a=transposed
        )[..., 0]
    found = {}
    for j in reversed(range(size)) if transposed else range(size):
        found[j] = vector[..., j] / lower[..., j, j]
        vector = vector - found[j][..., None] * (lower[..., j, :] if transposed else lower[..., j])
    return jnp.stack([found[j] for j in range(size)], axis=-1)
