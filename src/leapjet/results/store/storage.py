"""Write each block of draws to a Zarr store, and find where a stored run resumes."""

import copy
import json
from collections.abc import Mapping

import numpy as np
import xarray as xr

from leapjet.errors import ModelError, OptimizationError
from leapjet.inference.blocks import DrawBlock
from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import STAT_TYPES, Draws
from leapjet.results.layout import ResultLayout
from leapjet.results.storage import Storage
from leapjet.results.store import files, matching
from leapjet.results.store.folder import DOCUMENT, Document, Folder
from leapjet.results.store.growing import Growing
from leapjet.results.tree import numbers, statistics_dataset
from leapjet.results.warm_starts import sampler_group

GROUPS = [
    *(prefix + name for prefix in ("", "warmup_") for name in ("posterior", "sample_stats")),
    *("observed_data", "constant_data", "sampler"),
]
# A Deterministic that varies among this many evaluations at one point is taken to be random.
REPEATS = 8


class ZarrStorage(Storage):
    """This storage keeps the draws on disk.

    If the folder already holds a run, that is checked against the call, and gives the `checkpoint`.
    """

    def __init__(
        self, layout: ResultLayout, folder: Folder, description: matching.Description
    ) -> None:
        super().__init__(layout)
        self._folder = folder
        self._description = description
        self._run: Document = copy.deepcopy(folder.run or {"call": description.facts})
        self._arrays: dict[str, Growing] = {}
        self._absent = ["energy_error"] * (folder.format == 1)
        self._committed_stage: tuple[bool, bool] | None = None
        if folder.run:
            self._resume()
        self._run["given_up"] = layout.config.given_up or self._run.get("given_up", False)

    def _resume(self) -> None:
        folder = self._folder
        with folder.reading():
            self._description.refuse_another(folder.path, self._run["call"])
            self.draws = self._run["draws"]
            self.warmup_draws = self._run["warmup_draws"]
            self._words = np.array(self._run["words"], np.uint32)
            self.checkpoint = Checkpoint.from_arrays(folder.state())
        if self._run.get("given_up") and self.layout.target.optimizations:
            raise OptimizationError("It has failed the guard in the run that the store holds.")
        computed = self._computed_at(self.checkpoint)
        groups = self._empty_draws() | self.layout.labels.data_groups()
        with folder.reading():
            self._verify(computed)
            matching.refuse_other_labels(folder, groups)
            if self.draws:
                last = {name: self._array("posterior", name).last() for name in computed}
                matching.refuse_other_values(folder.path, last, computed)

    def _start_over(self) -> None:
        if self._folder.run and not self.draws:
            with self._folder.writing():
                self._folder.clear(GROUPS)

    def _computed_at(self, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        """Evaluate the result's variables a few times at the checkpoint's draw."""
        if not (self.draws or self.warmup_draws):
            return {}
        stats = np.zeros((len(checkpoint.position), 1, len(STAT_TYPES)))
        discrete = tuple(values[:, None] for values in checkpoint.discrete.values)
        draw = Draws(checkpoint.position[:, None], None, discrete, stats)
        repeated = Draws.joined([draw] * min(REPEATS, max(self._rows, 2)))
        return self.layout.outputs.of(repeated, self._words[0], max(self.draws - 1, 0)).arrays

    def _verify(self, computed: dict[str, np.ndarray]) -> None:
        """Check every array against the commit's sums, since Zarr reads a lost chunk as filler."""
        folder = self._folder
        for path in folder.documents:
            json.loads((folder.path / path / DOCUMENT).read_bytes())
        for path, expected in self._run["fixed"].items():
            if path not in folder.documents or folder.checksum(path) != expected:
                raise folder.damaged(f"'{path}' fails its checksum")
        examples = {self._stand_in(name): values[:, :1] for name, values in computed.items()}
        for path, expected in self._run["growing"].items():
            array = self._arrays[path] = Growing(folder, path, folder.documents[path])
            array.verify(self.warmup_draws if path.startswith("warmup_") else self.draws)
            if array.checksum == expected:
                continue
            example = examples.get(path.partition("posterior/")[2], np.array(np.nan))
            if not array.lost_only_nan_bits(expected, example):
                raise folder.damaged(f"'{path}' fails its checksum")

    def _stand_in(self, name: str) -> str:
        return self._run["names"].get(name, name)

    def _array(self, group: str, name: str) -> Growing:
        return self._arrays[f"{group}/{self._stand_in(name)}"]

    def _empty_draws(self) -> dict[str, xr.Dataset]:
        """Make the groups that hold draws, with their labels but with no draw."""
        values = {name: np.empty(*form) for name, form in self._forms(0).items()}
        statistics = np.empty((self.layout.config.chains, 0, len(STAT_TYPES)))
        groups = {}
        for prefix in ("", "warmup_") if self.layout.config.keep_warmup else ("",):
            groups[f"{prefix}posterior"] = self.layout.labels.dataset(values)
            groups[f"{prefix}sample_stats"] = statistics_dataset(statistics).drop_vars(self._absent)
        return groups

    def _begin(self) -> None:
        """Write every group, without draws."""
        folder = self._folder
        folder.clear(GROUPS)
        growing = self._empty_draws()
        groups = self.layout.labels.data_groups() | growing
        names = files.safe_names(
            (str(name) for dataset in groups.values() for name in dataset.variables),
            folds_case=(folder.path / DOCUMENT.upper()).exists(),
        )
        self._run |= {"names": names, "words": self._words.tolist(), "fixed": {}}
        for group, dataset in groups.items():
            for path, document in self._put(group, files.renamed(dataset, names)).items():
                if group in growing and "draw" in (document.get("dimension_names") or ()):
                    self._arrays[path] = Growing(folder, path, document)
                elif document["node_type"] == "array":
                    self._run["fixed"][path] = folder.checksum(path)

    def _put(self, group: str, dataset: xr.Dataset) -> dict[str, Document]:
        documents, chunks = files.of_dataset(group, dataset)
        for key, content in chunks.items():
            self._folder.put(key, content)
        for path, document in documents.items():
            self._folder.put_document(path, document)
        return documents

    def _write(self, block: DrawBlock, values: dict[str, np.ndarray]) -> None:
        """Write the block's draws. With a checkpoint, commit all that is written so far."""
        if not (block.draws or block.tuning) and "sampler" in self._folder.documents:
            return
        with self._folder.writing():
            if not self._arrays:
                self._begin()
            if block.draws:
                self._append(values, block.draws, block.tuning)
            if block.checkpoint:
                self._commit(block.checkpoint, block.tuning)

    def _append(self, values: dict[str, np.ndarray], draws: Draws, tuning: bool) -> None:
        for name, block in values.items():
            if block.dtype != self.layout.outputs.forms[name].dtype:
                raise ModelError(
                    f"A check failed, and '{name}' holds integers, which a store cannot mark as "
                    f"missing: {self.faults[-1][1]}\nMake it a float, or leave it out with "
                    "var_names."
                )
        prefix = "warmup_" if tuning else ""
        first = self.warmup_draws if tuning else self.draws
        stop = first + draws.length
        stats = {name: s for name, s in draws.stats._asdict().items() if name not in self._absent}
        for group, blocks in (("posterior", values), ("sample_stats", stats)):
            for name, block in (blocks | {"draw": numbers(first, stop)}).items():
                self._array(prefix + group, name).append(block)
        if tuning:
            self.warmup_draws = stop
        else:
            self.draws = stop

    def _commit(self, checkpoint: Checkpoint, tuning: bool) -> None:
        folder = self._folder
        if not tuning and "sampler" not in folder.documents:
            self._put("sampler", sampler_group(checkpoint, self.layout.target.coordinates))
        for path, array in self._arrays.items():
            if array.document != folder.documents[path]:
                folder.put_document(path, array.document)
        # An Op may hold large arrays, which are too slow to digest at every commit.
        stage = (tuning, self.draws >= self.length)
        if stage != self._committed_stage:
            self._description.forget_working_state(self._run["call"])
        sums = {path: array.checksum for path, array in self._arrays.items()}
        progress = {"draws": self.draws, "warmup_draws": self.warmup_draws, "growing": sums}
        folder.commit(self._run | progress, checkpoint.arrays())
        self.checkpoint = checkpoint
        self._committed_stage = stage

    def to_datatree(self, attrs: Mapping[str, object]) -> xr.DataTree:
        """Finish the store, and give a result that reads the draws from it when they are used."""
        assert self.checkpoint is not None
        folder = self._folder
        sampler = sampler_group(self.checkpoint, self.layout.target.coordinates)
        if self._committed_stage or "engine" not in folder.documents["posterior"]["attributes"]:
            with folder.writing():
                self._put("sampler", sampler)
                for group in ("posterior", "sample_stats"):
                    document = folder.documents[group]
                    attributes = {**document["attributes"], **attrs}
                    folder.put_document(group, document | {"attributes": attributes})
                folder.amend()
        groups = {group: self._filled(group, empty) for group, empty in self._empty_draws().items()}
        groups |= self.layout.labels.data_groups()
        return xr.DataTree.from_dict(groups | {"sampler": sampler})

    def posterior(self) -> xr.Dataset:
        """Give the draws that have been written, which are read when they are used."""
        return self._filled("posterior", self._empty_draws()["posterior"])

    def _filled(self, group: str, empty: xr.Dataset) -> xr.Dataset:
        variables = {
            name: self._array(group, str(name)).variable(blank.variable)
            for name, blank in empty.data_vars.items()
        }
        draws = numbers(0, self._array(group, "draw").length)
        dataset = empty.drop_vars(list(variables)).assign_coords(draw=draws).assign(variables)
        dataset.attrs = self._folder.documents[group]["attributes"]
        if group.startswith("warmup_"):
            return dataset
        return dataset.isel(draw=slice(self.length))
