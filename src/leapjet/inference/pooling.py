"""What `warmup` and `estimation` learn from a window's draws, computed inside a JAX program.

Shapes are fixed here, so masks choose the draws and the chains. Arrays are (chain, draw, ...).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference.chain import STATISTICS, Record
from leapjet.inference.estimation import CUTOFF, RIDGE
from leapjet.inference.metric import Metric

LP, STEP_SIZE = list(STATISTICS).index("lp"), list(STATISTICS).index("step_size")


def first_scale(gradients: Array) -> Array:
    scale = _median(jnp.abs(gradients), jnp.isfinite(gradients)) ** -0.5
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1)


def learn(record: Record, length: Array, metric: Metric) -> tuple[Metric, Array]:
    """The next metric from the first `length` rows, and the chains that share it."""
    made = jnp.arange(record.position.shape[1]) < length
    count = length.astype(record.position.dtype)
    (_, x), (_, g) = (_centred(rows, made, count) for rows in (record.position, record.gradient))
    spread, slope = jnp.sum(x * x, axis=1), jnp.sum(g * g, axis=1)
    own = _diagonal(spread / count, slope / count, metric.scale)
    pooled = _alike(record, made, count, own)
    member = pooled[:, None]
    spread, slope = (jnp.sum(part, axis=0, where=member) for part in (spread, slope))
    rows = count * pooled.sum().astype(count.dtype)
    scale = _diagonal(spread / rows, slope / rows, _median(own, member))
    metric = metric._replace(scale=jnp.where(member, scale, own))
    if len(metric.directions):
        x, g = (jnp.where(member[..., None], part, 0) for part in (x / scale, g * scale))
        directions, stretch = _correction(x, g, rows)
        metric = metric._replace(directions=directions[None], stretch=(member * stretch)[:, None])
    return metric, pooled


def final_step_sizes(record: Record, length: Array, pooled: Array) -> Array:
    """The mean over the window's later part, shared by the chains that roughly agree."""
    draw = jnp.arange(record.statistics.shape[1])
    later = (draw >= length // 4) & (draw < length)
    logs = jnp.mean(jnp.log(record.statistics[..., STEP_SIZE]), axis=1, where=later)
    agreeing = pooled & (jnp.abs(logs - _median(logs, True)) < np.log(2))
    return jnp.exp(jnp.where(agreeing, jnp.mean(logs, where=agreeing), logs))


def _median(values: Array, among: Array | bool) -> Array:
    """Along the first axis; the upper of two middle values, and infinity among none."""
    among = jnp.broadcast_to(among, values.shape)
    ordered = lax.sort(jnp.where(among, values, np.inf), dimension=0)
    middle = among.sum(axis=0, keepdims=True, dtype=np.int32) // 2
    return jnp.take_along_axis(ordered, middle, axis=0, mode="clip")[0]


def _centred(rows: Array, made: Array, count: Array) -> tuple[Array, Array]:
    """Each chain's mean, and the deviations from it. The rows not made are zero."""
    # Measured from the first row, a constant has no deviation at all, not even by rounding.
    offsets = jnp.where(made[:, None], rows - rows[:, :1], 0)
    mean = offsets.sum(axis=1, keepdims=True) / count
    return (rows[:, :1] + mean)[:, 0], jnp.where(made[:, None], offsets - mean, 0)


def _diagonal(spread: Array, slope: Array, otherwise: Array) -> Array:
    scale = jnp.sqrt(jnp.where(slope > 0, jnp.sqrt(spread / slope), spread))
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, otherwise)


def _alike(record: Record, made: Array, count: Array, scales: Array) -> Array:
    """The chains that move, at the typical log density and with the typical scales."""
    moved = (record.position[:, 1:] != record.position[:, :-1]).any(axis=-1)
    moving = (moved & made[1:]).sum(axis=1) >= 2
    level, deviations = _centred(record.statistics[..., LP, None], made, count)
    levels = jnp.concatenate([level, jnp.sqrt(jnp.sum(deviations**2, axis=1) / count)], axis=1)
    typical, noise = _median(levels, moving[:, None])
    near = moving & (jnp.abs(level[:, 0] - typical) <= 5 + 5 * noise)
    logs = jnp.log(scales)
    return near & (jnp.mean((logs - _median(logs, near[:, None])) ** 2, axis=1) < 1)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _correction(x: Array, g: Array, rows: Array) -> tuple[Array, Array]:
    """The directions and stretches of `S` in `S cov(g) S = cov(x)`, once the rows determine it."""
    size = x.shape[-1]
    spread, slope = (_product(a.reshape(-1, size).T, a.reshape(-1, size)) for a in (x, g))
    ridge = RIDGE * jnp.sqrt(jnp.trace(spread) * jnp.trace(slope)) / size
    spread, slope = (matrix + ridge * jnp.eye(size, dtype=x.dtype) for matrix in (spread, slope))
    values, vectors = jnp.linalg.eigh(slope)
    half, inverse_half = vectors * jnp.sqrt(values), vectors / jnp.sqrt(values)
    values, vectors = jnp.linalg.eigh(_product(half.T, _product(spread, half)))
    factor = _product(inverse_half, vectors) * jnp.maximum(values, values[-1] * 1e-15) ** 0.25
    variances, vectors = jnp.linalg.eigh(_product(factor, factor.T))
    variances = jnp.maximum(variances, RIDGE)
    known = (rows >= 3 * size) & jnp.isfinite(vectors).all() & jnp.isfinite(variances).all()
    kept = known & (jnp.abs(jnp.log(variances)) > np.log(CUTOFF))
    return jnp.where(known, vectors.T, 0), jnp.where(kept, jnp.sqrt(variances) - 1, 0)
