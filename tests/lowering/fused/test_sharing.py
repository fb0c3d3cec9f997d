"""Threads that share a pass over the data get exactly what each would get alone."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leapjet.backend.precision import FLOAT64
from leapjet.lowering.fused import sharing
from tests.lowering.fused.helpers import always_fuse, always_share, in_loops


def totals(data, w):
    x, group = data
    rates = jnp.exp(w[group] * x)
    return rates.sum(), jnp.zeros(3).at[group].add(rates * x)


def exact(data, w):
    x, group = data
    rates = np.exp(w[group] * x)
    return rates.sum(), np.bincount(group, rates * x, 3)


@pytest.mark.parametrize(("rows", "requests"), [(50, 256), (100_003, 256), (20_000, 2)])
def test_no_bit_depends_on_the_other_threads(rows, requests, monkeypatch):
    always_fuse(monkeypatch)
    always_share(monkeypatch)
    monkeypatch.setattr(sharing, "MOST_REQUESTS", requests)
    rng = np.random.default_rng(0)
    datasets = [[rng.normal(size=rows), rng.integers(3, size=rows)] for _ in range(2)]
    loops, _ = in_loops(totals, datasets[0], np.zeros(3))
    program = jax.jit(jax.vmap(loops, (None, None, 0)))
    with FLOAT64.scope():
        placed = [jax.device_put((loops.pack(data), data)) for data in datasets]
    # Requests to one loop differ in their data, their positions and the number of those.
    calls = [(n % 2, rng.normal(size=(1 + 2 * (n % 3 == 0), 3))) for n in range(120)]

    def run(call):
        with FLOAT64.scope():
            return [*map(np.asarray, program(*placed[call[0]], call[1]))]

    alone = [*map(run, calls)]
    with ThreadPoolExecutor(5) as pool:
        np.testing.assert_equal([*pool.map(run, calls)], alone)
    for (which, positions), found in zip(calls[:4], alone, strict=False):
        for w, *sums in zip(positions, *found, strict=True):
            np.testing.assert_allclose(np.hstack(sums), np.hstack(exact(datasets[which], w)), 1e-11)


def test_only_much_data_with_few_totals_is_shared():
    class Layout:
        blocks, block_bytes = 2**16, 2**10

    assert sharing.count_parts(Layout, 100) == sharing.PARTS
    assert sharing.count_parts(Layout, 100_000) == 1
    Layout.blocks = 2**10
    assert sharing.count_parts(Layout, 100) == 1
