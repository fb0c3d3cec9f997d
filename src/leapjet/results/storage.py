"""Where blocks of draws go: what every storage does with them, and the storage in memory."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import xarray as xr

from leapjet.backend.memory import allocate
from leapjet.errors import LeapjetError, OptimizationError
from leapjet.inference.blocks import DrawBlock, Status
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import STAT_TYPES, Draws
from leapjet.results.layout import ResultLayout
from leapjet.results.tree import statistics_dataset
from leapjet.results.warm_starts import sampler_group

BLOCK_BYTES = 32 * 2**20
# How often draws are written, and how long that may take after Ctrl-C.
KEEP_SECONDS = 1.0
PARTING_SECONDS = 0.5
# The sampler's buffers, the batches of Deterministics, and a block.
WORKING_BYTES = 512 * 2**20
# The length to plan for, where a warm-up is kept and ends by itself.
LIKELY_TUNE = 300
WAY_OUT = "Keep fewer variables with var_names=, or write the draws to disk with store=."


class Storage(ABC):
    """Gathers blocks, and about once a second writes the user's variables at their draws."""

    status: Status
    """The latest that the run has reported."""

    def __init__(self, layout: ResultLayout) -> None:
        self.layout = layout
        self.length = layout.config.draws if layout.config.target_ess is None else 0
        """The draws of each chain that the result is to hold. A run to a target extends it."""
        self.shortfall: str | None = None
        """Why the run has ended before it reached its target, if it has."""
        self.checkpoint: Checkpoint | None = None
        """The state after the draws that are held, if a run can resume from there."""
        self.draws = self.warmup_draws = 0
        self.interrupted = False
        self.faults: list[tuple[int, LeapjetError]] = []
        """For each block whose Deterministics failed a check, in how many draws and why."""
        self.received_at = self._written_at = time.perf_counter()
        self._words = layout.config.output_seed.generate_state(4).reshape(2, 2)
        entries = sum(form.size for form in layout.outputs.forms.values()) + len(STAT_TYPES)
        self._rows = max(BLOCK_BYTES // (8 * layout.config.chains * entries), 1)
        self._gathered: list[DrawBlock] = []
        self._gathered_bytes = self._received = 0
        self._due: deque[DrawBlock] = deque()

    @abstractmethod
    def to_datatree(self, attrs: Mapping[str, object]) -> xr.DataTree:
        """Return the result, with these attrs on its posterior and its statistics."""

    @abstractmethod
    def posterior(self) -> xr.Dataset:
        """Return the draws that have been written, up to `length`, without a copy."""

    def extend(self, length: int) -> None:
        """Let the result hold more draws, or raise a `MemoryError` and change nothing."""
        self.length = length

    @abstractmethod
    def _write(self, block: DrawBlock, values: dict[str, np.ndarray]) -> None:
        """Hold a block, whose draws have these values, count its draws, and take its checkpoint."""

    def append(self, block: DrawBlock) -> None:
        """Take the next block of a run."""
        self.status, self.received_at = block.status, time.perf_counter()
        if block.draws and not block.tuning:
            self._received = block.first_draw + block.draws.length
        if block.draws or block.checkpoint:
            self._gathered.append(block)
            self._gathered_bytes += block.draws.position.nbytes if block.draws else 0
        is_time = self.received_at - self._written_at >= KEEP_SECONDS
        if is_time or self._gathered_bytes >= BLOCK_BYTES:
            self.flush()

    def flush(self, seconds: float = math.inf) -> None:
        """Write what has been gathered, or as much of it as can be begun in the time."""
        started = time.perf_counter()
        gathered, self._gathered, self._gathered_bytes = self._gathered, [], 0
        for _, blocks in itertools.groupby(gathered, lambda block: block.tuning):
            self._due.extend(_joined(list(blocks)).split(self._rows))
        while self._due:
            # However slow the disk, a run that has made draws must return some.
            if time.perf_counter() - started >= seconds and (self.draws or self._due[-1].tuning):
                break
            block = self._due[0]
            # Ctrl-C may have come between a write and its removal from the queue, or lost a block.
            held = self.warmup_draws if block.tuning else self.draws
            if not block.draws or block.first_draw == held:
                self._write(block, self._values(block))
            self._due.popleft()
        self._written_at = time.perf_counter()

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Enclose a run. At its end all is written, and after Ctrl-C the finished draws are."""
        # The outputs compile while the sampler is lowered, which takes one core alone.
        with ThreadPoolExecutor(1, "leapjet-compile") as pool:
            pool.submit(self.layout.outputs.compile)
            try:
                yield
                self.flush()
            except OptimizationError:
                self._start_over()
                raise
            except KeyboardInterrupt:
                self.interrupted = True
                # A run that has made its last draw keeps them all, short of a second Ctrl-C.
                with suppress(KeyboardInterrupt):
                    self.flush(math.inf if self._received >= self.length > 0 else PARTING_SECONDS)
                if not self.draws:
                    raise KeyboardInterrupt(
                        "Sampling was interrupted during warm-up, so there are no draws to return."
                    ) from None

    def _start_over(self) -> None:  # noqa: B027
        """Drop what a warm-up has left outside this object, since the run is to begin again."""

    def _values(self, block: DrawBlock) -> dict[str, np.ndarray]:
        if not block.draws:
            return {}
        words = self._words[int(block.tuning)]
        found = self.layout.outputs.of(block.draws, words, block.first_draw)
        if found.error:
            self.faults.append((found.faults, found.error))
        return found.arrays

    def _forms(self, draws: int) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """Give the shape and dtype of each variable in a result of this many draws."""
        lead = (self.layout.config.chains, draws)
        return {name: (lead + f.shape, f.dtype) for name, f in self.layout.outputs.forms.items()}


def _joined(blocks: list[DrawBlock]) -> DrawBlock:
    parts = [block.draws for block in blocks if block.draws]
    draws = Draws.joined(parts) if parts else None
    return blocks[-1]._replace(first_draw=blocks[0].first_draw, draws=draws)


class MemoryStorage(Storage):
    """Holds a result in memory, and refuses at once one that would not fit."""

    def __init__(self, layout: ResultLayout) -> None:
        super().__init__(layout)
        config = layout.config
        if config.keep_warmup:
            self._allocate(self.length + 2 * (LIKELY_TUNE if config.tune is None else config.tune))
        self._arrays = self._allocate(self.length)
        self._stats = self._arrays.pop("/sample_stats")
        self._warmup: list[tuple[dict[str, np.ndarray], np.ndarray]] = []

    def to_datatree(self, attrs: Mapping[str, object]) -> xr.DataTree:
        """Return the result, whose arrays are views of those held here."""
        labels = self.layout.labels
        groups = {
            "posterior": self.posterior().assign_attrs(attrs),
            "sample_stats": statistics_dataset(self._stats[:, : self.draws]).assign_attrs(attrs),
        }
        if self._warmup:
            blocks, stats = zip(*self._warmup, strict=True)
            joined = {n: np.concatenate([b[n] for b in blocks], axis=1) for n in self._arrays}
            groups["warmup_posterior"] = labels.dataset(joined)
            groups["warmup_sample_stats"] = statistics_dataset(np.concatenate(stats, axis=1))
        groups |= labels.data_groups()
        if self.checkpoint:
            groups["sampler"] = sampler_group(self.checkpoint, self.layout.target.coordinates)
        return xr.DataTree.from_dict(groups)

    def posterior(self) -> xr.Dataset:
        """Return views of the draws that have been written."""
        kept = {name: values[:, : self.draws] for name, values in self._arrays.items()}
        return self.layout.labels.dataset(kept)

    def extend(self, length: int) -> None:
        """Move the draws into longer arrays."""
        longer = self._allocate(length)
        stats = longer.pop("/sample_stats")
        stats[:, : self.draws] = self._stats[:, : self.draws]
        self._stats = stats
        for name, held in self._arrays.items():
            whole = longer.pop(name).astype(held.dtype, copy=False)
            whole[:, : self.draws] = held[:, : self.draws]
            self._arrays[name] = whole
        super().extend(length)

    def _allocate(self, draws: int) -> dict[str, np.ndarray]:
        stats = (self.layout.config.chains, draws, len(STAT_TYPES)), np.dtype(float)
        return allocate(self._forms(draws) | {"/sample_stats": stats}, WORKING_BYTES, WAY_OUT)

    def _write(self, block: DrawBlock, values: dict[str, np.ndarray]) -> None:
        self.checkpoint = block.checkpoint or self.checkpoint
        if not block.draws:
            return
        if block.tuning:
            self._warmup.append((values, block.draws.packed_stats))
            self.warmup_draws += block.draws.length
            return
        rows = slice(self.draws, self.draws + block.draws.length)
        for name, part in values.items():
            # Integers become floats if a failed check leaves NaN among them.
            whole = self._arrays[name]
            self._arrays[name] = whole.astype(np.result_type(whole, part), copy=False)
            self._arrays[name][:, rows] = part
        self._stats[:, rows] = block.draws.packed_stats
        self.draws = rows.stop
