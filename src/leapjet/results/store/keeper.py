"""The keeper that writes each block of draws to the store, and knows where to resume."""

import copy
import json
from collections.abc import Callable

import numpy as np
import xarray as xr

from leapjet.errors import ModelError
from leapjet.inference.chain import STATISTICS, Record
from leapjet.results import tuned
from leapjet.results.keeping import Keeping
from leapjet.results.store import layout, matching
from leapjet.results.store.folder import DOCUMENT, Document, Folder
from leapjet.results.store.growing import Growing
from leapjet.results.tree import Labels, numbers, statistics_dataset
from leapjet.runners import checkpoints
from leapjet.runners.interface import Options, State
from leapjet.target.flat import Layout
from leapjet.target.outputs import Outputs

GROUPS = [
    *(prefix + name for prefix in ("", "warmup_") for name in ("posterior", "sample_stats")),
    *("observed_data", "constant_data", "sampler"),
]
# A Deterministic that varies among this many evaluations at one point is taken to be random.
REPEATS = 8


class Stored(Keeping):
    """If the folder holds a run, it is checked against the call, and `saved` is its last state."""

    def __init__(
        self,
        outputs: Outputs,
        labels: Labels,
        options: Options,
        seed: np.random.SeedSequence,
        folder: Folder,
        unknowns: Layout,
        description: matching.Description,
    ) -> None:
        super().__init__(outputs, labels, options, seed)
        self._folder = folder
        self._unknowns = unknowns
        self._description = description
        self._run: Document = copy.deepcopy(folder.run or {"call": description.facts})
        self._arrays: dict[str, Growing] = {}
        self._committed_stage: tuple[bool, bool] | None = None
        if folder.run:
            self._resume()

    def _resume(self) -> None:
        folder = self._folder
        with folder.reading():
            matching.refuse_another(folder.path, self._run["call"], self._description.facts)
            self.draws = self._run["draws"]
            self._warmup_draws = self._run["warmup_draws"]
            self._words = np.array(self._run["words"], np.uint32)
            self.saved = folder.state()
        computed = self._computed_at(self.saved)
        groups = self._empty_draws() | self._labels.data_groups()
        with folder.reading():
            self._verify(computed)
            matching.refuse_other_labels(folder, groups)
            if self.draws:
                last = {name: self._array("posterior", name).last() for name in computed}
                matching.refuse_other_values(folder.path, last, computed)

    def _computed_at(self, state: State) -> dict[str, np.ndarray]:
        """Evaluate the result's variables a few times at the last draw that the state holds."""
        if not (self.draws or self._warmup_draws):
            return {}
        point = checkpoints.tuned(state)
        parts = (point.positions, *point.discrete)
        count = min(REPEATS, max(self.rows, 2))
        position, *discrete = (np.repeat(part[:, None], count, axis=1) for part in parts)
        last = max(self.draws - 1, 0)
        return self._outputs.of(position, discrete, self._words[0], last)[0]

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
            array.verify(self._warmup_draws if path.startswith("warmup_") else self.draws)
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
        values = {name: np.empty(*form) for name, form in self._blank(0).items()}
        statistics = np.empty((self._options.chains, 0, len(STATISTICS)))
        groups = {}
        for prefix in ("", "warmup_") if self._options.keep_warmup else ("",):
            groups[f"{prefix}posterior"] = self._labels.dataset(values)
            groups[f"{prefix}sample_stats"] = statistics_dataset(statistics)
        return groups

    def _begin(self) -> None:
        """Write every group, without draws."""
        folder = self._folder
        folder.clear(GROUPS)
        growing = self._empty_draws()
        groups = self._labels.data_groups() | growing
        names = layout.safe_names(
            (str(name) for dataset in groups.values() for name in dataset.variables),
            folds_case=(folder.path / DOCUMENT.upper()).exists(),
        )
        self._run |= {"names": names, "words": self._words.tolist(), "fixed": {}}
        for group, dataset in groups.items():
            for path, document in self._put(group, layout.renamed(dataset, names)).items():
                if group in growing and "draw" in (document.get("dimension_names") or ()):
                    self._arrays[path] = Growing(folder, path, document)
                elif document["node_type"] == "array":
                    self._run["fixed"][path] = folder.checksum(path)

    def _put(self, group: str, dataset: xr.Dataset) -> dict[str, Document]:
        documents, chunks = layout.files(group, dataset)
        for key, content in chunks.items():
            self._folder.put(key, content)
        for path, document in documents.items():
            self._folder.put_document(path, document)
        return documents

    def keep(
        self, record: Record | None, tuning: bool, state: Callable[[], State] | None = None
    ) -> None:
        """Write the record's draws. With a state, commit all that is written so far."""
        values = {} if record is None else self._values(record, tuning)
        with self._folder.writing():
            if not self._arrays:
                self._begin()
            if record is not None:
                self._append(values, record.statistics, tuning)
            if state is not None:
                self._commit(state(), tuning)

    def _append(self, values: dict[str, np.ndarray], statistics: np.ndarray, tuning: bool) -> None:
        for name, block in values.items():
            if block.dtype != self._outputs.forms[name].dtype:
                raise ModelError(
                    f"A check failed, and '{name}' holds integers, which a store cannot mark as "
                    f"missing: {self._faults[-1][1]}\nMake it a float, or leave it out with "
                    "var_names."
                )
        prefix = "warmup_" if tuning else ""
        first = self._warmup_draws if tuning else self.draws
        stop = first + statistics.shape[1]
        columns = {name: statistics[..., i] for i, name in enumerate(STATISTICS)}
        for group, blocks in (("posterior", values), ("sample_stats", columns)):
            for name, block in (blocks | {"draw": numbers(first, stop)}).items():
                self._array(prefix + group, name).append(block)
        if tuning:
            self._warmup_draws = stop
        else:
            self.draws = stop

    def _commit(self, state: State, tuning: bool) -> None:
        folder = self._folder
        if not tuning and "sampler" not in folder.documents:
            self._put("sampler", tuned.to_dataset(checkpoints.tuned(state), self._unknowns))
        for path, array in self._arrays.items():
            if array.document != folder.documents[path]:
                folder.put_document(path, array.document)
        # An Op may hold large arrays, which are too slow to digest at every commit.
        stage = (tuning, self.draws >= self._options.draws)
        if stage != self._committed_stage:
            self._description.forget_working_state(self._run["call"])
        sums = {path: array.checksum for path, array in self._arrays.items()}
        progress = {"draws": self.draws, "warmup_draws": self._warmup_draws, "growing": sums}
        folder.commit(self._run | progress, state)
        self._committed_stage = stage

    def tree(self, attrs: dict[str, object], sampler: xr.Dataset | None) -> xr.DataTree:
        """Finish the store, and give a result that reads the draws from it when they are used."""
        folder = self._folder
        if self._committed_stage or "engine" not in folder.documents["posterior"]["attributes"]:
            with folder.writing():
                if sampler is not None:
                    self._put("sampler", sampler)
                for group in ("posterior", "sample_stats"):
                    document = folder.documents[group]
                    attributes = document["attributes"] | attrs
                    folder.put_document(group, document | {"attributes": attributes})
                folder.amend()
        groups = {group: self._filled(group, empty) for group, empty in self._empty_draws().items()}
        groups |= self._labels.data_groups()
        return xr.DataTree.from_dict(groups if sampler is None else groups | {"sampler": sampler})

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
        return dataset.isel(draw=slice(self._options.draws))
