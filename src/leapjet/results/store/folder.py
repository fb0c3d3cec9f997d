"""The store's folder: its lock, its files, and the one write that commits them.

Readers go by the consolidated metadata in the root's `zarr.json`, which is replaced in one step,
and only after all that it describes is on disk.
"""

import asyncio
import io
import json
import os
import shutil
import signal
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import zarr
from zarr.core.buffer import Buffer
from zarr.storage import LocalStore, StorePath

from leapjet.errors import StoreError, also

FORMAT = 1
DOCUMENT = "zarr.json"
_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


class _Durable(LocalStore):
    async def set(self, key: str, value: Buffer) -> None:
        await super().set(key, value)
        await asyncio.to_thread(_flush, self.root / key)


class Folder:
    """`run` is what the last commit says of the run, and `documents` its Zarr metadata by path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run: dict[str, Any] = {}
        self.documents: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._store = _Durable(path)
        self._lock = filelock.FileLock(path / "checkpoint" / "lock", blocking=False)

    @contextmanager
    def held(self) -> Iterator["Folder"]:
        """Lock the store. Nothing is written before it is known to be one, or to be empty."""
        self._read_root()
        with self.writing():
            (self.path / "checkpoint").mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise StoreError(
                    f"Another run is writing to '{self.path}'. Wait for it, or use a new path."
                ) from None
        try:
            self._read_root()
            yield self
        finally:
            self._lock.release()

    def _read_root(self) -> None:
        root = self.path / DOCUMENT
        if not root.is_file():
            # A run that was killed before its first commit leaves only these.
            own = (self.path / "checkpoint", self.path / "checkpoint" / "lock")
            if self.path.is_file() or not all(
                path in own or path.match("zarr.*.partial") for path in self.path.rglob("*")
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
            listed = document["consolidated_metadata"]["metadata"]
            self.documents = {k: v for k, v in listed.items() if k.split("/")[0] != "checkpoint"}

    def _foreign(self) -> StoreError:
        return StoreError(
            f"'{self.path}' exists, and is not a store of leapjet's, or has lost its {DOCUMENT}. "
            "Nothing was changed. Give store= a new path or an empty folder."
        )

    def damaged(self, cause: object) -> StoreError:
        return StoreError(
            f"The store '{self.path}' is damaged: {cause}. Nothing was changed. Restore it from a "
            "copy, or use a new path."
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damaged(f"{type(error).__name__}: {error}") from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Ctrl-C waits until the write is whole."""
        interrupts: list[Any] = []
        handler = signal.getsignal(signal.SIGINT)
        deferring = callable(handler) and threading.current_thread() is threading.main_thread()
        if deferring:
            signal.signal(signal.SIGINT, lambda *arguments: interrupts.append(arguments))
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
        target = self.path / key
        partial = target.with_name(f"{target.stem}.new.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        _flush(partial)
        partial.replace(target)

    def put_document(self, path: str, document: Mapping[str, Any]) -> None:
        self.put(f"{path}/{DOCUMENT}", json.dumps(document).encode())
        self.documents[path] = document

    def array(self, path: str, document: Mapping[str, Any]) -> Any:
        """An array under this metadata, whatever its own file says: data goes in before size."""
        return zarr.Array.from_dict(StorePath(self._store, path), dict(document))

    def checksum(self, path: str) -> int:
        """Of the bytes in an array's chunks."""
        total = 0
        for file in sorted((self.path / path).rglob("*"), key=Path.as_posix):
            if file.is_file() and file.relative_to(self.path / path).parts[0] == "c":
                total = zlib.crc32(file.read_bytes(), total)
        return total

    def clear(self, groups: list[str]) -> None:
        """Claim the folder, and drop what a run without a commit has left of these groups."""
        self.documents = {}
        self._put_root({})
        for group in groups:
            if (self.path / group).exists():
                shutil.rmtree(self.path / group)

    def commit(self, run: dict[str, Any], state: Mapping[str, np.ndarray]) -> None:
        number, archive = self.run.get("checkpoint", [0])[0] + 1, io.BytesIO()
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
                shutil.rmtree(old)

    def amend(self) -> None:
        """Commit the documents, with the run as it was."""
        self._put_root(self.run)

    def _put_root(self, run: dict[str, Any]) -> None:
        ours = {"leapjet_format": FORMAT, "leapjet_run": json.dumps(run)}
        listed = {"kind": "inline", "must_understand": False, "metadata": self.documents}
        root = _GROUP | {"attributes": self._attributes | ours, "consolidated_metadata": listed}
        self.put(DOCUMENT, json.dumps(root).encode())
        self.run = run

    def state(self) -> dict[str, np.ndarray]:
        number, checksum = self.run["checkpoint"]
        content = np.asarray(zarr.open_array(self.path / "checkpoint" / f"{number:d}", mode="r"))
        if zlib.crc32(content.data) != checksum:
            raise self.damaged("the sampler's state fails its checksum")
        with np.load(io.BytesIO(content.data), allow_pickle=False) as archive:
            return dict(archive)
