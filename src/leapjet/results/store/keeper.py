"""The keeper that writes each block of draws to the store, and knows where to resume."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from leapjet.errors import ModelError
from leapjet.inference.chain import STATISTICS, Record
from leapjet.results import tuned
from leapjet.results.keeping import BLOCK_BYTES, Keeping
from leapjet.results.store import layout, matching
from leapjet.results.store.folder import DOCUMENT, Folder
from leapjet.results.tree import Labels, numbers, statistics_dataset
from leapjet.runners import checkpoints
from leapjet.runners.interface import Options, State
from leapjet.target.flat import Layout
from leapjet.target.outputs import Outputs

GROUPS = [
    *(prefix + name for prefix in ("", "warmup_") for name in ("posterior", "sample_stats")),
    *("observed_data", "constant_data", "sampler"),
]


def _draw_axis(document: dict[str, Any]) -> int:
    return document["dimension_names"].index("draw")


def _with_draws(document: dict[str, Any], count: int) -> dict[str, Any]:
    shape = list(document["shape"])
    shape[_draw_axis(document)] = count
    return document | {"shape": shape}


def _continued(checksum: int, block: np.ndarray, axis: int) -> int:
    """Draw by draw, so that the sum does not depend on where the blocks end."""
    rows = np.ascontiguousarray(np.moveaxis(block, axis, 0), block.dtype.newbyteorder("<"))
    return zlib.crc32(rows.ravel().view(np.uint8).data, checksum)


class Stored(Keeping):
    def __init__(
        self,
        outputs: Outputs,
        labels: Labels,
        options: Options,
        seed: np.random.SeedSequence,
        folder: Folder,
        unknowns: Layout,
        description: dict[str, Any],
    ) -> None:
        super().__init__(outputs, labels, options, seed)
        self._folder, self._unknowns = folder, unknowns
        self._run: dict[str, Any] = {"call": description}
        self._documents: dict[str, Any] = {}
        self._written = False
        if folder.run:
            with folder.reading():
                matching.refuse_another(folder.path, folder.run["call"], description)
                self._run = json.loads(json.dumps(folder.run))
                self.draws, self._warmup_draws = self._run["draws"], self._run["warmup_draws"]
                self._words = np.array(self._run["words"], np.uint32)
                self._verify()
                self.saved = folder.state()

    def _length(self, path: str) -> int:
        return self._warmup_draws if path.startswith("warmup_") else self.draws

    def _verify(self) -> None:
        """Zarr reads a lost chunk as a fill value, so all is checked against the commit's sums."""
        folder = self._folder
        for path in folder.documents:
            json.loads((folder.path / path / DOCUMENT).read_bytes())
        for path, expected in self._run["fixed"].items():
            if path not in folder.documents or folder.checksum(path) != expected:
                raise folder.damaged(f"'{path}' fails its checksum")
        for path, expected in self._run["growing"].items():
            document = self._documents[path] = _with_draws(
                folder.documents[path], self._length(path)
            )
            array, axis, checksum = folder.array(path, document), _draw_axis(document), 0
            rows = max(BLOCK_BYTES * self._length(path) // max(array.nbytes, 1), 1)
            for start in range(0, self._length(path), rows):
                block = array[(slice(None),) * axis + (slice(start, start + rows),)]
                checksum = _continued(checksum, block, axis)
            if checksum != expected:
                raise folder.damaged(f"'{path}' fails its checksum")

    def _begin(self) -> None:
        """Write every group, without draws."""
        folder, chains = self._folder, self._options.chains
        folder.clear(GROUPS)
        empty = {name: np.empty(*form) for name, form in self._blank(0).items()}
        groups = self._labels.data_groups()
        for prefix in ("", "warmup_")[: 1 + self._options.keep_warmup]:
            groups[f"{prefix}posterior"] = self._labels.dataset(empty)
            groups[f"{prefix}sample_stats"] = statistics_dataset(
                np.empty((chains, 0, len(STATISTICS)))
            )
        names = layout.safe_names(
            (str(name) for dataset in groups.values() for name in dataset.variables),
            folds_case=(folder.path / DOCUMENT.upper()).exists(),
        )
        self._run |= {"names": names, "words": self._words.tolist(), "fixed": {}, "growing": {}}
        for group, dataset in groups.items():
            for path, document in self._put(group, layout.renamed(dataset, names)).items():
                if "draw" in (document.get("dimension_names") or ()) and not group.endswith(
                    "_data"
                ):
                    self._run["growing"][path], self._documents[path] = 0, document
                elif document["node_type"] == "array":
                    self._run["fixed"][path] = folder.checksum(path)

    def _put(self, group: str, dataset: xr.Dataset) -> dict[str, Any]:
        documents, chunks = layout.files(group, dataset)
        for key, content in chunks.items():
            self._folder.put(key, content)
        for path, document in documents.items():
            self._folder.put_document(path, document)
        return documents

    def keep(
        self, record: Record | None, tuning: bool, state: Callable[[], State] | None = None
    ) -> None:
        values = {} if record is None else self._values(record, tuning)
        with self._folder.writing():
            if "growing" not in self._run:
                self._begin()
            if record is not None:
                self._append(values, record.statistics, tuning)
            if state is not None:
                self._commit(state(), tuning)

    def _append(self, values: dict[str, np.ndarray], statistics: np.ndarray, tuning: bool) -> None:
        prefix, names = "warmup_" if tuning else "", self._run["names"]
        first = self._length(prefix)
        stop = first + statistics.shape[1]
        for name, block in values.items():
            if block.dtype != self._outputs.forms[name].dtype:
                raise ModelError(
                    f"A check failed, and '{name}' holds integers, which a store cannot mark as "
                    f"missing: {self._faults[-1][1]}\nMake it a float, or leave it out with "
                    "var_names."
                )
        blocks = {f"posterior/{names.get(name, name)}": block for name, block in values.items()}
        for i, (name, kind) in enumerate(STATISTICS.items()):
            blocks[f"sample_stats/{names.get(name, name)}"] = statistics[..., i].astype(kind)
        for group in ("posterior", "sample_stats"):
            blocks[f"{group}/draw"] = numbers(first, stop)
        for path, block in blocks.items():
            path = prefix + path
            document = self._documents[path] = _with_draws(self._documents[path], stop)
            array, axis = self._folder.array(path, document), _draw_axis(document)
            block = np.asarray(block, array.dtype)
            array[(slice(None),) * axis + (slice(first, stop),)] = block
            self._run["growing"][path] = _continued(self._run["growing"][path], block, axis)
        if tuning:
            self._warmup_draws = stop
        else:
            self.draws = stop

    def _commit(self, state: State, tuning: bool) -> None:
        folder = self._folder
        if not tuning and "sampler" not in folder.documents:
            self._put("sampler", tuned.to_dataset(checkpoints.tuned(state), self._unknowns))
        for path, document in self._documents.items():
            if document != folder.documents[path]:
                folder.put_document(path, document)
        folder.commit(self._run | {"draws": self.draws, "warmup_draws": self._warmup_draws}, state)
        self._written = True

    def tree(self, attrs: dict[str, object], sampler: xr.Dataset | None) -> xr.DataTree:
        """Lazy: draws are read from the store when they are used."""
        folder = self._folder
        if self._written or "engine" not in folder.documents["posterior"]["attributes"]:
            with folder.writing():
                if sampler is not None:
                    self._put("sampler", sampler)
                for group in ("posterior", "sample_stats"):
                    document = folder.documents[group]
                    folder.put_document(
                        group, document | {"attributes": document["attributes"] | attrs}
                    )
                folder.amend()
        stored = xr.open_groups(folder.path, engine="zarr", consolidated=True)
        original = {new: old for old, new in self._run["names"].items()}
        groups = {}
        for path, dataset in stored.items():
            if (group := path.strip("/")) in ("posterior", "sample_stats"):
                dataset = dataset.isel(draw=slice(self._options.draws))
            if group:
                groups[group] = layout.renamed(dataset, original).drop_encoding()
        labelled = self._labels.dataset({n: np.empty(*form) for n, form in self._blank(0).items()})
        for group in groups.keys() & {"posterior", "warmup_posterior"}:
            own = labelled.drop_dims("draw").coords
            groups[group] = groups[group].drop_vars(list(own)).assign_coords(own)[list(labelled)]
        return xr.DataTree.from_dict(groups | self._labels.data_groups())
