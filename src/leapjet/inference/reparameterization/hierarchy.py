"""The change of coordinates for a whole model: each latent variable's map, parents first."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from leapjet.inference.arrays import AnyArray
from leapjet.inference.integrators import Evaluation, ModelPoint
from leapjet.inference.reparameterization.maps import Independent, Prior, Rows, Series
from leapjet.numerics.factors import diagonal

type Form = Literal["independent", "dense", "rows", "series"]
"""Which map serves a variable. "dense" takes independent entries as one block."""


class StandIn(NamedTuple):
    """What is learnt of a latent variable: `exp(b x - a x^2 / 2)`, and whether it is used."""

    used: AnyArray
    a: AnyArray
    b: AnyArray
    cross: AnyArray
    """How `b` changes with each entry of the variable's companions, along the last axis."""

    def astype(self, dtype: DTypeLike) -> "StandIn":
        """Convert it, on the host, for a device's precision."""
        return StandIn(np.bool_(self.used), *(np.asarray(part, dtype) for part in self[1:]))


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

    @property
    def arranged_shape(self) -> tuple[int, ...]:
        """The shape in which its map takes it."""
        if self.form in ("independent", "dense"):
            return (math.prod(self.shape),)
        return np.moveaxis(np.broadcast_to(0, self.shape), self.axis, -1).shape

    @property
    def has_blocks(self) -> bool:
        """Whether the curvature of its stand-in is a matrix for each row."""
        return self.form in ("dense", "rows")

    def unused(self) -> StandIn:
        """Make the stand-in under which the variable is its own coordinate."""
        shape = self.arranged_shape
        shapes = shape + shape[-1:] * self.has_blocks, shape, (*shape, len(self.companion_entries))
        return StandIn(np.False_, *map(np.zeros, shapes))

    def terms(self, stand_in: StandIn, values: Sequence[Array]) -> tuple[Array, Array]:
        """Give a stand-in's `a` and `b` at these values of the companions."""
        if not values:
            return stand_in.a, stand_in.b
        return stand_in.a, stand_in.b + (stand_in.cross * _joined(values)).sum(axis=-1)

    def arranged(self, part: Array) -> Array:
        """Bring what broadcasts to the variable into the shape in which the map takes it."""
        whole = jnp.broadcast_to(part, self.shape)
        if self.form in ("independent", "dense"):
            return whole.ravel()
        return jnp.moveaxis(whole, self.axis, -1)

    def restored(self, arranged: Array) -> Array:
        """Invert `arranged`."""
        if self.form in ("independent", "dense"):
            return arranged.reshape(self.shape)
        return jnp.moveaxis(arranged, -1, self.axis)


type Parts = Mapping[str, Array]
"""The arrays that make up a latent variable's prior, named as in `leapjet.model.hierarchy`."""


class LatentFunctions(NamedTuple):
    """A latent variable, with what its model says of it. Each function takes all values."""

    latent: Latent
    parents: tuple[int, ...]
    """The places of the value variables on which its parts depend."""
    varying: tuple[str, ...]
    """The parts that depend on them."""
    parts: Callable[[Sequence[Array]], Parts]
    pullback: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    """Turns a gradient in each varying part into one in each parent."""
    prior_gradient: Callable[[Sequence[Array]], Array]


class Transported(NamedTuple):
    """A point of the model in the sampler's coordinates, and what it teaches of each stand-in."""

    position: AnyArray
    gradient: AnyArray
    log_jacobian: AnyArray
    x: tuple[AnyArray, ...]
    slopes: tuple[AnyArray, ...]
    """The gradient in `x` of the downstream terms, with the coordinates of children held fixed."""


class Hierarchy(NamedTuple):
    """A model's latent variables, parents first, inside a program."""

    members: Sequence[LatentFunctions]
    split: Callable[[Array], list[Array]]
    """Gives the continuous value variables in a position."""
    parallel: bool
    """Whether the device prefers few wide steps to many narrow ones, as a GPU does."""

    def evaluate(
        self, density: Callable[[Array], Evaluation], stand_ins: Sequence[StandIn], position: Array
    ) -> Evaluation:
        """Evaluate a model's density, with the Jacobian, at a position in learnt coordinates."""
        coordinates = self.split(position)
        values, log_jacobian = list(coordinates), jnp.zeros((), position.dtype)
        for member, stand_in in zip(self.members, stand_ins, strict=True):
            values[member.latent.number], term = self._mapped(member, stand_in, values)
            log_jacobian += term
        point = _joined(values)
        logp, gradient, compensation, _ = density(point)
        gradients = self.split(gradient)
        for member, stand_in in zip(self.members[::-1], stand_ins[::-1], strict=True):
            coordinate = coordinates[member.latent.number]
            gradients = self._pulled(member, stand_in, values, coordinate, gradients)
        rest = log_jacobian if compensation is None else log_jacobian + compensation
        return Evaluation(logp, _joined(gradients), rest, ModelPoint(point, gradient))

    def transport(
        self, stand_ins: Sequence[StandIn], points: Array, gradients: Array, count: Array
    ) -> Transported:
        """Express the model's first `count` points, with their gradients, in new coordinates."""
        if self.parallel:
            return jax.vmap(partial(self._transported, stand_ins))(points, gradients)

        def write(row: Array, found: Transported) -> Transported:
            new = self._transported(stand_ins, points[row], gradients[row])
            return jax.tree.map(
                partial(lax.dynamic_update_index_in_dim, index=row, axis=0), found, new
            )

        zeros = tuple(jnp.zeros((len(points), *each.b.shape), points.dtype) for each in stand_ins)
        return lax.fori_loop(
            0, count, write, Transported(points, gradients, points[:, 0], zeros, zeros)
        )

    def _transported(
        self, stand_ins: Sequence[StandIn], point: Array, gradient: Array
    ) -> Transported:
        values, gradients = self.split(point), self.split(gradient)
        coordinates, log_jacobian = list(values), jnp.zeros((), point.dtype)
        xs, slopes = [], []
        for member, stand_in in zip(self.members[::-1], stand_ins[::-1], strict=True):
            number = member.latent.number
            own = _Map.of(member.latent, member.parts(values), self.parallel)
            terms = member.latent.terms(stand_in, [values[i] for i in member.latent.companions])
            x, coordinate, term = own.inverse(*terms, values[number])
            xs.append(x)
            slopes.append(own.slope(gradients[number] - member.prior_gradient(values)))
            coordinates[number] = jnp.where(stand_in.used, coordinate, values[number])
            log_jacobian += jnp.where(stand_in.used, term, 0)
            gradients = self._pulled(member, stand_in, values, coordinate, gradients)
        position, gradient = _joined(coordinates), _joined(gradients)
        return Transported(position, gradient, log_jacobian, tuple(xs[::-1]), tuple(slopes[::-1]))

    def _mapped(
        self, member: LatentFunctions, stand_in: StandIn, values: list[Array]
    ) -> tuple[Array, Array]:
        """Give the value and log Jacobian of a member, whose place holds its coordinate so far."""
        coordinate = values[member.latent.number]

        def mapped() -> tuple[Array, Array]:
            own = _Map.of(member.latent, member.parts(values), self.parallel)
            companions = [values[place] for place in member.latent.companions]
            return own.forward(*member.latent.terms(stand_in, companions), coordinate)

        return lax.cond(
            stand_in.used, mapped, lambda: (coordinate, jnp.zeros((), coordinate.dtype))
        )

    def _pulled(
        self,
        member: LatentFunctions,
        stand_in: StandIn,
        values: list[Array],
        coordinate: Array,
        gradients: list[Array],
    ) -> list[Array]:
        """Pass the gradient in a member's value on to its coordinate and to its parents."""
        latent = member.latent
        places = {latent.number, *member.parents, *latent.companions}
        before = {place: gradients[place] for place in places}

        def pulled() -> dict[int, Array]:
            parts = member.parts(values)

            def forward(
                varying: Parts, companions: Sequence[Array], u: Array
            ) -> tuple[Array, Array]:
                own = _Map.of(latent, {**parts, **varying}, self.parallel)
                return own.forward(*latent.terms(stand_in, companions), u)

            varying = {name: parts[name] for name in member.varying}
            companions = [values[place] for place in latent.companions]
            _, pullback = jax.vjp(forward, varying, companions, coordinate)
            seeds, shared, own = pullback((before[latent.number], jnp.ones((), coordinate.dtype)))
            added = member.pullback(values, [seeds[name] for name in member.varying])
            after = before | {latent.number: own}
            for place, part in zip(
                member.parents + latent.companions, [*added, *shared], strict=True
            ):
                # A trajectory under a wrong force is still exact, but one under NaN is lost.
                after[place] += jnp.where(jnp.isfinite(part), part, 0)
            return after

        changed = lax.cond(stand_in.used, pulled, lambda: before)
        return [changed.get(place, gradient) for place, gradient in enumerate(gradients)]


class _Map(NamedTuple):
    """One latent variable's map, at given values of its parents."""

    latent: Latent
    prior: Prior
    """The prior of `x`, which is the variable as the model goes on to use it."""
    own: Independent | None
    """The value in terms of the noise, if its entries are independent under the prior."""
    offset: Array
    """Otherwise the value is `x` less this."""

    @classmethod
    def of(cls, latent: Latent, parts: Parts, parallel: bool) -> "_Map":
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
        slope = self.latent.arranged(in_value)
        return self.prior.gradient(slope * self.own.scale) if self.own else slope


def _series(latent: Latent, parts: Parts, parallel: bool) -> Series:
    *rows, length = latent.arranged_shape

    def joined(first: Array, rest: Array, count: int) -> Array:
        pieces = (first, count), (rest, length - count)
        return jnp.concatenate(
            [jnp.broadcast_to(jnp.moveaxis(p, latent.axis, -1), (*rows, n)) for p, n in pieces], -1
        )

    count, coefficient = latent.initial_steps, parts["coefficient"]
    drift, scale = (
        joined(parts[f"initial_{name}"], parts[name], count)
        if count
        else latent.arranged(parts[name])
        for name in ("location", "scale")
    )
    coefficient = joined(jnp.zeros_like(coefficient), coefficient, max(count, 1))
    return Series(drift, scale, coefficient, parallel)


def _joined(values: Sequence[Array]) -> Array:
    return jnp.concatenate([value.ravel() for value in values])
