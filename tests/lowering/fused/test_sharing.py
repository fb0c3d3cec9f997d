"""Threads that share a pass over the data get exactly what each would get alone."""

import ctypes
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leapjet.backend.precision import FLOAT64
from leapjet.lowering.fused import native, sharing
from leapjet.lowering.fused.helpers import RECRUIT, helping
from leapjet.options.fused_loop import SHARING
from tests.lowering.fused.helpers import always_fuse, always_share, in_loops


def totals(data, w):
    x, group = data
    rates = jnp.exp(w[group] * x)
    return rates.sum(), jnp.zeros(3).at[group].add(rates * x)


def exact(data, w):
    x, group = data
    rates = np.exp(w[group] * x)
    return rates.sum(), np.bincount(group, rates * x, 3)


@pytest.mark.parametrize(
    ("rows", "requests", "least"),
    [(50, 256, 0), (100_003, 256, 0), (20_000, 2, 0), (50_000, 256, np.inf)],
)
def test_no_bit_depends_on_the_other_threads(rows, requests, least, monkeypatch):
    always_fuse(monkeypatch)
    always_share(monkeypatch)
    monkeypatch.setitem(vars(SHARING), "most_requests", requests)
    monkeypatch.setitem(vars(SHARING), "least_shared_bytes", least)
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
    for threads, helpers in ((5, 0), (1, 3), (3, 2)):
        with helping(helpers), ThreadPoolExecutor(threads) as pool:
            np.testing.assert_equal([*pool.map(run, calls)], alone)
    for (which, positions), found in zip(calls[:4], alone, strict=False):
        for w, *sums in zip(positions, *found, strict=True):
            np.testing.assert_allclose(np.hstack(sums), np.hstack(exact(datasets[which], w)), 1e-11)


def test_only_much_work_with_few_totals_is_cut_into_parts():
    assert sharing.count_parts(1e6, 100) == SHARING.most_parts
    assert sharing.count_parts(1e5, 100) == 8
    assert sharing.count_parts(1e6, 100_000) == 1
    assert sharing.count_parts(1e3, 1) == 1


def test_xlas_pool_sends_as_many_helpers_as_the_only_fit_offers():
    arrived, released = queue.Queue(), threading.Event()

    @ctypes.CFUNCTYPE(ctypes.c_int32)
    def any_part():
        released.wait()
        arrived.put(threading.get_ident())
        return 0

    address = ctypes.cast(any_part, ctypes.c_void_p).value
    name = native.registered(f"""
declare void @{RECRUIT}(ptr, ptr, i32)
define internal void @loop(ptr %frame, ptr %a, i64 %m, ptr %b, i64 %n, ptr %c) {{
  call void @{RECRUIT}(ptr %frame, ptr inttoptr (i64 {address} to ptr), i32 5)
  ret void
}}""")
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((1,), np.float32))
    for offers, expected in (([], 0), ([3], 3), ([3, 3], 0), ([1], 1)):
        with ExitStack() as fits:
            for count in offers:
                fits.enter_context(helping(count))
            released.clear()
            call(np.ones((1, 1)), np.ones((1, 1))).block_until_ready()
            released.set()
        assert all(arrived.get(timeout=60) != threading.get_ident() for _ in range(expected))
        with pytest.raises(queue.Empty):
            arrived.get(timeout=0.1)
