"""Many fits on an executor. Each task carries the model, and a worker compiles it once."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from leapjet import config as requests
from leapjet.errors import CallError
from leapjet.many.local import Deliver
from leapjet.many.twin import Checked, Dataset, TwinJob, twin_of

_IMPORTED_BY = os.getpid()


def fit_all(
    executor: Any,
    model: bytes,
    datasets: Sequence[Dataset],
    seeds: Sequence[np.random.SeedSequence],
    arguments: Mapping[str, Any],
    deliver: Deliver,
) -> None:
    # A Dask client offers itself as a standard executor.
    pool = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    if not hasattr(pool, "submit"):
        raise CallError(
            "executor takes a concurrent.futures.Executor or a dask.distributed client, not a "
            f"{type(executor).__name__}."
        )
    futures = {}
    try:
        for position, (dataset, seed) in enumerate(zip(datasets, seeds, strict=True)):
            try:
                task = cloudpickle.dumps((dataset, seed, dict(arguments)))
                futures[pool.submit(fit_one, model, task)] = position
            except Exception as error:
                deliver(position, error)
        for future in as_completed(futures):
            try:
                result = pickle.loads(future.result())
            except Exception as error:
                result = error
            deliver(futures[future], result)
    finally:
        for future in futures:
            future.cancel()


def fit_one(model: bytes, task: bytes) -> bytes:
    if os.getpid() != _IMPORTED_BY:
        # JAX's threads do not survive a fork, which is how ProcessPoolExecutor starts on Linux.
        connection = _fresh_interpreter()
        connection.send((model, task))
        return connection.recv()
    dataset, seed, arguments = pickle.loads(task)
    result: Checked | Exception
    try:
        job = TwinJob(twin_of(model), dataset, requests.read(**arguments), seed, set())
        result = job.finish(lambda status: None)
    except Exception as error:
        result = error
    return cloudpickle.dumps(result)


@cache
def _fresh_interpreter() -> Connection:
    """It ends when this process does, which closes the connection."""
    ours, theirs = multiprocessing.Pipe()
    serving = f"import {__name__} as m; m.serve({theirs.fileno()})"
    code = f"import sys; sys.path[:] = {sys.path!r}; {serving}"
    with theirs:
        subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])
    return ours


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    try:
        while True:
            connection.send(fit_one(*connection.recv()))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return
