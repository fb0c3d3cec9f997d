"""Many fits in this process: side by side on a CPU's cores, or as one `vmap`."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leapjet.backend.devices import usable_cores
from leapjet.config import Request
from leapjet.many.together import Together
from leapjet.many.twin import Checked, Dataset, Twin, TwinJob
from leapjet.runners.interface import Status

# A GPU's step costs about the same up to this many chains, or up to this much work.
STACKED_CHAINS = 1024
STACKED_WORK = 2**25

type Deliver = Callable[[int, Checked | Exception], None]


def fit_all(
    twin: Twin,
    datasets: Sequence[Dataset],
    seeds: Sequence[np.random.SeedSequence],
    request: Request,
    deliver: Deliver,
) -> None:
    stop, rehearsed = threading.Event(), set[Hashable]()

    def report(status: Status) -> None:
        if stop.is_set():
            raise KeyboardInterrupt

    def attempt(position: int, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            if not stop.is_set():
                deliver(position, error.with_traceback(None))
            return None

    def prepare(position: int, request: Request) -> TwinJob | None:
        return attempt(
            position, lambda: TwinJob(twin, datasets[position], request, seeds[position], rehearsed)
        )

    def finish(position: int, job: TwinJob | None, **choices: Any) -> None:
        if job and (result := attempt(position, lambda: job.finish(report, **choices))):
            deliver(position, result)

    def on_threads(tasks: Sequence[Callable[[], None]], threads: int) -> None:
        pool = ThreadPoolExecutor(threads, "leapjet-fit")
        try:
            for future in [pool.submit(task) for task in tasks]:
                future.result()
        except BaseException:
            stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def seated(together: Together, seat: int, position: int, job: TwinJob) -> None:
        try:
            finish(position, job, driver=partial(together.driver, seat))
        finally:
            together.leave()

    options, count = request.options, len(datasets)
    if not options.vectorised or request.engine != "leapjet" or len(request.devices) > 1:
        # One thread more than there are cores runs while another waits for the interpreter.
        threads = min(count, usable_cores() + 1)
        each = replace(request, options=replace(options, threads=1)) if threads < count else request
        on_threads(
            [partial(lambda i: finish(i, prepare(i, each)), i) for i in range(count)], threads
        )
        return
    most = min(count, max(STACKED_CHAINS // options.chains, 1))
    for first in range(0, count, most):
        alike = defaultdict(list)
        for position in range(first, min(first + most, count)):
            if job := prepare(position, request):
                alike[id(job.problem.programs)].append((position, job))
        for jobs in alike.values():
            work = options.chains * max(jobs[0][1].problem.work, 1)
            room = int(np.clip(STACKED_WORK // work, 1, most if count > most else len(jobs)))
            for start in range(0, len(jobs), room):
                part = jobs[start : start + room]
                together = Together([job.problem for _, job in part], room)
                tasks = [partial(seated, together, seat, *pair) for seat, pair in enumerate(part)]
                on_threads(tasks, len(tasks))
