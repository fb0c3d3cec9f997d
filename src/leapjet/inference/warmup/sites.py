"""Fit each latent variable's Gaussian site to a window's draws, and decide whether it helps.

No density is evaluated: the draws and their gradients are all that is needed. The functions take
`xp`, and so serve both the host and the traced sampler.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from leapjet.inference.arrays import AnyArray, Namespace, median
from leapjet.inference.reparameterization.composition import Transported
from leapjet.inference.reparameterization.latent import GaussianSite, Latent
from leapjet.inference.warmup.mass_matrix import centred
from leapjet.options.reparameterization import REPARAMETERIZATION

TINY = 1e-30

type Sites = tuple[GaussianSite, ...]


class Evidence(NamedTuple):
    """A window's draws, and which of them count."""

    transport: Callable[[Sites], Transported]
    """Gives all draws in the coordinates of some sites, as (chain, draw, ...)."""
    length: AnyArray
    """The number of draws in each chain. Later rows are padding."""
    chains: AnyArray
    """Whether each chain is in the region of the others."""


class Learner(NamedTuple):
    """Learns the sites of a model's latent variables."""

    latents: tuple[Latent, ...]
    scales: np.ndarray
    """For each latent variable, whether its scale depends on each entry of a position.

    An intercept's own entries count too, since all that its map does to them is to scale them.
    """
    depth: int
    """The longest line of latent variables of which each is the parent of the next."""

    def listed(self, known: Mapping[str, GaussianSite], dtype: DTypeLike = float) -> Sites:
        """List the sites in order. One that is not known, or does not fit, is left unused."""

        def own(latent: Latent) -> GaussianSite:
            unused = latent.unused()
            found = known.get(latent.name, unused)
            # One that was learnt without its last siblings does not change with them.
            missing = unused.cross.shape[-1] - found.cross.shape[-1]
            if found.cross.ndim == 2 and 0 < missing <= len(latent.siblings):
                found = found._replace(cross=np.pad(found.cross, [(0, 0), (0, missing)]))
            fits = [*map(np.shape, found)] == [*map(np.shape, unused)]
            return (found if fits else unused).astype(dtype)

        return tuple(map(own, self.latents))

    def named(self, sites: Sites) -> dict[str, GaussianSite]:
        """Invert `listed`."""
        return {latent.name: each for latent, each in zip(self.latents, sites, strict=True)}

    def learn(self, sites: Sites, evidence: Evidence, xp: Namespace) -> Sites:
        """Estimate all sites anew, and use those that take a funnel out of the posterior.

        A funnel shows in the gradient of the scale, whose variance is the scale's precision given
        all other coordinates. That is least if they are independent of it. So a map helps as far as
        it shrinks the gradients of the variables that its scale is made of. What it does to a
        location is left out, since the mass matrix repairs a straight ridge.
        """
        count = len(self.latents)
        was_used = xp.stack([site.used for site in sites])
        # What is in use stays for half the gain, so that noise does not switch it to and fro.
        gains = [REPARAMETERIZATION.least_gains[each.form] for each in self.latents]
        needed = xp.asarray(gains) / xp.where(was_used, 2, 1)
        needed = xp.where(
            self._are_factors_of_effects(), -REPARAMETERIZATION.largest_loss_of_a_factor, needed
        )

        def using(sites: Sites, used: AnyArray) -> Sites:
            return tuple(each._replace(used=used[i]) for i, each in enumerate(sites))

        # A parent's slope depends on its children's maps, so each round settles one more level.
        def estimate(_: AnyArray, sites: Sites) -> Sites:
            # Intercepts are companions too, whose values are read from the position.
            used = [
                each.used & (not latent.effects)
                for latent, each in zip(self.latents, sites, strict=True)
            ]
            found = evidence.transport(using(sites, xp.stack(used)))
            taught = zip(self.latents, found.x, found.slopes, found.covariates, strict=True)
            return tuple(
                _fitted_intercept(x, g, covariates, evidence, xp)
                if latent.effects and covariates is not None
                else _fitted(latent, x, g, covariates, found.position, evidence, xp)
                for latent, x, g, covariates in taught
            )

        sites = _loop(self.depth, estimate, using(sites, xp.ones(count, bool)), xp)

        # The first round scores all maps together, and each later one tries to do without one.
        # An intercept's map helps only beside those of its effects, so it is tried after them too.
        turns = [-1, *range(count), *(i for i, each in enumerate(self.latents) if each.effects)]

        def compare(round_: AnyArray, best: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
            used, scores = best
            number = xp.asarray(turns)[round_]
            fewer = used & (xp.arange(count) != number)
            trial = _scores(evidence.transport(using(sites, fewer)), evidence, xp)
            counts = xp.asarray(self.scales)[number] & (trial != scores)
            gain = xp.where(counts, trial - scores, 0).sum()
            is_finite = (scores < np.inf).sum() >= (trial < np.inf).sum()
            stays = (round_ > 0) & is_finite & (gain > needed[number])
            return xp.where(stays, used, fewer), xp.where(stays, scores, trial)

        known = xp.stack([site.used for site in sites])
        blank = xp.zeros(self.scales.shape[1], sites[0].b.dtype)
        used, scores = _loop(len(turns), compare, (known, blank), xp)
        return using(sites, used & (scores < np.inf).all())

    def _are_factors_of_effects(self) -> np.ndarray:
        """Tell which latent variables are Cholesky factors on which another's scale depends."""
        is_factor = np.array([each.form == "cholesky" for each in self.latents])
        return is_factor & (self.scales & self.scales[~is_factor].any(axis=0)).any(axis=1)


def _loop[T](count: int, body: Callable[[Any, T], T], state: T, xp: Namespace) -> T:
    if xp is not np:
        return lax.fori_loop(0, count, body, state)
    for number in range(count):
        state = body(number, state)
    return state


def _moments(rows: AnyArray, evidence: Evidence, xp: Namespace) -> tuple[AnyArray, AnyArray]:
    """Give the mean of the draws that count, and their deviations from their own chain's mean."""
    chains, draws, *shape = rows.shape
    counts = evidence.chains[:, None, None] & (xp.arange(draws) < evidence.length)[:, None]
    flat = xp.where(counts, rows.reshape(chains, draws, math.prod(shape)), 0)
    mean = flat.sum(axis=(0, 1)) / counts.sum().astype(flat.dtype)
    return mean.reshape(shape), centred(flat, evidence.length, xp).reshape(chains * draws, *shape)


def _scores(found: Transported, evidence: Evidence, xp: Namespace) -> AnyArray:
    """Give the log of each coordinate's spread times its gradient's, which no scaling changes.

    It is infinite where any chain has no coordinate.
    """
    spreads = (xp.abs(_moments(rows, evidence, xp)[1]).sum(axis=0) for rows in found[:2])
    made = (xp.arange(found.position.shape[1]) < evidence.length)[:, None]
    is_finite = xp.isfinite(found.position + found.gradient + found.log_jacobian[..., None])
    return xp.where((is_finite | ~made).all(axis=(0, 1)), sum(map(xp.log, spreads)), np.inf)


def _fitted(
    latent: Latent,
    x: AnyArray,
    g: AnyArray,
    siblings: AnyArray | None,
    position: AnyArray,
    evidence: Evidence,
    xp: Namespace,
) -> GaussianSite:
    """Regress the downstream terms' slope as `g = b - a x + cross c`, for companions `c`.

    Each entry's siblings count among its companions.

    By Stein's lemma `a` is then their mean curvature. Where they are quadratic in `x` alone it is
    exact from few draws, even of chains that have yet to mix.
    """
    (x_mean, x), (g_mean, g) = _moments(x, evidence, xp), _moments(g, evidence, xp)
    rows = evidence.length * evidence.chains.sum()
    x_norm, g_norm = (xp.sqrt((part * part).sum(axis=0)) for part in (x, g))
    influence = x_norm * g_norm / rows.astype(x.dtype)
    counts = xp.isfinite(influence) & (
        influence > latent.has_blocks * REPARAMETERIZATION.least_influence
    )
    x_mean, g_mean = (xp.where(counts, part, 0) for part in (x_mean, g_mean))
    x_norm = xp.where(counts, x_norm, np.inf)
    x, g = xp.where(counts, x / x_norm, 0), xp.where(counts, g, 0)
    c_mean, c = _moments(position[..., np.array(latent.companion_entries, int)], evidence, xp)
    weights = _least_squares(c, xp)
    x_on_c, g_on_c = (xp.tensordot(part, weights, (0, 0)) for part in (x, g))
    x, g = (part - xp.tensordot(c, on_c, (1, -1)) for part, on_c in ((x, x_on_c), (g, g_on_c)))
    if siblings is not None:
        s_mean, s = _moments(siblings, evidence, xp)
        s_on_c = xp.tensordot(s, weights, (0, 0))
        s = xp.moveaxis(s - xp.tensordot(c, s_on_c, (1, -1)), 0, 1)
        weights = _least_squares(xp.where(xp.isfinite(s), s, 0), xp)
        (x, x_on_c), (g, g_on_c) = (
            _without_siblings(*pair, s, s_on_c, weights, xp) for pair in ((x, x_on_c), (g, g_on_c))
        )
        c_mean = xp.concatenate([xp.broadcast_to(c_mean, (len(s), len(c_mean))), s_mean], axis=-1)
    if not latent.has_blocks:
        own = _without_common_shift(x) if latent.form == "independent" else x
        a = xp.maximum(-(own * g).sum(axis=0) / ((own * x).sum(axis=0) + TINY), 0)
        cross = g_on_c + a[..., None] * x_on_c
        a = a / x_norm
        b = g_mean + a * x_mean - (cross * c_mean).sum(axis=-1)
        return GaussianSite(rows > 2 * cross.shape[-1], a, b, cross)
    a = _curvatures(x, xp.where(counts, g * x_norm, 0), xp) / x_norm[..., :, None]
    cross = g_on_c + a @ x_on_c
    a = a / x_norm[..., None, :]
    b = g_mean + (a * x_mean[..., None, :]).sum(axis=-1) - cross @ c_mean
    return GaussianSite(rows > 2 * (x.shape[-1] + len(c_mean)), a, b, cross)


def _fitted_intercept(
    x: AnyArray, g: AnyArray, variances: AnyArray, evidence: Evidence, xp: Namespace
) -> GaussianSite:
    """Fit the slope as `g = (m - x) / w`, where `w` is a weighted sum of 1 and the `variances`.

    The Fisher divergence, a sum of `w g^2 + (x - m)^2 / w`, is convex in the weights. Each round
    lowers it by a factor on each weight, so that all stay positive.
    """
    counts = evidence.chains[:, None] & (xp.arange(x.shape[1]) < evidence.length)
    counts = (counts & xp.isfinite(variances).all(axis=-1) & xp.isfinite(g).all(axis=-1))[..., None]
    x, g, v = (xp.where(counts, part, 0).reshape(counts.size, -1) for part in (x, g, variances))
    counts = counts.reshape(-1, 1)
    v = xp.concatenate([xp.ones_like(v[:, :1]), v], axis=1)

    def centre(w: AnyArray) -> AnyArray:
        return (x / w + g).sum(axis=0) / (counts / w).sum(axis=0)

    def improved(_: AnyArray, weights: AnyArray) -> AnyArray:
        w = v @ weights
        return weights * xp.sqrt(v.T @ (counts * (x - centre(w)) / w) ** 2 / (v.T @ g**2))

    # In the first round the typical draw has equal parts of each variance.
    typical = median(v, counts, xp)[:, None]
    spread = xp.abs(x - median(x, counts, xp)) * counts
    weights = spread.sum(axis=0) / xp.abs(g).sum(axis=0) / typical / len(typical)
    weights = _loop(REPARAMETERIZATION.intercept_rounds, improved, weights, xp)
    a = 1 / weights[0]
    parts = a, a * centre(v @ weights), (a * weights[1:]).T
    is_known = xp.stack([xp.isfinite(part).all() for part in parts]).all()
    return GaussianSite(is_known, *(xp.where(is_known, part, 0) for part in parts))


def _without_siblings(
    rest: AnyArray, on_c: AnyArray, s: AnyArray, s_on_c: AnyArray, weights: AnyArray, xp: Namespace
) -> tuple[AnyArray, AnyArray]:
    """Extend a regression on the companions to the siblings `s`, as (entry, draw, sibling).

    `rest` and `s` are the companions' residuals. The result is the new residual and coefficients.
    """
    on_s = xp.einsum("de,eds->es", rest, weights)
    on_c = on_c - xp.einsum("es,esc->ec", on_s, s_on_c)
    return rest - xp.einsum("es,eds->de", on_s, s), xp.concatenate([on_c, on_s], axis=-1)


def _without_common_shift(x: AnyArray) -> AnyArray:
    """Take out of each entry's deviations nearly all that they share with the other entries'.

    The data do not resist a shift of all entries that another term of the model makes up for, so
    it would hide their curvature.
    """
    if x.shape[1] < 3:
        return x
    common = x.sum(axis=1, keepdims=True) - x
    weight = (common * x).sum(axis=0) / ((common * common).sum(axis=0) + TINY)
    return x - REPARAMETERIZATION.removed_share * weight * common


def _least_squares(c: AnyArray, xp: Namespace) -> AnyArray:
    """Give the weight of each draw in each coefficient of a regression on `c`."""
    if not c.shape[-1]:
        return c
    norm = xp.sqrt((c * c).sum(axis=-2, keepdims=True))
    norm = xp.where(norm > 0, norm, 1)
    variances, vectors = xp.linalg.eigh((c / norm).mT @ (c / norm))
    return (
        (c / norm)
        @ (vectors / (xp.abs(variances)[..., None, :] + REPARAMETERIZATION.regularization))
        @ vectors.mT
        / norm
    )


def _curvatures(x: AnyArray, g: AnyArray, xp: Namespace) -> AnyArray:
    """Regress within each block, and take the nearest matrix that is positive semi-definite.

    Nearness is judged where the draws are uncorrelated, since there all entries err alike.
    """
    x, g = xp.moveaxis(x, 0, -1), xp.moveaxis(g, 0, -1)
    variances, vectors = xp.linalg.eigh(x @ x.mT)
    variances = xp.maximum(variances, 0)[..., None, :]
    whitening = vectors * xp.sqrt(variances) / (variances + REPARAMETERIZATION.regularization)
    slopes = -((vectors * xp.sqrt(variances)).mT @ g) @ (x.mT @ whitening)
    values, axes = xp.linalg.eigh((slopes + slopes.mT) / 2)
    root = whitening @ (axes * xp.sqrt(xp.maximum(values, 0))[..., None, :])
    return root @ root.mT
