"""The time of one gradient with fused loops and without: `python -m benchmarks.gradients`."""

import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax

from benchmarks import large_models, models, pages
from leapjet.backend import executables
from leapjet.backend.upstream.jax import WIDE_VECTORS
from leapjet.config import SampleConfig
from leapjet.inference.independence import ROUND
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.options.fused_loop import FUSED_LOOP, SHARING
from leapjet.target.build import build_target
from leapjet.target.target import Target

CASES = large_models.CASES | {n: models.CASES[n] for n in ("logistic_large", "item_response")}
CALLS, REPEATS = 8, 9


def _target(model: Any, least_cost: float) -> Target:
    with mock.patch.dict(vars(FUSED_LOOP), least_cost=least_cost):
        config = SampleConfig.from_arguments(device="cpu", reparameterize=False)
        return build_target(ModelGraphs(model), ModelData(), config)


def _timer(target: Target, in_batches: bool) -> Callable[[], float]:
    """Compile calls that wait for one another, as a chain's do. Time them for each position."""
    point = next(target.starts[0].candidates(np.random.default_rng(0)))
    start, _ = target.coordinates.from_model(point)
    count = ROUND if in_batches else 1
    operands = (target.arguments, np.tile(start, (count, 1)))

    def calls(arguments: Any, positions: jax.Array) -> jax.Array:
        def step(_: int, x: jax.Array) -> jax.Array:
            if in_batches:
                return x + 1e-30 * target.code.log_densities(arguments, x)[:, None]
            found = target.code.functions(arguments).density(x[0], ())
            return x + 1e-30 * (found.gradient + found.logp)

        return lax.fori_loop(0, CALLS, step, positions)

    with target.precision.scope():
        lowered = executables.lower(calls, operands, target.device)
        program = executables.executable(lowered, target.device, WIDE_VECTORS)

    def microseconds() -> float:
        with target.precision.scope():
            started = time.perf_counter()
            program(*operands).block_until_ready()
            return 1e6 * (time.perf_counter() - started) / (CALLS * count)

    return microseconds


def _row(name: str) -> list[str]:
    model = CASES[name]()
    targets = [_target(model, math.inf), _target(model, FUSED_LOOP.least_cost)]
    if not targets[1].code.loops:
        return [name, "no loop", *[""] * 6]
    row = [name, f"{sum(x.nbytes for x in targets[1].arguments.density.packed) / 1e6:.1f}"]
    for in_batches in (False, True):
        timers = [_timer(target, in_batches) for target in targets]
        # They take turns, so that a slow spell of the machine falls on both.
        plain, fused = np.median([[timer() for timer in timers] for _ in range(REPEATS)], axis=0)
        row += [f"{plain:,.0f}", f"{fused:,.0f}", f"{plain / fused:.1f}"]
    return row


def _with_every_core(rows: int) -> list[str]:
    """Time the gradients of a logistic regression while every core runs a chain."""
    cores, timers = os.cpu_count() or 1, []
    for least in (math.inf, 0):
        with mock.patch.dict(vars(SHARING), least_shared_bytes=least):
            target = _target(models.logistic(rows, 50), FUSED_LOOP.least_cost)
            timers.append(_timer(target, in_batches=False))
    with ThreadPoolExecutor(cores) as pool:

        def together(timer: Callable[[], float]) -> float:
            return np.median(list(pool.map(lambda _: timer(), range(4 * cores))))

        alone, shared = np.median([[*map(together, timers)] for _ in range(REPEATS)], axis=0)
    megabytes = sum(x.nbytes for x in target.arguments.density.packed) / 1e6
    return [f"{megabytes:.0f}", f"{alone:,.0f}", f"{shared:,.0f}", f"{alone / shared:.2f}"]


def main() -> None:
    header = ["Model", "MB read", "Gradient: µs in XLA", "Fused", "Ratio"]
    header += ["Density in a batch: µs in XLA", "Fused", "Ratio"]
    table = pages.table(header, map(_row, sys.argv[1:] or CASES))
    header = ["MB read", "Gradient on every core: µs in passes of their own", "Shared", "Ratio"]
    table += "\n\n" + pages.table(header, map(_with_every_core, (25_000, 50_000, 100_000, 400_000)))
    print(table)
    if not sys.argv[1:]:
        pages.publish("benchmarks.md", "gradients", f"{table}\n\n{pages.conditions('llvmlite')}")


if __name__ == "__main__":
    main()
