"""The stages of `sample`, taken for one of many data sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import xarray as xr

from leapjet.config import SampleConfig
from leapjet.errors import CallError
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs
from leapjet.results import convergence
from leapjet.results.finish import finish_result
from leapjet.results.layout import plan_result
from leapjet.results.stopping import Stopping
from leapjet.results.storage import MemoryStorage
from leapjet.results.warm_starts import read_warm_start
from leapjet.runners.blas import blas_threads
from leapjet.runners.good_starts import with_good_starts
from leapjet.runners.loop import new_run
from leapjet.runners.run import Run
from leapjet.target.build import build_target

type Dataset = Mapping[str, Any]


class CheckedFit(NamedTuple):
    """A result, with the kinds of trouble that its convergence checks found."""

    result: xr.DataTree
    troubles: list[str]


class PreparedFit(NamedTuple):
    """A fit whose chains are ready to run."""

    run: Run
    storage: MemoryStorage
    stopping: Stopping

    def finish(self) -> CheckedFit:
        """Make the result, once the storage has had every block."""
        self.storage.flush()
        with blas_threads(self.run.config.blas_threads):
            result = finish_result(self.storage)
        graphs = self.run.target.graphs
        troubles = convergence.troubles(result, graphs) if self.run.config.checks else []
        if self.storage.shortfall:
            troubles.append("not reached target_ess")
        return CheckedFit(result, troubles)


def prepare(graphs: ModelGraphs, dataset: Dataset, config: SampleConfig) -> PreparedFit:
    """Build the target and the storage."""
    if not isinstance(dataset, Mapping):
        raise CallError(
            f"A data set is a dict from pm.Data names to arrays, not a "
            f"{type(dataset).__name__}. For a table, give dict(table[names])."
        )
    data = ModelData.read(graphs.model, dataset)
    target = with_good_starts(build_target(graphs, data, config), config)
    layout = plan_result(target, config)
    start = read_warm_start(config.warm_start, target.coordinates)
    storage = MemoryStorage(layout)
    return PreparedFit(new_run(target, start, config), storage, Stopping(storage))
