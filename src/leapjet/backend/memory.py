"""Allocate room for a result, or refuse before any work is done."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import psutil

from leapjet.errors import also

type Forms = Mapping[str, tuple[tuple[int, ...], np.dtype]]

# Linux lists a process's control groups in the first, and mounts them in the second.
MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def available() -> int:
    """Count the bytes that this process may still take, on the machine and in its container."""
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """Yield the room under the limit of each group that the process is in, and of their parents.

    A container often mounts its own group as the root, so the deeper folders need not exist.
    """
    try:
        membership = MEMBERSHIP.read_text()
    except OSError:
        return
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)", membership, re.M):
        if not controllers:
            root, files = CONTROL_GROUPS, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root = CONTROL_GROUPS / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield from _room(root / folder, *files)


def _room(folder: Path, limit: str, usage: str, prefix: str) -> Iterator[int]:
    """Yield the room in one group, unless it has no limit, which version 2 writes as "max"."""
    try:
        room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    except (OSError, ValueError):
        return
    # The usage includes the cache of files, which the kernel gives up before it ends a process.
    with suppress(OSError):
        counts = (folder / "memory.stat").read_text()
        room += sum(map(int, re.findall(rf"^{prefix}(?:in)?active_file (\d+)", counts, re.M)))
    yield room


def refuse_excess(forms: Forms, working: int, way_out: str) -> None:
    """Make sure that arrays of these shapes and dtypes fit, with `working` bytes to spare.

    Otherwise raise a `MemoryError` that names the largest array and ends with `way_out`.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in forms.items()}
    total = sum(sizes.values())
    # A small result needs no more room to work in than it takes itself.
    free = max(available() - min(working, total), 0)
    if total > free:
        largest = max(sizes, key=sizes.__getitem__)
        raise also(MemoryError)(
            f"The result needs {_size(total)} of memory, but only {_size(free)} are free. The "
            f"largest part is '{largest}', of shape {forms[largest][0]}.\n{way_out}"
        )


def allocate(forms: Forms, working: int, way_out: str) -> dict[str, np.ndarray]:
    """Make an empty array of each shape and dtype, unless `refuse_excess` raises."""
    refuse_excess(forms, working, way_out)
    return {name: np.empty(shape, dtype) for name, (shape, dtype) in forms.items()}
