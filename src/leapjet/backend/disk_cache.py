"""Keep compiled programs in a folder. They are machine code, so no other user may supply one."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import warnings
from pathlib import Path

import platformdirs

LARGEST_CACHE_BYTES = 512 * 2**20


def cache_folder() -> Path | None:
    """Find the cache's folder, if it may be used. `LEAPJET_CACHE` may name it, or be "off"."""
    chosen = os.environ.get("LEAPJET_CACHE")
    if chosen == "off":
        return None
    folder = Path(chosen) if chosen else platformdirs.user_cache_path("leapjet")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
    except OSError:
        return None
    warnings.warn(
        f"Other users can write to {str(folder)!r}, so leapjet keeps no compiled programs there. "
        "Take that right away with `chmod go-w`, or set LEAPJET_CACHE to a folder of your own.",
        stacklevel=1,
    )
    return None


def read(path: Path) -> bytes | None:
    """Read an entry, unless it is missing, damaged or another user's."""
    try:
        with path.open("rb") as file:
            # Whoever can write to a folder above could have swapped the folder since its check.
            if not _is_private(os.fstat(file.fileno())):
                return None
            stored = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return stored[32:] if stored[:32] == _digest(path, stored[32:]) else None


def write(path: Path, content: bytes) -> None:
    """Write under another name first, so that no other process sees half an entry."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".xla", delete=False) as file:
        file.write(_digest(path, content) + content)
    Path(file.name).replace(path)
    _trim(path.parent)


def _is_private(status: os.stat_result) -> bool:
    """Tell whether this user and the administrator alone can write to a file or a folder."""
    if sys.platform == "win32":
        # The rights are not in the mode there. The default folder is in the user's own profile.
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _trim(folder: Path) -> None:
    """Remove the entries that have gone unused for longest."""
    entries = [(path.stat(), path) for path in folder.glob("*.xla")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LARGEST_CACHE_BYTES:
            path.unlink(missing_ok=True)
