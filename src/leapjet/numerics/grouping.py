"""Segment sums without a scatter: repeated indices are read through tables made on the host.

A GPU carries out the writes of a scatter in no fixed order. So a sum differs in its last digits
from run to run, and of two values for one place either may stay. Reads have neither fault.

A table's shape follows from the number of indices and of places alone, so new data of the same
shape needs no new program.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

# Each stage adds up this many terms at a time. Wider stages are fewer, but read more padding.
WIDTH = 16


def summing_tables(places: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """Plan the sums of the terms that go to each of `length` places, for `sum_by_place`.

    Every table but the last is a stage. Its rows list results of the stage before that belong to
    one place, and are padded with 0, which stands for a zero. The last table says, for each place,
    which result of all the stages is its total.
    """
    count = size = len(places)
    results = np.argsort(places, kind="stable")
    owners, totals = places[results], np.zeros(length, np.int32)
    stages, earlier, reach = list[np.ndarray](), 0, 1
    while True:
        is_total = np.bincount(owners, minlength=length)[owners] == 1
        totals[owners[is_total]] = 1 + earlier + results[is_total]
        if reach >= count:
            return (*stages, totals)
        owners, results = owners[~is_total], results[~is_total]
        column = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % WIDTH
        # A place that is still open has more than `reach` terms, and at most one row that is short.
        rows = count // (reach * WIDTH) + min(length, count // (reach + 1))
        stage = np.zeros((rows, min(WIDTH, size)), np.int32)
        stage[np.cumsum(column == 0) - 1, column] = 1 + results
        stages.append(stage)
        owners = owners[column == 0]
        results, earlier, size, reach = np.arange(len(owners)), earlier + size, rows, reach * WIDTH


def sum_by_place(terms: Array, tables: Sequence[Array]) -> Array:
    """Add up `terms` along their first axis, as `summing_tables` has planned it."""
    *stages, totals = tables
    results = [terms]
    for stage in stages:
        results.append(_read(results[-1:], stage).sum(axis=1, dtype=terms.dtype))
    return _read(results, totals)


def last_writers(places: np.ndarray, length: int) -> np.ndarray:
    """Number, from 1, the last value that goes to each place. A place that gets none has 0."""
    writers = np.zeros(length, np.int32)
    np.maximum.at(writers, places, np.arange(1, len(places) + 1, dtype=np.int32))
    return writers


def replace_by_place(old: Array, values: Array, writers: Array) -> Array:
    """Put `values` into `old` along the first axis, as `last_writers` has planned it."""
    is_written = (writers > 0).reshape((-1,) + (1,) * (old.ndim - 1))
    return jnp.where(is_written, _read([values], writers), old)


def _read(parts: Sequence[Array], table: Array) -> Array:
    """Read the entries that the table numbers, from a zero followed by the parts."""
    joined = jnp.concatenate([jnp.zeros((1, *parts[0].shape[1:]), parts[0].dtype), *parts])
    return joined.at[table].get(mode="promise_in_bounds", wrap_negative_indices=False)
