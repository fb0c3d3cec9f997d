"""A private copy of a model, whose data can be replaced without touching the user's."""

import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable

from leapjet.config import Request
from leapjet.errors import CallError
from leapjet.model.data import read_overrides
from leapjet.pipeline.job import Job
from leapjet.results import convergence
from leapjet.runners.interface import NoStart, Status

type Dataset = Mapping[str, Any]
type Checked = tuple[xr.DataTree, list[str]]
"""A fit, with the kinds of trouble that its convergence checks found."""


class Twin:
    def __init__(self, pickled: bytes) -> None:
        self.model = model = pickle.loads(pickled)
        variables = (*model.data_vars, *model.dim_lengths.values())
        self._own = {v: v.get_value() for v in variables if isinstance(v, SharedVariable)}
        self._coords = dict(model.coords)
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, dataset: Dataset) -> Iterator[None]:
        """One thread at a time sees the model, with this data. A resized dim loses its labels."""
        if not isinstance(dataset, Mapping):
            raise CallError(
                f"A data set is a dict from pm.Data names to arrays, not a "
                f"{type(dataset).__name__}. For a table, give dict(table[names])."
            )
        with self._lock:
            values = self._own | read_overrides(self.model, dataset)
            for variable, value in values.items():
                dense = isinstance(value, np.ndarray)
                variable.set_value(value.astype(variable.dtype) if dense else value, borrow=True)
            for dim, labels in self._coords.items():
                if labels is not None and (length := self.model.dim_lengths[dim]) in values:
                    count = int(values[length])
                    self.model.set_dim(dim, count, labels if len(labels) == count else range(count))
            yield

    def shapes(self) -> Hashable:
        return tuple(variable.get_value(borrow=True).shape for variable in self._own)


@lru_cache(maxsize=2)
def _twin(pickled: bytes) -> Twin:
    return Twin(pickled)


_LOADING = threading.Lock()


def twin_of(pickled: bytes) -> Twin:
    """Kept, with all that has been compiled for it, for the next fits of the same model."""
    with _LOADING:
        return _twin(pickled)


class TwinJob:
    """The fit of one data set. `rehearsed` has the shapes whose result is known to be storable."""

    def __init__(
        self,
        twin: Twin,
        dataset: Dataset,
        request: Request,
        seed: np.random.SeedSequence,
        rehearsed: set[Hashable],
    ) -> None:
        self._twin, self._dataset, self._checks = twin, dataset, request.checks
        with twin.holding(dataset):
            self._job = Job(twin.model, request, seed, rehearse=twin.shapes() not in rehearsed)
            rehearsed.add(twin.shapes())
            self._keeper = self._job.in_memory()
        self.problem = self._job.fitting.problem

    def finish(self, report: Callable[[Status], None], **choices: Any) -> Checked:
        try:
            outcome = self._job.run(self._keeper, report, **choices)
        except NoStart as failure:
            with self._twin.holding(self._dataset):
                raise self._job.fitting.explain(failure) from None
        if outcome.interrupted:
            raise KeyboardInterrupt
        with self._twin.holding(self._dataset):
            fit = self._job.result(self._keeper, outcome)
        return fit, convergence.troubles(fit, self._twin.model) if self._checks else []
