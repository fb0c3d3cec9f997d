"""Run a JAX function through fused loops, however little they would gain."""

import jax
import numpy as np

from leapjet.backend.precision import FLOAT64
from leapjet.lowering.fused import costs, plan, sharing
from leapjet.options.fused_loop import FUSED_LOOP, SHARING


def always_fuse(monkeypatch):
    """Make loops cost next to nothing, and take as few as 5 rows."""
    monkeypatch.setattr(costs, "of_loop", lambda totals: 1e-6)
    monkeypatch.setattr(costs, "least_of_loop", lambda: 0)
    monkeypatch.setitem(vars(FUSED_LOOP), "fewest_rows", 5)


def always_share(monkeypatch):
    """Cut every pass into parts that threads share, even if most parts are then empty."""
    monkeypatch.setitem(vars(SHARING), "least_shared_bytes", 0)
    monkeypatch.setattr(sharing, "count_parts", lambda *_: SHARING.most_parts)


def in_loops(function, data, *others):
    """Give the plan of `function(data, *others)`, and its results."""
    with FLOAT64.scope():
        loops = plan.planned(function, data, *others)
        results = jax.jit(loops)(loops.pack(data), data, *others)
    return loops, jax.tree.map(np.asarray, results)
