"""The reparameterization of a whole model: each latent variable's map, parents first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from leapjet.inference.arrays import AnyArray, select
from leapjet.inference.integrators import Evaluation, ModelPoint
from leapjet.inference.reparameterization.latent import (
    GaussianSite,
    Latent,
    LatentMap,
    Parts,
    joined,
)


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
    """A point of the model in the sampler's coordinates, and what it teaches of each site."""

    position: AnyArray
    gradient: AnyArray
    log_jacobian: AnyArray
    x: tuple[AnyArray, ...]
    slopes: tuple[AnyArray, ...]
    """The gradient in `x` of the downstream terms, with the coordinates of children held fixed."""
    covariates: tuple[AnyArray | None, ...]
    """What else each site follows, if anything: see `Latent.covariates`."""


class Reparameterization(NamedTuple):
    """A model's latent variables, parents first, inside a program."""

    members: Sequence[LatentFunctions]
    split: Callable[[Array], list[Array]]
    """Gives the continuous value variables in a position."""
    parallel: bool
    """Whether the device prefers few wide steps to many narrow ones, as a GPU does."""

    def evaluate(
        self, density: Callable[[Array], Evaluation], sites: Sequence[GaussianSite], position: Array
    ) -> Evaluation:
        """Evaluate a model's density, with the Jacobian, at a position in learnt coordinates."""
        coordinates = self.split(position)
        values, log_jacobian = list(coordinates), jnp.zeros((), position.dtype)
        for member, site in zip(self.members, sites, strict=True):
            values[member.latent.number], term = self._mapped(member, site, values)
            log_jacobian += term
        point = joined(values)
        logp, gradient, compensation, _ = density(point)
        gradients = self.split(gradient)
        for member, site in zip(self.members[::-1], sites[::-1], strict=True):
            coordinate = coordinates[member.latent.number]
            gradients = self._pulled(member, site, values, coordinate, gradients)
        rest = log_jacobian if compensation is None else log_jacobian + compensation
        return Evaluation(logp, joined(gradients), rest, ModelPoint(point, gradient))

    def transport(
        self, sites: Sequence[GaussianSite], points: Array, gradients: Array, count: Array
    ) -> Transported:
        """Express the model's first `count` points, with their gradients, in new coordinates."""
        if self.parallel:
            return jax.vmap(partial(self._transported, sites))(points, gradients)

        def write(row: Array, found: Transported) -> Transported:
            new = self._transported(sites, points[row], gradients[row])
            return jax.tree.map(
                partial(lax.dynamic_update_index_in_dim, index=row, axis=0), found, new
            )

        def blank(*shape: int) -> Array:
            return jnp.zeros((len(points), *shape), points.dtype)

        zeros = tuple(blank(*each.b.shape) for each in sites)
        shapes = [member.latent.covariates_shape for member in self.members]
        covariates = tuple(blank(*shape) if shape[-1] else None for shape in shapes)
        return lax.fori_loop(
            0, count, write, Transported(points, gradients, points[:, 0], zeros, zeros, covariates)
        )

    def _transported(
        self, sites: Sequence[GaussianSite], point: Array, gradient: Array
    ) -> Transported:
        values, gradients = self.split(point), self.split(gradient)
        coordinates, log_jacobian = list(values), jnp.zeros((), point.dtype)
        xs, slopes, covariates = [], [], []
        for member, site in zip(self.members[::-1], sites[::-1], strict=True):
            latent, number, parts = member.latent, member.latent.number, member.parts(values)
            own = LatentMap.of(latent, parts, self.parallel)
            terms = latent.terms(site, parts, [values[i] for i in latent.companions])
            x, coordinate, term = own.inverse(*terms, values[number])
            xs.append(x)
            covariates.append(latent.covariates(parts))
            slopes.append(own.slope(gradients[number] - member.prior_gradient(values)))
            coordinates[number] = jnp.where(site.used, coordinate, values[number])
            log_jacobian += jnp.where(site.used, term, 0)
            gradients = self._pulled(member, site, values, coordinate, gradients)
        taught = (tuple(each[::-1]) for each in (xs, slopes, covariates))
        return Transported(joined(coordinates), joined(gradients), log_jacobian, *taught)

    def _mapped(
        self, member: LatentFunctions, site: GaussianSite, values: list[Array]
    ) -> tuple[Array, Array]:
        """Give the value and log Jacobian of a member, whose place holds its coordinate so far."""
        coordinate = values[member.latent.number]

        def mapped() -> tuple[Array, Array]:
            parts = member.parts(values)
            own = LatentMap.of(member.latent, parts, self.parallel)
            companions = [values[place] for place in member.latent.companions]
            return own.forward(*member.latent.terms(site, parts, companions), coordinate)

        unmapped = coordinate, jnp.zeros((), coordinate.dtype)
        return self._if_used(site, mapped, unmapped)

    def _pulled(
        self,
        member: LatentFunctions,
        site: GaussianSite,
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
                own = LatentMap.of(latent, {**parts, **varying}, self.parallel)
                return own.forward(*latent.terms(site, {**parts, **varying}, companions), u)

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

        changed = self._if_used(site, pulled, before)
        return [changed.get(place, gradient) for place, gradient in enumerate(gradients)]

    def _if_used[T](self, site: GaussianSite, work: Callable[[], T], otherwise: T) -> T:
        """On a GPU a branch would wait for the host, so a map that is not used is computed too."""
        if self.parallel:
            return select(site.used, work(), otherwise)
        return lax.cond(site.used, work, lambda: otherwise)
