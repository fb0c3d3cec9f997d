"""Draws on their way from the sampler into a result, and a result that is held in memory."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import xarray as xr

from leapjet.backend.memory import allocate
from leapjet.inference.chain import STATISTICS, Record
from leapjet.results.tree import Labels, statistics_dataset
from leapjet.runners.interface import Options, State
from leapjet.target.outputs import Outputs

BLOCK_BYTES = 32 * 2**20
# The sampler's buffers, the batches of Deterministics, and a block.
WORKING_BYTES = 512 * 2**20
# The length to plan for, where a warm-up is kept and ends by itself.
LIKELY_TUNE = 300
WAY_OUT = "Keep fewer variables with var_names=, or write the draws to disk with store=."


class Keeping:
    """What every keeper does: turn records into the user's variables, a block at a time."""

    saved: State | None = None

    def __init__(
        self, outputs: Outputs, labels: Labels, options: Options, seed: np.random.SeedSequence
    ) -> None:
        self._outputs, self._labels, self._options = outputs, labels, options
        self._words = seed.generate_state(4).reshape(2, 2)
        entries = sum(math.prod(form.shape) for form in outputs.forms.values()) + len(STATISTICS)
        self.rows = max(BLOCK_BYTES // (8 * options.chains * entries), 1)
        self.draws = self._warmup_draws = 0
        self._faults: list[tuple[int, Exception]] = []

    def _values(self, record: Record, tuning: bool) -> dict[str, np.ndarray]:
        first = self._warmup_draws if tuning else self.draws
        values, faults, error = self._outputs.of(
            record.position, record.latent, self._words[int(tuning)], first
        )
        if error:
            self._faults.append((faults, error))
        return values

    def _blank(self, draws: int) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        lead = (self._options.chains, draws)
        return {name: (lead + f.shape, f.dtype) for name, f in self._outputs.forms.items()}

    def warn_of_faults(self) -> None:
        if self._faults:
            warnings.warn(
                f"The Deterministics are NaN in {sum(count for count, _ in self._faults)} draws, "
                f"where a check failed: {self._faults[0][1]}",
                stacklevel=4,
            )


class InMemory(Keeping):
    def __init__(
        self, outputs: Outputs, labels: Labels, options: Options, seed: np.random.SeedSequence
    ) -> None:
        super().__init__(outputs, labels, options, seed)
        if options.keep_warmup:
            tune = LIKELY_TUNE if options.tune is None else options.tune
            self._allocate(options.draws + 2 * tune)
        self._arrays = self._allocate(options.draws)
        self._statistics = self._arrays.pop("/sample_stats")
        self._warmup: list[tuple[dict[str, np.ndarray], np.ndarray]] = []

    def _allocate(self, draws: int) -> dict[str, np.ndarray]:
        columns = (self._options.chains, draws, len(STATISTICS)), np.dtype(float)
        return allocate(self._blank(draws) | {"/sample_stats": columns}, WORKING_BYTES, WAY_OUT)

    def keep(
        self, record: Record | None, tuning: bool, state: Callable[[], State] | None = None
    ) -> None:
        if record is None:
            return
        values, count = self._values(record, tuning), record.statistics.shape[1]
        if tuning:
            self._warmup.append((values, record.statistics))
            self._warmup_draws += count
            return
        rows = slice(self.draws, self.draws + count)
        for name, block in values.items():
            # Integers become floats if a failed check leaves NaN among them.
            whole = self._arrays[name]
            self._arrays[name] = whole = whole.astype(np.result_type(whole, block), copy=False)
            whole[:, rows] = block
        self._statistics[:, rows] = record.statistics
        self.draws += count

    def tree(self, attrs: dict[str, object], sampler: xr.Dataset | None) -> xr.DataTree:
        kept = {name: values[:, : self.draws] for name, values in self._arrays.items()}
        groups = {
            "posterior": self._labels.dataset(kept),
            "sample_stats": statistics_dataset(self._statistics[:, : self.draws]),
        }
        for dataset in groups.values():
            dataset.attrs.update(attrs)
        if self._warmup:
            blocks, statistics = zip(*self._warmup, strict=True)
            joined = {name: np.concatenate([b[name] for b in blocks], axis=1) for name in kept}
            groups["warmup_posterior"] = self._labels.dataset(joined)
            groups["warmup_sample_stats"] = statistics_dataset(np.concatenate(statistics, axis=1))
        groups |= self._labels.data_groups()
        return xr.DataTree.from_dict(groups if sampler is None else groups | {"sampler": sampler})
