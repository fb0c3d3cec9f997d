"""Manage the store's folder: its lock, its files, and the one write that commits them.

Readers go by the consolidated metadata in the root's `zarr.json`, which is replaced in one step,
and only after all that it describes is on disk.
"""

import io
import json
import re
import shutil
import signal
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import filelock
import numpy as np
import zarr
from zarr.storage import StorePath

from leapjet.errors import StoreError, also
from leapjet.results.store import disk

FORMAT = 2
DOCUMENT = "zarr.json"
_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
# What reading a file that is missing, cut short or altered may raise.
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError)
# Finder, Explorer and other file browsers leave these in any folder or disk that they show.
_LITTER = re.compile(
    r"""\.DS_Store | \._.* | Icon\r | \.localized | \.AppleDouble | __MACOSX | \.Spotlight-V100
    | \.fseventsd | \.Trashes | \.TemporaryItems | (eh)?thumbs(_vista)?\.db | desktop\.ini
    | \$RECYCLE\.BIN | System[ ]Volume[ ]Information | \.directory""",
    re.VERBOSE | re.IGNORECASE,
)

type Document = dict[str, Any]
"""A document is a JSON object, such as the Zarr metadata of an array or a group."""


def _contents(folder: Path) -> list[Path]:
    """List, in order, the paths within a folder, less those that a file browser has left."""
    paths = (path.relative_to(folder) for path in folder.rglob("*"))
    kept = (path for path in paths if not any(map(_LITTER.fullmatch, path.parts)))
    return sorted(kept, key=Path.as_posix)


class Folder:
    """A folder reads and writes the files of one store.

    `run` is what the last commit says of the run, and `documents` holds the Zarr metadata by path.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = FORMAT
        """A store that holds a run keeps the format in which that began."""
        self.run: Document = {}
        self.documents: dict[str, Document] = {}
        self._attributes: Document = {}
        self._store = disk.DurableStore(path)
        self._lock = filelock.FileLock(path / "checkpoint" / "lock", blocking=False)

    @contextmanager
    def held(self) -> Iterator["Folder"]:
        """Lock the store. Nothing is written before it is known to be one, or to be empty."""
        self.read_root()
        with self.writing():
            (self.path / "checkpoint").mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise StoreError(
                    f"Another run is writing to '{self.path}'. Wait for it, or use a new path."
                ) from None
        try:
            self.read_root()
            yield self
        finally:
            self._lock.release()

    def read_root(self) -> None:
        """Read the last commit, or raise a `StoreError` if the folder holds something else."""
        root = self.path / DOCUMENT
        if not root.is_file():
            # A run that was killed before its first commit leaves only these.
            own = (Path("checkpoint"), Path("checkpoint", "lock"))
            if self.path.is_file() or not all(
                path in own or path.match("zarr.*.partial") for path in _contents(self.path)
            ):
                raise self._foreign()
            return
        with self.reading():
            document = json.loads(root.read_bytes())
            self._attributes = document.get("attributes", {})
            if (version := self._attributes.get("leapjet_format")) is None:
                raise self._foreign()
            if version > FORMAT:
                raise StoreError(
                    f"'{self.path}' has format {version}, but this leapjet knows formats up to "
                    f"{FORMAT}. Upgrade leapjet, or use a new path."
                )
            self.run = json.loads(self._attributes["leapjet_run"])
            self.format = version if self.run else FORMAT
            listed = document["consolidated_metadata"]["metadata"]
            self.documents = {k: v for k, v in listed.items() if k.split("/")[0] != "checkpoint"}

    def _foreign(self) -> StoreError:
        return StoreError(
            f"'{self.path}' exists, and is not a store of leapjet's, or has lost its {DOCUMENT}. "
            "Nothing was changed. Give store= a new path or an empty folder."
        )

    def damaged(self, cause: object) -> StoreError:
        """Make the error that reports damage to the store."""
        return StoreError(
            f"The store '{self.path}' is damaged: {cause}. Nothing was changed. Restore it from a "
            "copy, or use a new path."
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report any failure to read as damage to the store."""
        try:
            yield
        except StoreError:
            raise
        except READ_ERRORS as error:
            raise self.damaged(f"{type(error).__name__}: {error}") from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold Ctrl-C back until the write is whole, and explain a failure to write."""
        interrupts: list[tuple[int, FrameType | None]] = []
        handler = signal.getsignal(signal.SIGINT)
        deferring = callable(handler) and threading.current_thread() is threading.main_thread()
        if deferring:
            signal.signal(signal.SIGINT, lambda number, frame: interrupts.append((number, frame)))
        try:
            yield
        except OSError as error:
            failure = also(OSError)(
                f"The store '{self.path}' cannot be written: {error.strerror or error}. What it "
                "holds is intact. Make room on the disk, or put right what else is wrong, and "
                "repeat the call to resume."
            )
            raise failure from None
        finally:
            if deferring:
                signal.signal(signal.SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])  # type: ignore[misc, operator]

    def put(self, key: str, content: bytes) -> None:
        """Write the file at `key`, which is a path within the store."""
        disk.write(self.path / key, content)

    def put_document(self, path: str, document: Document) -> None:
        """Write the metadata of an array or a group, and list it for the next commit."""
        self.put(f"{path}/{DOCUMENT}", json.dumps(document).encode())
        self.documents[path] = document

    def array(self, path: str, document: Document) -> zarr.Array:
        """Open an array under this metadata, not its own file's, so that draws can precede it.

        Every chunk is written. Zarr would leave out one that is all NaN, and lose the NaNs' bits.
        """
        place = StorePath(self._store, path)
        metadata = zarr.Array.from_dict(place, dict(document)).metadata
        assert metadata.zarr_format == 3
        return zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))

    def checksum(self, path: str) -> int:
        """Compute the CRC32 of the files that hold an array's chunks."""
        total = 0
        for name in _contents(self.path / path):
            if name.parts[0] == "c" and (file := self.path / path / name).is_file():
                total = zlib.crc32(file.read_bytes(), total)
        return total

    def clear(self, groups: list[str]) -> None:
        """Claim the folder, and drop what a run without a commit has left of these groups."""
        self.documents = {}
        self._put_root({})
        for group in groups:
            if (self.path / group).exists():
                shutil.rmtree(self.path / group)

    def commit(self, run: Document, state: Mapping[str, np.ndarray]) -> None:
        """Save the sampler's state, then make it and the documents the store's, in one step."""
        number = self.run.get("checkpoint", [0])[0] + 1
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **state)
        content = np.frombuffer(archive.getbuffer(), np.uint8)
        self.put(f"checkpoint/{DOCUMENT}", json.dumps(_GROUP).encode())
        zarr.create_array(
            self._store,
            name=f"checkpoint/{number}",
            data=content,
            chunks=content.shape,
            compressors=None,
            dimension_names=[f"byte_{number}"],
            overwrite=True,
        )
        self._put_root(run | {"checkpoint": [number, zlib.crc32(content.data)]})
        for old in (self.path / "checkpoint").iterdir():
            if old.name.isdigit() and old.name != str(number):
                # Windows keeps a file that is open. The next commit then removes it.
                shutil.rmtree(old, ignore_errors=True)

    def amend(self) -> None:
        """Commit the documents, with the run as it was."""
        self._put_root(self.run)

    def _put_root(self, run: Document) -> None:
        ours = {"leapjet_format": self.format, "leapjet_run": json.dumps(run)}
        listed = {"kind": "inline", "must_understand": False, "metadata": self.documents}
        root = _GROUP | {"attributes": self._attributes | ours, "consolidated_metadata": listed}
        self.put(DOCUMENT, json.dumps(root).encode())
        self.run = run

    def state(self) -> dict[str, np.ndarray]:
        """Read the sampler's state as of the last commit."""
        number, checksum = self.run["checkpoint"]
        content = np.asarray(zarr.open_array(self.path / "checkpoint" / f"{number:d}", mode="r"))
        if zlib.crc32(content.data) != checksum:
            raise self.damaged("the sampler's state fails its checksum")
        with np.load(io.BytesIO(content.data), allow_pickle=False) as archive:
            # Before 2.2, NumPy's savez takes that keyword for one more array to save.
            return {name: archive[name] for name in archive if name != "allow_pickle"}
