"""Many fits in this process: side by side on a CPU's cores, or as one `vmap`."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from leapjet.backend.devices import usable_cores
from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError, OptimizationError
from leapjet.many.fit import CheckedFit, Dataset, PreparedFit, prepare
from leapjet.model.graphs import ModelGraphs
from leapjet.runners.drivers import Driver, Stacked
from leapjet.runners.loop import driver_for, run_together
from leapjet.target import guard

# A GPU's step costs about the same up to this many chains, or up to this much work.
STACKED_CHAINS = 1024
STACKED_COST = 2**25

type Outcomes = Generator[tuple[int, CheckedFit | Exception]]
"""The position of each data set, with its fit or its error, in the order in which they end."""


def fit_all(
    graphs: ModelGraphs, datasets: Sequence[Dataset], configs: Sequence[SampleConfig]
) -> Outcomes:
    """Fit each data set under its config. The configs differ only in their seeds."""
    first = configs[0]
    stacks = first.vectorised and first.engine == "leapjet" and len(first.devices) == 1
    return (_in_stacks if stacks else _on_threads)(graphs, datasets, configs)


def fit_one(
    graphs: ModelGraphs,
    dataset: Dataset,
    config: SampleConfig,
    stop: threading.Event | None = None,
) -> CheckedFit | Exception:
    """Fit one data set on this thread, unless `stop` is set meanwhile."""

    def alone(config: SampleConfig) -> CheckedFit:
        fit = prepare(graphs, dataset, config)
        outcome = dict(_finished({0: fit}, driver_for(fit.run), stop))[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return _attempt(partial(guard.guarded, alone, config))


def _on_threads(
    graphs: ModelGraphs, datasets: Sequence[Dataset], configs: Sequence[SampleConfig]
) -> Outcomes:
    # One thread more than there are cores runs while another waits for the interpreter.
    threads = min(len(datasets), usable_cores() + 1)
    if threads < len(datasets):
        configs = [replace(config, threads=1) for config in configs]
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, "leapjet-fit")
    try:
        positions = {
            pool.submit(fit_one, graphs, dataset, config, stop): position
            for position, (dataset, config) in enumerate(zip(datasets, configs, strict=True))
        }
        for future in as_completed(positions):
            yield positions[future], future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _in_stacks(
    graphs: ModelGraphs, datasets: Sequence[Dataset], configs: Sequence[SampleConfig]
) -> Outcomes:
    config = configs[0]
    most = min(len(datasets), max(STACKED_CHAINS // config.chains, 1))
    for positions in itertools.batched(range(len(datasets)), most):
        alike = defaultdict(list)
        for i in positions:
            fit = _attempt(partial(prepare, graphs, datasets[i], configs[i]))
            if isinstance(fit, Exception):
                yield i, fit
            else:
                alike[fit.run.target.code].append((i, fit))
        for group in alike.values():
            example = group[0][1].run
            cost = config.chains * max(example.target.cost, 1)
            room = int(
                np.clip(STACKED_COST // cost, 1, most if len(datasets) > most else len(group))
            )
            for part in map(dict, itertools.batched(group, room)):
                # Copies make up the number, so that a smaller stack compiles nothing.
                targets = [fit.run.target for fit in part.values()]
                targets += targets[:1] * (room - len(part))
                for i, outcome in _finished(part, Stacked(example.kernel, targets, config)):
                    if isinstance(outcome, OptimizationError):
                        plain = guard.without_optimizations(configs[i], outcome)
                        outcome = fit_one(graphs, datasets[i], plain)
                    yield i, outcome


def _finished(
    fits: dict[int, PreparedFit], driver: Driver, stop: threading.Event | None = None
) -> Outcomes:
    positions = list(fits)
    running, errors = set(fits), {}
    with closing(run_together([fit.run for fit in fits.values()], driver)) as blocks:
        for number, block in blocks:
            if stop and stop.is_set():
                raise KeyboardInterrupt
            position = positions[number]
            # A fit that has reached its target goes on with its stack, but keeps no more draws.
            if position not in running:
                continue
            if isinstance(block, LeapjetError):
                errors[position] = block.with_traceback(None)
            else:
                fits[position].stopping.take(block)
            if position in errors or fits[position].stopping.has_ended:
                running.remove(position)
            if not running:
                break
    for position, fit in fits.items():
        yield position, errors.get(position) or _attempt(fit.finish)


def _attempt[T](work: Callable[[], T]) -> T | Exception:
    """One data set's error must not cost the fits of the others."""
    try:
        return work()
    except Exception as error:
        return error.with_traceback(None)
