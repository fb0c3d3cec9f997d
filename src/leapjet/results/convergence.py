"""PyMC's convergence warnings, without the wait.

ArviZ takes longer over a thousand parameters than sampling them does. So R-hat and ESS are first
computed for all entries at once, and PyMC's own check sees only the worst.
"""

from collections.abc import Iterator

import numpy as np
import scipy.fft
import scipy.special
import xarray as xr
from pymc.model.core import BaseModel
from pymc.stats import convergence

BLOCK_ENTRIES = 2**18


def warn(fit: xr.DataTree, model: BaseModel) -> None:
    posterior = fit["posterior"]
    chains, draws = posterior.sizes.get("chain", 0), posterior.sizes.get("draw", 0)
    names = [rv.name for rv in model.free_RVs if rv.name in posterior and posterior[rv.name].size]
    messages = convergence.warn_divergences(fit) + convergence.warn_treedepth(fit)
    if names:
        worst = [*_suspects([posterior[name].values for name in names])] if draws >= 100 else []
        if worst or draws < 100 or chains < 4:
            shown = np.stack(
                worst or [np.random.default_rng(0).normal(size=(chains, draws))], axis=-1
            )
            excerpt = xr.Dataset({names[0]: (("chain", "draw", "entry of"), shown)})
            found = convergence.run_convergence_checks(
                xr.DataTree.from_dict({"posterior": excerpt}), model
            )
            messages += [m for m in found if worst or m.kind != convergence.WarningType.CONVERGENCE]
    convergence.log_warnings(messages)


def _suspects(variables: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The entries with the largest R-hat and the least ESS, if they come near PyMC's limits."""
    chains, draws = variables[0].shape[:2]
    columns = [variable.reshape(chains, draws, -1) for variable in variables]
    entries = (
        np.concatenate(columns, axis=-1) if sum(c.size for c in columns) < BLOCK_ENTRIES else None
    )
    width = max(BLOCK_ENTRIES // (chains * draws), 1)
    highest, lowest = (1.0099, None), (102.0 * chains, None)
    for part in columns if entries is None else [entries]:
        for start in range(0, part.shape[-1], width):
            block = np.moveaxis(part[..., start : start + width], -1, 0)
            rhat, ess = rhat_and_ess(block)
            if rhat.max() > highest[0]:
                highest = rhat.max(), block[rhat.argmax()]
            if ess.min() < lowest[0]:
                lowest = ess.min(), block[ess.argmin()]
    yield from (entry for _, entry in (highest, lowest) if entry is not None)


def rhat_and_ess(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS (Vehtari et al., 2021) of (entry, chain, draw)."""
    count, chains, draws = entries.shape
    half = draws // 2
    rows = np.concatenate([entries[..., :half], entries[..., -half:]], axis=1).reshape(count, -1)
    bulk, ordered = _normal_scores(rows)
    median = ordered[:, rows.shape[1] // 2 - 1 :][:, :2].mean(axis=1, keepdims=True)
    tails, _ = _normal_scores(np.abs(rows - median))
    bulk, tails = (scores.reshape(count, 2 * chains, half) for scores in (bulk, tails))
    with np.errstate(all="ignore"):
        # An entry that never varies has neither.
        rhat = np.nan_to_num(np.fmax(_rhat(bulk), _rhat(tails)), nan=1.0)
        return rhat, np.nan_to_num(_ess(bulk), nan=np.inf)


def _normal_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's normal quantile by its rank, ties sharing their mean rank; and the sorted rows."""
    length = rows.shape[1]
    order = rows.argsort(axis=1) + length * np.arange(len(rows))[:, None]
    ordered = rows.ravel()[order]
    new = np.ones(rows.shape, bool)
    new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(new)
    runs = np.diff(starts, append=rows.size)
    ranks = 1 + np.arange(2 * length - 1) / 2
    table = scipy.special.ndtri((ranks - 3 / 8) / (length + 1 / 4)).astype(np.float32)
    scores = np.empty(rows.size, np.float32)
    scores[order.ravel()] = np.repeat(table[2 * (starts % length) + runs - 1], runs)
    return scores.reshape(rows.shape), ordered


def _variances(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    length = scores.shape[-1]
    within = scores.var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (length - 1) / length + scores.mean(axis=-1).var(axis=-1, ddof=1)


def _rhat(scores: np.ndarray) -> np.ndarray:
    within, total = _variances(scores)
    return np.sqrt(total / within)


def _ess(scores: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    _, chains, length = scores.shape
    padded = scipy.fft.next_fast_len(2 * length, real=True)
    spectrum = scipy.fft.rfft(scores - scores.mean(axis=-1, keepdims=True), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = scipy.fft.irfft(power, padded)[:, : length - length % 2] / length
    within, total = _variances(scores)
    correlation = 1 - (within[:, None] - covariance) / total[:, None]
    correlation[:, 0] = 1
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    time = 2 * np.maximum(pairs, 0).sum(axis=1) - 1
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
