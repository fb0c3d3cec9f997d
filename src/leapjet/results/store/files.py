"""Turn datasets into the files of a Zarr group, under names that are safe as paths."""

import json
import math
import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterable

import numpy as np
import xarray as xr
from zarr.codecs import Crc32cCodec
from zarr.core.buffer import Buffer
from zarr.storage import MemoryStore

from leapjet.model.identity import digest
from leapjet.results.store.folder import DOCUMENT, Document

CHUNK_BYTES = 2**20
MOST_CHUNK_DRAWS = 500
LONGEST_NAME_BYTES = 200
# Windows's rules hold everywhere, so that a store can be copied there.
_UNSAFE = re.compile(
    r"""
    [<>:"/\\|?*\x00-\x1f]                                           # a forbidden character
    | [. ]$                                                         # an end that Windows drops
    | ^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³])[ ]*(\.|$)  # a device
    | ^(zarr\.json|\.z(array|group|attrs|metadata))$                # one of Zarr's own files
    """,
    re.VERBOSE | re.IGNORECASE,
)


def safe_names(names: Iterable[str], folds_case: bool) -> dict[str, str]:
    """Choose a stand-in for each name that a folder cannot have, or would share with another."""
    replaced, seen = {}, set()
    for name in dict.fromkeys(names):
        folded = unicodedata.normalize("NFC", name).casefold() if folds_case else name
        if _UNSAFE.search(name) or len(name.encode()) > LONGEST_NAME_BYTES or folded in seen:
            replaced[name] = f"{re.sub(r'\W', '_', name)[:40]}-{digest(name.encode().hex())[:8]}"
        seen.add(folded)
    return replaced


def renamed(dataset: xr.Dataset, names: dict[str, str]) -> xr.Dataset:
    """Rename those of the dataset's variables that have a stand-in in `names`."""
    used = {old: new for old, new in names.items() if old in dataset.variables}
    return dataset.rename(used) if used else dataset


def plain(dataset: xr.Dataset) -> xr.Dataset:
    """Turn labels that Zarr has no type for into text, so that nothing needs pickling."""
    indexes = dataset.xindexes
    dataset = dataset.reset_index([d for d in dataset.dims if d in indexes and indexes.is_multi(d)])
    for name, variable in list(dataset.variables.items()):
        if not (isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcMm"):
            text = np.array([str(label) for label in variable.values.flat], object)
            dataset[name] = variable.dims, text.reshape(variable.shape), variable.attrs
    return dataset


def _chunks(variable: xr.Variable) -> list[int]:
    if "chain" not in variable.dims:
        return [8 * MOST_CHUNK_DRAWS]
    chains, _, *rest = (max(length, 1) for length in variable.shape)
    draw_bytes = math.prod(rest) * variable.dtype.itemsize
    chains = chains if chains * draw_bytes <= CHUNK_BYTES else 1
    return [chains, int(np.clip(CHUNK_BYTES // (chains * draw_bytes), 1, MOST_CHUNK_DRAWS)), *rest]


def of_dataset(group: str, dataset: xr.Dataset) -> tuple[dict[str, Document], dict[str, bytes]]:
    """Give the metadata of the group and its arrays, by path, and the content of their chunks."""
    dataset = plain(dataset)
    encoding: dict[Hashable, dict[str, object]] = {
        name: {"chunks": _chunks(variable), "compressors": [Crc32cCodec()]}
        for name, variable in dataset.variables.items()
        if "draw" in variable.dims
    }
    contents: dict[str, Buffer] = {}
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(
            MemoryStore(contents),
            group=group,
            encoding=encoding,
            consolidated=False,
            zarr_format=3,
            # A chunk of zeros must replace the one that an earlier write left.
            write_empty_chunks=True,
        )
    own = {key: value.to_bytes() for key, value in contents.items() if key != DOCUMENT}
    documents = {
        key.removesuffix(f"/{DOCUMENT}"): json.loads(own.pop(key))
        for key in sorted(own)
        if key.endswith(f"/{DOCUMENT}")
    }
    return documents, own
