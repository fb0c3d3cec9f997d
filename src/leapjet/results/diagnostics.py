"""Compute R-hat and the effective sample size of many entries, given as (entry, chain, draw).

They are ArviZ's statistics, for all entries at once. Every fit waits for them, and on 1,000 entries
of 4,000 draws they take a fifth of the time of ArviZ's loop (0.7 s beside 3.5 s on an AMD EPYC).
"""

import numpy as np
import scipy.fft
import scipy.special

BATCHES = 10


def suspicion(entries: np.ndarray) -> np.ndarray:
    """Score each entry in four rough ways, which are large where R-hat is large or ESS small.

    This avoids a full sort: clipping stands in for ranks, and the variance of batch means for the
    autocorrelations.
    """
    count, chains, draws = entries.shape
    length = draws // (2 * BATCHES)
    few = np.sort(entries[..., :: max(draws // 32, 1)].reshape(count, -1).astype(float), axis=1)
    low, middle, high = (few[:, few.shape[1] * i // 6, None, None] for i in (1, 3, 5))
    spread = np.where(high > low, high - low, 1)
    rows = entries[..., draws - 2 * BATCHES * length :]
    with np.errstate(all="ignore"):
        scores = np.subtract(rows, middle, out=np.empty_like(rows, np.float32), casting="unsafe")
        scores *= (1 / spread).astype(np.float32)
        scores = scores.clip(-1.5, 1.5, out=scores).reshape(count, 2 * chains, BATCHES, length)
        squares = np.einsum("ijkl,ijkl->i", scores, scores) / (2 * chains * BATCHES * length)
        bulk, tails = scores.mean(axis=-1), np.abs(scores, out=scores).mean(axis=-1)
        variances = [squares - means.mean(axis=(1, 2)) ** 2 for means in (bulk, tails)]
        return np.nan_to_num(
            [
                bulk.mean(axis=2).var(axis=1) / variances[0],
                tails.mean(axis=2).var(axis=1) / variances[1],
                bulk.var(axis=(1, 2)) / variances[0],
                tails.var(axis=(1, 2)) / variances[1],
            ]
        )


def rhat_and_ess(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute rank-normalised split R-hat and bulk ESS (Vehtari and others, 2021)."""
    bulk, tails = _split_scores(entries)
    with np.errstate(all="ignore"):
        # An entry that never varies has neither.
        rhat = np.nan_to_num(np.fmax(_rhat(bulk), _rhat(tails)), nan=1.0)
        return rhat, np.nan_to_num(_ess(bulk), nan=np.inf)


def nested_rhat(entries: np.ndarray, superchains: int) -> np.ndarray:
    """Compute rank-normalised nested R-hat (Margossian and others, 2024).

    Chain `i` belongs to superchain `i % superchains`, whose chains must share a start. Their mean
    then keeps what each remembers of that start, and loses most of the noise of a short chain.
    """
    members = np.tile(np.arange(entries.shape[1]) % superchains, 2)

    def of(scores: np.ndarray) -> np.ndarray:
        means, variances = scores.mean(axis=-1), scores.var(axis=-1, ddof=1)
        groups = [(means[:, members == k], variances[:, members == k]) for k in range(superchains)]
        between = np.var([m.mean(axis=1) for m, _ in groups], axis=0, ddof=1)
        within = np.mean([m.var(axis=1, ddof=1) + v.mean(axis=1) for m, v in groups], axis=0)
        return np.sqrt(1 + between / within)

    with np.errstate(all="ignore"):
        return np.nan_to_num(np.fmax(*map(of, _split_scores(entries))), nan=1.0)


def tail_ess(entries: np.ndarray) -> np.ndarray:
    """Compute the lesser ESS of the 5% and 95% quantiles (Vehtari and others, 2021)."""
    halves = _halves(entries)
    ordered = np.sort(entries.reshape(len(entries), -1), axis=1)
    last = ordered.shape[1] - 1
    limits = ordered[:, [last // 20, 19 * last // 20]].T[..., None, None]
    with np.errstate(all="ignore"):
        lower, upper = (_ess((halves <= limit).astype(np.float32)) for limit in limits)
    return np.nan_to_num(np.fmin(lower, upper), nan=np.inf, posinf=np.inf)


def variance_error(entries: np.ndarray) -> np.ndarray:
    """Compute the Monte Carlo error of each entry's variance, relative to that variance."""
    squares = (entries - entries.mean(axis=(1, 2), keepdims=True, dtype=float)) ** 2
    with np.errstate(all="ignore"):
        squares /= squares.mean(axis=(1, 2), keepdims=True)
        errors = squares.std(axis=(1, 2)) / np.sqrt(_ess(_halves(squares)))
    # An entry that never varies has no error.
    return np.nan_to_num(errors)


def correlations(entries: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Correlate each entry with one series of (chain, draw). An entry that never varies gives 0."""
    rows = entries.reshape(len(entries), -1).astype(float)
    rows -= rows.mean(axis=1, keepdims=True)
    column = other.ravel() - other.mean()
    squares = np.einsum("ij,ij->i", rows, rows) * (column @ column)
    return np.nan_to_num(rows @ column / np.sqrt(squares), posinf=0, neginf=0)


def _halves(entries: np.ndarray) -> np.ndarray:
    half = entries.shape[-1] // 2
    return np.concatenate([entries[..., :half], entries[..., -half:]], axis=1)


def _split_scores(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each half chain's normal scores of its draws, and of their distances from the median."""
    count, chains, draws = entries.shape
    rows = _halves(entries).reshape(count, -1)
    bulk, ordered = _normal_scores(rows)
    median = ordered[:, rows.shape[1] // 2 - 1 :][:, :2].mean(axis=1, keepdims=True)
    tails, _ = _normal_scores(np.abs(rows - median))
    shape = count, 2 * chains, draws // 2
    return bulk.reshape(shape), tails.reshape(shape)


def _normal_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each value's normal quantile by rank, and the sorted rows. Ties share a mean rank."""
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
    """Estimate the effective sample size by Geyer's (1992) initial monotone sequence."""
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
