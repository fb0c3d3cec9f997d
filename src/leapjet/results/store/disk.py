"""Write a file so that a crash or a power cut leaves its old content or its new one, whole."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from zarr.core.buffer import Buffer
from zarr.storage import LocalStore

# Windows reports "access denied" or a "sharing violation" while a reader or a virus scanner has
# the target open, which passes in a moment.
_BUSY_ON_WINDOWS = (5, 32)
_WAITS_SECONDS = (0.002, 0.01, 0.05, 0.25, 1.0)


def write(target: Path, content: bytes) -> None:
    """Put the content on disk under another name, and only then give it the target's name."""
    _make_folder(target.parent)
    partial = target.with_name(f"{target.stem}.new.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    _replace(partial, target)
    _flush_folder(target.parent)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _flush_folder(folder.parent)


def _flush_folder(folder: Path) -> None:
    """Put the folder's list of names on disk. Windows and some network disks offer no way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(source: Path, target: Path) -> None:
    for seconds in _WAITS_SECONDS:
        try:
            source.replace(target)
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _BUSY_ON_WINDOWS:
                raise
        time.sleep(seconds)
    source.replace(target)


class DurableStore(LocalStore):
    """This Zarr store sends its files through `write`, whichever of its two ways Zarr uses."""

    def set_sync(self, key: str, value: Buffer) -> None:
        """Write one file, and wait until it is on disk."""
        write(self.root / key, value.to_bytes())

    async def set(self, key: str, value: Buffer) -> None:
        """Write one file on another thread, so that Zarr's event loop goes on."""
        await asyncio.to_thread(self.set_sync, key, value)
