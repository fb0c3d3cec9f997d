"""Many fits on an executor. Each task carries the model, and a worker compiles it once."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from functools import cache, lru_cache
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from pymc.model.core import BaseModel

from leapjet.config import SampleConfig
from leapjet.errors import CallError, LeapjetError
from leapjet.many import local
from leapjet.many.fit import Dataset
from leapjet.model.graphs import ModelGraphs

_LOADING = threading.Lock()
_IMPORTED_BY = os.getpid()


def fit_all(
    executor: Any,
    model: BaseModel,
    datasets: Sequence[Dataset],
    seeds: Sequence[np.random.SeedSequence],
    arguments: Mapping[str, Any],
) -> local.Outcomes:
    """Submit a task for each data set. `arguments` are those of `sample`, read by the worker."""
    # A Dask client offers itself as a standard executor.
    pool = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    if not hasattr(pool, "submit"):
        raise CallError(
            "executor takes a concurrent.futures.Executor or a dask.distributed client, not a "
            f"{type(executor).__name__}."
        )
    pickled = cloudpickle.dumps(model)
    futures = {}
    try:
        for position, (dataset, seed) in enumerate(zip(datasets, seeds, strict=True)):
            try:
                task = cloudpickle.dumps((dataset, seed, dict(arguments)))
                futures[pool.submit(fit_one, pickled, task)] = position
            except Exception as error:
                yield position, error
        for future in as_completed(futures):
            try:
                result = pickle.loads(future.result())
            except Exception as error:
                result = error
            yield futures[future], result
    finally:
        for future in futures:
            future.cancel()


def fit_one(model: bytes, task: bytes) -> bytes:
    """Run one task on a worker, and return its pickled fit or error."""
    if os.getpid() != _IMPORTED_BY:
        # JAX's threads do not survive a fork, which is how ProcessPoolExecutor starts on Linux.
        connection = _fresh_interpreter()
        connection.send((model, task))
        return connection.recv()
    dataset, seed, arguments = pickle.loads(task)
    try:
        config = replace(SampleConfig.from_arguments(**arguments), seed=seed)
    except LeapjetError as error:
        return cloudpickle.dumps(error)
    with _LOADING:
        graphs = ModelGraphs(_loaded(model))
    return cloudpickle.dumps(local.fit_one(graphs, dataset, config))


@lru_cache(maxsize=2)
def _loaded(model: bytes) -> BaseModel:
    """Keep a model, with all that has been compiled for it, for the next tasks."""
    return pickle.loads(model)


@cache
def _fresh_interpreter() -> Connection:
    """Start a process to serve tasks. It ends when this one closes the connection."""
    ours, theirs = multiprocessing.Pipe()
    serving = f"import {__name__} as m; m.serve({theirs.fileno()})"
    code = f"import sys; sys.path[:] = {sys.path!r}; {serving}"
    with theirs:
        subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])
    return ours


def serve(descriptor: int) -> None:
    """Run tasks from a connection until it closes."""
    connection = Connection(descriptor)
    try:
        while True:
            connection.send(fit_one(*connection.recv()))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return
