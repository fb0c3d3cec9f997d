"""One latent variable: what is learnt of it, and its map at given values of its parents."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from leapjet.inference.arrays import AnyArray
from leapjet.inference.reparameterization.cholesky import CholeskyMap
from leapjet.inference.reparameterization.maps import Independent, Prior, Rows, Series
from leapjet.numerics.factors import diagonal

type Form = Literal["independent", "dense", "rows", "series", "cholesky", "intercept"]
"""Which map serves a variable. "dense" takes independent entries as one block."""

_FLAT = ("independent", "dense", "intercept")


class GaussianSite(NamedTuple):
    """A Gaussian approximation of the likelihood, `exp(b x - a x^2 / 2)`, and whether to use it."""

    used: AnyArray
    a: AnyArray
    b: AnyArray
    cross: AnyArray
    """How `b` changes with each entry of the companions, and then with each sibling's own entry.

    For an intercept, `a` and `b` are instead divided by `1 + cross v`, where `v` are the variances
    of the effects beside it.
    """

    def astype(self, dtype: DTypeLike) -> "GaussianSite":
        """Convert it, on the host, for a device's precision."""
        return GaussianSite(np.bool_(self.used), *(np.asarray(part, dtype) for part in self[1:]))


class Latent(NamedTuple):
    """A value variable whose prior's scale, or whose factor in the model, is itself unknown."""

    name: str
    number: int
    """Its place among the value variables."""
    shape: tuple[int, ...]
    form: Form
    axis: int = -1
    """The axis along which a block or a series runs."""
    initial_steps: int = 0
    """How many steps of a series have a prior of their own."""
    companions: tuple[int, ...] = ()
    """The places of variables that the data confound with it, as they do an intercept."""
    companion_entries: tuple[int, ...] = ()
    """Where those lie in a position."""
    effects: int = 0
    """For an intercept, the number of latent variables whose scales its width follows."""
    siblings: tuple[int, ...] = ()
    """The places of other effects of the same groups, which the data confound with it."""

    @property
    def arranged_shape(self) -> tuple[int, ...]:
        """The shape in which its map takes it."""
        if self.form in _FLAT:
            return (math.prod(self.shape),)
        return np.moveaxis(np.broadcast_to(0, self.shape), self.axis, -1).shape

    @property
    def has_blocks(self) -> bool:
        """Whether the curvature of its site is a matrix for each row."""
        return self.form in ("dense", "rows")

    @property
    def covariates_shape(self) -> tuple[int, ...]:
        """The shape of what `covariates` gives. Its last length is zero if that is None."""
        return (*self.arranged_shape, len(self.siblings)) if self.siblings else (self.effects,)

    def unused(self) -> GaussianSite:
        """Make the site under which the variable is its own coordinate."""
        shape = self.arranged_shape
        crossed = self.effects or len(self.companion_entries) + len(self.siblings)
        shapes = shape + shape[-1:] * self.has_blocks, shape, (*shape, crossed)
        return GaussianSite(np.False_, *map(np.zeros, shapes))

    def terms(
        self, site: GaussianSite, parts: "Parts", values: Sequence[Array]
    ) -> tuple[Array, Array]:
        """Give a site's `a` and `b` at these parts, and these values of the companions."""
        if self.effects:
            widening = 1 + (jnp.abs(site.cross) * parts["variances"]).sum(axis=-1)
            return site.a / widening, site.b / widening
        b, count = site.b, len(self.companion_entries)
        if values:
            b = b + (site.cross[..., :count] * joined(values)).sum(axis=-1)
        if self.siblings:
            b = b + (site.cross[..., count:] * self.covariates(parts)).sum(axis=-1)
        return site.a, b

    def covariates(self, parts: "Parts") -> Array | None:
        """Give the variances of an intercept's effects, or the siblings as (entry, sibling)."""
        if not self.siblings:
            return parts.get("variances")
        names = (f"sibling_{number}" for number in range(len(self.siblings)))
        return jnp.stack([self.arranged(parts[name]) for name in names], axis=-1)

    def arranged(self, part: Array) -> Array:
        """Bring what broadcasts to the variable into the shape in which the map takes it."""
        whole = jnp.broadcast_to(part, self.shape)
        if self.form in _FLAT:
            return whole.ravel()
        return jnp.moveaxis(whole, self.axis, -1)

    def restored(self, arranged: Array) -> Array:
        """Invert `arranged`."""
        if self.form in _FLAT:
            return arranged.reshape(self.shape)
        return jnp.moveaxis(arranged, -1, self.axis)


type Parts = Mapping[str, Array]
"""The arrays that make up a latent variable's prior, named as in `Candidate.parts`."""


class LatentMap(NamedTuple):
    """One latent variable's map, at given values of its parents."""

    latent: Latent
    prior: Prior
    """The prior of `x`, which is the variable as the model goes on to use it."""
    own: Independent | None
    """The value in terms of the noise, if its entries are independent under the prior."""
    offset: Array
    """Otherwise the value is `x` less this."""

    @classmethod
    def of(cls, latent: Latent, parts: Parts, parallel: bool) -> "LatentMap | CholeskyMap":
        """Make the map from the parts, evaluated at the parents."""
        if latent.form == "cholesky":
            return CholeskyMap(*latent.shape)
        own = None
        if "own_scale" in parts:
            own = Independent(*(latent.arranged(parts[n]) for n in ("own_location", "own_scale")))
        offset = latent.arranged(parts["offset"])
        if latent.form == "series":
            return cls(latent, _series(latent, parts, parallel).shifted(offset), own, offset)
        location = offset + latent.arranged(parts["location"])
        if latent.form == "rows":
            scale = jnp.broadcast_to(diagonal(parts["scale"]), location.shape)
            return cls(latent, Rows(location, scale, parts["scale"]), own, offset)
        kind = Rows if latent.form == "dense" else Independent
        return cls(latent, kind(location, latent.arranged(parts["scale"])), own, offset)

    def forward(self, a: Array, b: Array, coordinate: Array) -> tuple[Array, Array]:
        """Give the value at a coordinate, and the log Jacobian."""
        x, z, log_jacobian = self.prior.mapped(a, b, self.latent.arranged(coordinate))
        value = self.own.value(z) if self.own else x - self.offset
        return self.latent.restored(value), log_jacobian + self._log_scale(value)

    def _log_scale(self, value: Array) -> Array:
        """Give the log determinant of the value's derivative in the noise."""
        scale = jnp.abs((self.own or self.prior).scale)
        # Within a scale that the value's digits cannot resolve, the model's density no longer
        # follows the coordinate, and would hold a chain for ever.
        is_resolved = (scale > float(jnp.finfo(scale.dtype).eps) * jnp.abs(value)).all()
        return jnp.where(is_resolved, jnp.log(scale).sum(), -np.inf)

    def inverse(self, a: Array, b: Array, value: Array) -> tuple[Array, Array, Array]:
        """Give `x` and the coordinate at a value, and the log Jacobian of `forward` there."""
        value = self.latent.arranged(value)
        if self.own:
            z = self.own.noise(value)
            x = self.prior.value(z)
        else:
            x = value + self.offset
            z = self.prior.noise(x)
        coordinate, log_jacobian = self.prior.coordinate(a, b, x, z)
        return x, self.latent.restored(coordinate), log_jacobian + self._log_scale(value)

    def slope(self, in_value: Array) -> Array:
        """Turn a gradient in the value into one in `x`."""
        slope = self.latent.arranged(in_value)
        return self.prior.gradient(slope * self.own.scale) if self.own else slope


def _series(latent: Latent, parts: Parts, parallel: bool) -> Series:
    *rows, length = latent.arranged_shape

    def steps(first: Array, rest: Array, count: int) -> Array:
        pieces = (first, count), (rest, length - count)
        return jnp.concatenate(
            [jnp.broadcast_to(jnp.moveaxis(p, latent.axis, -1), (*rows, n)) for p, n in pieces], -1
        )

    count, coefficient = latent.initial_steps, parts["coefficient"]
    drift, scale = (
        steps(parts[f"initial_{name}"], parts[name], count)
        if count
        else latent.arranged(parts[name])
        for name in ("location", "scale")
    )
    coefficient = steps(jnp.zeros_like(coefficient), coefficient, max(count, 1))
    return Series(drift, scale, coefficient, parallel)


def joined(values: Sequence[Array]) -> Array:
    """Lay arrays end to end, as in a position."""
    return jnp.concatenate([value.ravel() for value in values])
